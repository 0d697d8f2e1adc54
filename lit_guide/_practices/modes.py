"""Turns on dropout in a pretrained model that arrived in eval mode."""

from collections.abc import Iterator

from torch import nn
from torch.nn.modules.batchnorm import _NormBase

from lit_guide._practices.table import Row
from lit_guide.callbacks._support.output import counted, shortlist

_NORMS = (_NormBase, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)


def wake_trainable_parts(root: nn.Module) -> list[Row]:
    """Puts each largest trainable part that is wholly in eval mode into train mode."""
    names, kept = [], 0
    for name, part in _sleeping_parts(type(root).__name__, root, prefix=""):
        part.train()
        names.append(name)
        for norm in _frozen_norms(part):
            norm.eval()
            kept += 1
    if not names:
        return []
    source = "arrived in eval mode, and has trainable parameters"
    if kept:
        source += f"; eval mode stays on in {counted(kept, 'frozen norm layer')}"
    return [Row("train mode", shortlist(names), source)]


def _sleeping_parts(name: str, module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
    children = list(module.named_children())
    if any(part.training for part in module.modules()):
        for child_name, child in children:
            yield from _sleeping_parts(prefix + child_name, child, f"{prefix}{child_name}.")
    # A layer with weight_norm has a child, but is a single layer all the same.
    elif any(child != "parametrizations" for child, _ in children) and _is_trainable(module):
        yield name, module


def _frozen_norms(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        if isinstance(child, _NORMS):
            # One without parameters of its own is frozen if the block around it is.
            has_parameters = next(child.parameters(), None) is not None
            if not _is_trainable(child if has_parameters else module):
                yield child
        else:
            yield from _frozen_norms(child)


def _is_trainable(module: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in module.parameters())
