"""Tells logits, probabilities and log-probabilities apart, by their values and their graph."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

LOGITS, PROBABILITIES, LOG_PROBABILITIES = "logits", "probabilities", "log-probabilities"


def names(text: str) -> frozenset[str]:
    """A long set of names, written as one string."""
    return frozenset(text.split())


_MOVES = names(
    "View UnsafeView Reshape ReshapeAlias Squeeze Unsqueeze Permute Transpose T Slice Select Index "
    "IndexSelect Gather MaskedSelect Clone ToCopy Alias Expand Cat Stack Split Unbind"
)
_BOUNDS = frozenset({"Clamp", "ClampMin", "ClampMax", "Hardtanh"})
_ARITHMETIC = frozenset({"Add", "Sub", "Mul", "Div", "Mean"})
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


def is_normalized(values: Tensor, dim: int) -> bool:
    """Whether the values are a distribution along `dim`, give or take half precision."""
    if values.ndim == 0 or values.shape[dim] < 2:
        return False
    return bool(((values.sum(dim) - 1).abs() < 0.02).all() and values.min() >= 0)


def kind_of(scores: Tensor, dim: int) -> str | None:
    """Which of the three the scores clearly are, with classes along `dim`, or None."""
    source = name_of(origin(scores.grad_fn))
    values = scores.detach().float()
    if source in ("Softmax", "Sigmoid"):
        return PROBABILITIES
    if source in ("LogSoftmax", "LogSigmoid"):
        return LOG_PROBABILITIES
    if source in LAYERS:
        # A fixed linear layer may also pool probabilities, or log-probabilities.
        is_plain = values.min() < 0 < values.max() or values.max() > 1.02
        return LOGITS if is_plain else None
    # A few rows of logits can sum to one by chance.
    if values.ndim and values.numel() >= 4 * values.shape[dim]:
        if is_normalized(values, dim) and values.max() > values.min():
            return PROBABILITIES
        if is_normalized(values.exp(), dim):
            return LOG_PROBABILITIES
    is_squashed = _squashes(origin(scores.grad_fn, through_arithmetic=True))
    return PROBABILITIES if is_squashed and values.min() >= 0 and values.max() <= 1 else None


def _squashes(node: Any) -> bool:
    if name_of(node) == "Reciprocal":
        # A sigmoid, written as 1 / (1 + exp(-x)).
        return name_of(origin(inputs_of(node)[0], through_arithmetic=True)) == "Exp"
    return name_of(node) in ("Softmax", "Sigmoid")


def is_cut_to_probabilities(scores: Tensor) -> bool:
    """Whether a layer's raw output was clamped into [0, 1], which flattened much of it."""
    node: Any = scores.grad_fn
    if name_of(node) != "Clamp" or name_of(origin(node)) not in LAYERS:
        return False
    top = getattr(node, "_saved_max", None)
    is_unit = isinstance(top, int | float) and 0.9 < top <= 1
    return is_unit and bool((scores < 1e-3).float().mean() > 0.1)


def cannot_be_logarithms(scores: Tensor) -> bool:
    """Whether many values are above zero, which no log-probability is."""
    return bool((scores > 0.02).float().mean() > 0.1)


def cannot_be_probabilities(target: Tensor) -> bool:
    """Whether many values are negative, leaving out whole numbers that mark missing labels."""
    return bool(((target < -0.01) & (target != torch.round(target))).float().mean() > 0.1)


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
