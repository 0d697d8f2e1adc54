"""Finding the values that `torch.load(weights_only=True)` would refuse, without copying tensors."""

import io
import pickle
from collections import Counter, OrderedDict
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

_PLAIN = frozenset(
    {type(None), bool, int, float, complex, str, bytes, torch.Size, torch.device, torch.dtype}
)
_MAPPINGS = (dict, OrderedDict, Counter)
_SEQUENCES = (list, tuple, set)


def refused_values(root: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yields the outermost values that can't be loaded, each with its path."""
    seen: set[int] = set()
    verdicts: dict[Any, bool] = {}

    def walk(keys: tuple[Any, ...], value: Any) -> Iterator[tuple[str, Any]]:
        kind = type(value)
        if kind in _MAPPINGS:
            entries = [*value.items(), *((key, key) for key in value if type(key) not in _PLAIN)]
        elif kind in _SEQUENCES:
            entries = list(enumerate(value))
        elif kind in (Tensor, nn.Parameter):
            entries = list(vars(value).items())
        else:
            # Classes and functions are saved by name, so each has a verdict of its own.
            key = id(value) if callable(value) else kind
            if key not in verdicts:
                verdicts[key] = _is_refused(value)
            if verdicts[key]:
                yield f"{keys[0]}{''.join(f'[{key!r}]' for key in keys[1:])}", value
            return
        for key, item in entries:
            if type(item) not in _PLAIN and id(item) not in seen:
                seen.add(id(item))
                yield from walk((*keys, key), item)

    return walk((), dict(root))


def _is_refused(value: Any) -> bool:
    if _needs_its_class(value) and type(value) not in _allowed():
        return True
    file = io.BytesIO()
    try:
        light: Any = SimpleNamespace(__name__="pickle", Pickler=_WithoutData)
        torch.save(value, file, pickle_module=light)
    except Exception:
        # The real save fails on it too, and says so itself.
        return False
    file.seek(0)
    try:
        torch.load(file, weights_only=True)
    except pickle.UnpicklingError:
        return True
    return False


def _needs_its_class(value: Any) -> bool:
    """Spares a trial with objects that may be huge, such as a network or a dataset."""
    kind: Any = type(value)
    is_ordinary = (
        kind.__reduce_ex__ is object.__reduce_ex__ and kind.__reduce__ is object.__reduce__
    )
    return (
        is_ordinary and kind.__module__ not in ("builtins", "torch") and not isinstance(value, type)
    )


def _allowed() -> list[Any]:
    entries = torch.serialization.get_safe_globals()
    return [entry[0] if isinstance(entry, tuple) else entry for entry in entries]


class _WithoutData(pickle.Pickler):
    """Writes stand-ins for arrays, which need the same classes to load."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return OrderedDict, ([("class", type(value))],)
        if type(value) is np.ndarray:
            return np.empty(0, value.dtype).__reduce__()
        return NotImplemented
