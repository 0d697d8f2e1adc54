"""Telling whether a model's tensors have changed, without keeping a copy of them."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from lit_guide.callbacks._support.compiled_names import uncompiled

_MOST_ELEMENTS = 16384
# Adding something and taking it off again leaves rounding errors, which are no change.
_TOLERANCE = 1e-5

# Shape, sum, norm, and the share of the norm by which they may differ.
Fingerprint = tuple[torch.Size, float, float, float]


def fingerprints(tensors: dict[str, Tensor]) -> dict[str, Fingerprint]:
    """Of a large tensor it takes an even sample. It reads from each device once."""
    by_device: dict[torch.device, dict[str, Tensor]] = {}
    for name, tensor in tensors.items():
        by_device.setdefault(tensor.device, {})[name] = tensor
    found = {}
    for group in by_device.values():
        with torch.no_grad():
            samples = [_sample(tensor) for tensor in group.values()]
            numbers = torch.stack([*map(torch.sum, samples), *torch._foreach_norm(samples)])
        sums, norms = numbers.view(2, -1).tolist()
        for (name, tensor), total, norm in zip(group.items(), sums, norms, strict=True):
            tolerance = _TOLERANCE if tensor.is_floating_point() else 0.0
            found[name] = (tensor.shape, total, norm, tolerance)
    return found


def differ(old: Fingerprint, new: Fingerprint) -> bool:
    """A tensor that changed its shape doesn't count: it is a cache that grew."""
    slack = old[3] * old[2] if math.isfinite(old[2]) else 0.0
    return old[0] == new[0] and (abs(old[1] - new[1]) > slack or abs(old[2] - new[2]) > slack)


def changed(old: dict[str, Fingerprint], new: dict[str, Fingerprint]) -> list[str]:
    return [name for name, now in new.items() if name in old and differ(old[name], now)]


def saved_state(
    root: nn.Module, with_parameters: bool = True
) -> Iterator[tuple[str, nn.Module, Tensor]]:
    """The readable parameters and persistent buffers, each once, with their names and owners."""
    seen = set()
    for path, module in root.named_modules():
        parameters = module._parameters if with_parameters else {}
        if not (parameters or module._buffers):
            continue
        # Such an embedding rescales the rows that it looks up, in any mode.
        if isinstance(module, (nn.Embedding, nn.EmbeddingBag)) and module.max_norm is not None:
            continue
        for name, tensor in (*parameters.items(), *module._buffers.items()):
            if tensor is None or id(tensor) in seen or name in module._non_persistent_buffers_set:
                continue
            seen.add(id(tensor))
            if is_readable(tensor):
                yield uncompiled(f"{path}.{name}".lstrip(".")), module, tensor


def is_readable(tensor: Tensor) -> bool:
    return (
        type(tensor) in (Tensor, nn.Parameter)
        and tensor.layout == torch.strided
        and not (tensor.is_meta or tensor.is_quantized or tensor.is_nested)
    )


def _sample(values: Tensor) -> Tensor:
    if (size := values.numel()) > _MOST_ELEMENTS:
        # An odd stride doesn't keep to one column of a usual matrix.
        values = values.reshape(-1)[:: size // _MOST_ELEMENTS | 1]
    if values.dtype != torch.float32:
        values = (values.abs() if values.is_complex() else values).float()
    return values
