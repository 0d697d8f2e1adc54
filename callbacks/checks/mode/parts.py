"""Which parts of a model learn."""

from torch import nn
from torch.optim import Optimizer


def keeps_running_statistics(layer: nn.Module) -> bool:
    """Also true of norm layers from outside torch that use its names."""
    buffers = layer._buffers
    return "running_mean" in buffers and buffers["running_mean"] is not None


def trained_by(optimizer: Optimizer) -> set[int]:
    """The ids of the parameters that an optimizer is about to change."""
    return {
        id(parameter)
        for group in optimizer.param_groups
        for parameter in group["params"]
        if parameter.requires_grad and parameter.grad is not None
    }


def parents_in(root: nn.Module) -> dict[nn.Module, nn.Module]:
    return {child: parent for parent in root.modules() for child in parent.children()}


def has_weights(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def neighbours(layer: nn.Module, parents: dict[nn.Module, nn.Module]) -> list[nn.Module]:
    """The closest part with weights on each side of a layer, in the smallest block that has any.

    Norm layers don't count, as they are often frozen or trained apart from their block.
    """
    while (parent := parents.get(layer)) is not None:
        siblings = list(parent._modules.values())
        position = siblings.index(layer)
        sides = (reversed(siblings[:position]), siblings[position + 1 :])
        closest = [next(filter(_is_weighted_part, side), None) for side in sides]
        if found := [part for part in closest if part is not None]:
            return found
        if next(parent.parameters(recurse=False), None) is not None:
            return [parent]
        layer = parent
    return []


def _is_weighted_part(module: nn.Module | None) -> bool:
    if module is None or keeps_running_statistics(module):
        return False
    return has_weights(module) or any(map(_has_packed_weights, module.modules()))


def _has_packed_weights(layer: nn.Module) -> bool:
    """A quantized layer's weights are no parameters."""
    is_quantized = type(layer).__module__.startswith("torch.ao.nn.")
    return is_quantized and any(hasattr(layer, name) for name in ("_weight_bias", "_weight"))
