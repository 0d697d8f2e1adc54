"""Walks the autograd graph back from a loss or its scores."""

import re
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor


def names(text: str) -> frozenset[str]:
    """A long set of names, written as one string."""
    return frozenset(text.split())


_MOVES = names(
    "View UnsafeView Reshape ReshapeAlias Squeeze Unsqueeze Permute Transpose T Slice Select Index "
    "IndexSelect Gather MaskedSelect Clone ToCopy Alias Expand Cat Stack Split Unbind "
    "SplitWithSizes Flip Roll Rot90 Repeat PixelShuffle"
)
_BOUNDS = frozenset({"Clamp", "ClampMin", "ClampMax", "Hardtanh"})
_ARITHMETIC = frozenset({"Add", "Sub", "Mul", "Div", "Mean"})
_RESAMPLES = re.compile(r"Upsample\w+|\w*(Avg|Max)Pool\w+|Max|Amax")
_SUMS = _MOVES | _ARITHMETIC | {"Neg", "Sum"}
LAYERS = frozenset({"Addmm", "Convolution", "Linear"})
_PRODUCTS = LAYERS | {"Mm", "Bmm"}
OPAQUE = frozenset({"CompiledFunction", "CheckpointFunction"})
_LONGEST_WALK = 2000


def name_of(node: Any) -> str:
    """The operation that a node of the graph stands for, as in "Softmax"."""
    return "" if node is None else type(node).__name__.partition("Backward")[0]


def inputs_of(node: Any) -> list[Any]:
    return [source for source, _ in node.next_functions if source is not None]


def origin(node: Any, through_arithmetic: bool = False) -> Any:
    """The node that made these values, before they were only moved, cast or clamped."""
    for _ in range(_LONGEST_WALK):
        name = name_of(node)
        if name not in _MOVES | _BOUNDS and not (through_arithmetic and name in _ARITHMETIC):
            break
        sources = inputs_of(node)
        if len({name_of(source) for source in sources}) != 1:
            break
        if name in _ARITHMETIC - {"Add"} and len(sources) > 1:
            break
        node = sources[0]
    return node


def origin_before_resampling(node: Any) -> Any:
    """Also looks behind arithmetic, resizing and pooling, the last two of which keep a range."""
    while _RESAMPLES.fullmatch(name_of(node := origin(node, through_arithmetic=True))):
        node = inputs_of(node)[0]
    return node


def leaves_behind(tensors: Iterable[Tensor]) -> set[Tensor]:
    """Every tensor that a backward pass from these would give a gradient."""
    waiting: list[Any] = [tensor.grad_fn for tensor in tensors if tensor.grad_fn is not None]
    seen = set(waiting)
    while waiting:
        unseen = set(inputs_of(waiting.pop())) - seen
        seen |= unseen
        waiting += unseen
    return {node.variable for node in seen if name_of(node) == "AccumulateGrad"}


def loss_formula(loss: Tensor) -> dict[Any, list[Any]]:
    """The nodes between the network's last layers and the loss, each with those that use it."""
    return _walk(loss, lambda name: name not in _PRODUCTS and name not in OPAQUE)


def summed_terms(loss: Tensor) -> dict[Any, list[Any]]:
    """The nodes that reach the loss through nothing but sums and constant factors."""
    return _walk(loss, _SUMS.__contains__)


def _walk(loss: Tensor, passes: Callable[[str], bool]) -> dict[Any, list[Any]]:
    users: dict[Any, list[Any]] = {loss.grad_fn: []}
    waiting = [loss.grad_fn] if loss.grad_fn is not None else []
    while waiting and len(users) < _LONGEST_WALK:
        node = waiting.pop()
        for source in inputs_of(node) if passes(name_of(node)) else ():
            if source not in users:
                waiting.append(source)
            users.setdefault(source, []).append(node)
    return users
