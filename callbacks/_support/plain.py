"""Turns state into data that `torch.load(weights_only=True)` opens, and back."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

_ARRAY = "lit_guide.array"


class NotPlainError(TypeError):
    """The state holds an object that a checkpoint can't."""


def to_plain(value: Any) -> Any:
    """A copy on the CPU, which later changes to `value` don't reach."""
    if type(value) in (type(None), bool, int, float, str, bytes):
        return value
    if isinstance(value, Tensor):
        return value.detach().to("cpu", copy=True)
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        return {_ARRAY: value.dtype.str, "shape": value.shape, "values": value.ravel().tolist()}
    if isinstance(value, Mapping):
        return {to_plain(key): to_plain(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(to_plain, value))
    raise NotPlainError(type(value).__name__)


def from_plain(value: Any, device: torch.device | None = None) -> Any:
    if isinstance(value, Tensor):
        return value.to(device, copy=True)
    if isinstance(value, dict) and _ARRAY in value:
        return np.array(value["values"], dtype=value[_ARRAY]).reshape(value["shape"])[()]
    if isinstance(value, dict):
        return {key: from_plain(item, device) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(from_plain(item, device) for item in value)
    return value
