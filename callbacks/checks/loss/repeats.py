"""Repeats a recorded call in eval mode, and notes what the loss rules want to know about it."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from lit_guide.callbacks._guard.nests import map_tensors, named_tensors, storage_of
from lit_guide.callbacks._guard.side_pass import is_new_tensor, is_random, side_pass
from lit_guide.callbacks.checks.loss.calls import Call

_PRODUCTS = ("mm", "bmm", "_cdist_forward", "_euclidean_dist")
_HALF = (torch.float16, torch.bfloat16)


@dataclass
class Pass:
    """What a side pass gave.

    Attributes:
        outputs: The output's tensors, by path.
        layers: If asked for, each layer's input and output tensors, in the order they returned.
        draws: The name and shape of each random draw.
        compared_pairs: Whether it built a square table from two sets of activations.
        last_layer_output: What the last linear layer returned.
    """

    outputs: dict[str, Tensor] = field(default_factory=dict)
    layers: list[tuple[nn.Module, dict[str, Tensor], dict[str, Tensor]]] = field(
        default_factory=list
    )
    draws: list[tuple[str, Any]] = field(default_factory=list)
    compared_pairs: bool = False
    last_layer_output: Tensor | None = None


def repeat(
    root: nn.Module,
    call: Call,
    change: Callable[[Tensor], Tensor] = lambda tensor: tensor,
    *,
    with_layers: bool = False,
    with_graph: bool = False,
) -> Pass | None:
    """Repeats a call on changed copies of its inputs. Returns None if that can't be done."""
    result = Pass()
    parameters = list(call.module.parameters())
    weights = set(map(storage_of, parameters))
    is_single = all(weight.dtype not in _HALF for weight in parameters)

    def prepare(tensor: Tensor) -> Tensor:
        # Autocast is off here, so what it made half precise wouldn't suit the weights.
        dtype = torch.float32 if is_single and tensor.dtype in _HALF else tensor.dtype
        return change(tensor).to(dtype, copy=True)

    def note_layer(layer: nn.Module, args: Any, output: Any) -> None:
        result.layers.append((layer, named_tensors(args), named_tensors(output)))

    def note_operator(operator: Any, args: tuple[Any, ...], output: Any) -> None:
        name = operator.overloadpacket.__name__
        if is_random(operator):
            result.draws.append((name, getattr(output, "shape", None)))
        if is_new_tensor(operator, output):
            if name == "addmm":
                result.last_layer_output = output
            result.compared_pairs |= _is_pairwise(name, args, output, weights)

    with suppress(Exception), torch.inference_mode(False):
        args, kwargs = map_tensors((call.args, call.kwargs), prepare)
        with side_pass(root, call.reach(root), note_operator), torch.set_grad_enabled(with_graph):
            for part in (root, *call.module.modules()):
                vars(part).update(
                    training=False, _forward_hooks={-1: note_layer} if with_layers else {}
                )
            result.outputs = named_tensors(call.module(*args, **kwargs))
        return result
    return None


def _is_pairwise(name: str, args: Any, output: Tensor, weights: set[int]) -> bool:
    if name not in (*_PRODUCTS, "sub", "mul") or output.is_nested or output.ndim < 2:
        return False
    if any(not isinstance(a, Tensor) or storage_of(a) in weights for a in args[:2]):
        return False
    if name in _PRODUCTS:
        return output.shape[-1] == output.shape[-2]
    is_outer = output.numel() > max(args[0].numel(), args[1].numel())
    return is_outer and output.shape[0] == output.shape[1]
