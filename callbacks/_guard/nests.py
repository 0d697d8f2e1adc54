"""Finding tensors in nested containers."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor

from lit_guide.callbacks._support.searching import fields_of

_DEEPEST = 6


def is_dense(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout == torch.strided and not value.is_nested


def storage_of(tensor: Tensor) -> int:
    """The same for a tensor and its views. Zero for one that has no memory of its own."""
    try:
        return tensor.untyped_storage().data_ptr()
    except (RuntimeError, NotImplementedError):
        return 0


def named_tensors(value: Any, name: str = "", depth: int = 0) -> dict[str, Tensor]:
    """Every tensor in a nest of sequences, mappings and dataclasses, by its path from `name`."""
    if isinstance(value, Tensor):
        return {name: value}
    found: dict[str, Tensor] = {}
    if depth < _DEEPEST:
        has_fields = hasattr(type(value), "_fields") or not isinstance(
            value, Mapping | list | tuple
        )
        for key, part in _parts(value).items():
            way = f"{name}.{key}" if has_fields else f"{name}[{key!r}]"
            found.update(named_tensors(part, way, depth + 1))
    return found


def map_tensors(value: Any, change: Callable[[Tensor], Tensor], depth: int = 0) -> Any:
    """A copy of the nest with each tensor changed. Other objects are shared."""
    if isinstance(value, Tensor):
        return change(value)
    if depth >= _DEEPEST or not (parts := _parts(value)):
        return value
    parts = {key: map_tensors(part, change, depth + 1) for key, part in parts.items()}
    if isinstance(value, list | tuple):
        kind: Any = type(value)
        return kind(*parts.values()) if hasattr(value, "_fields") else kind(parts.values())
    if isinstance(value, Mapping) and not hasattr(value, "__setitem__"):
        return parts
    duplicate: Any = copy.copy(value)
    if isinstance(value, Mapping):
        # A mapping that keeps its items in an attribute shares that with its shallow copy.
        for name, field in fields_of(duplicate).items():
            if field is not duplicate and isinstance(field, MutableMapping | list):
                object.__setattr__(duplicate, name, copy.copy(field))
    for key, part in parts.items():
        if isinstance(value, Mapping):
            duplicate[key] = part
        else:
            object.__setattr__(duplicate, key, part)
    return duplicate


def _parts(value: Any) -> dict[Any, Any]:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, list | tuple):
        return dict(zip(getattr(value, "_fields", range(len(value))), value, strict=False))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    return {}
