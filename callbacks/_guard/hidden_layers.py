"""Finds layers that a model holds in plain containers and objects, where torch doesn't look."""

from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice
from types import ModuleType
from typing import Any

from torch import Tensor, nn

from lit_guide.callbacks._support.compiled_names import uncompiled
from lit_guide.callbacks._support.searching import copy_of_vars, fields_of, glance, is_of

_MODULE_FIELDS = frozenset(vars(nn.Module()))
_LIBRARIES = ("torch.", "lightning.", "pytorch_lightning.", "torchmetrics.", "lit_guide.")
_LEAVES = (str, int, float, Tensor, type, ModuleType, type(None))
_DEEPEST = 4
_MOST_ITEMS = 256
_MOST_VALUES_PER_ATTRIBUTE = 1000


def hidden_layers(root: nn.Module, helpers: Iterable[tuple[str, Any]] = ()) -> dict[nn.Module, str]:
    """Each unregistered module that can be reached, with a path such as "encoder.blocks[0]".

    Args:
        root: The model.
        helpers: Other objects to search, each with its name.
    """
    found: dict[nn.Module, str] = {}
    owners = deque([*root.named_modules(), *helpers])
    known = set(root.modules())
    while owners:
        path, owner = owners.popleft()
        fields = copy_of_vars(owner)
        for name in sorted(fields.keys() - _MODULE_FIELDS):
            if is_of(value := fields[name], _LEAVES):
                continue
            values = _within(uncompiled(f"{path}.{name}".lstrip(".")), value, 0)
            for place, held in islice(values, _MOST_VALUES_PER_ATTRIBUTE):
                if is_of(held, nn.Module) and held not in known:
                    parts = [(p, m) for p, m in held.named_modules(prefix=place) if m not in known]
                    known.update(part for _, part in parts)
                    found.update((part, part_path) for part_path, part in parts)
                    owners.extend(parts)
    return found


def _within(path: str, value: Any, depth: int) -> Iterator[tuple[str, Any]]:
    yield path, value
    if depth == _DEEPEST or is_of(value, (nn.Module, *_LEAVES)):
        return
    if is_of(value, dict):
        items = ((f"{path}[{key!r}]", item) for key, item in dict.items(value))
    elif is_of(value, (list, tuple, set, deque)):
        items = ((f"{path}[{index}]", item) for index, item in enumerate(value))
    elif not _is_from_a_library(value):
        items = ((f"{path}.{key}", item) for key, item in fields_of(value).items())
    else:
        return
    for place, item in glance(items, _MOST_ITEMS):
        yield from _within(place, item, depth + 1)


def _is_from_a_library(value: Any) -> bool:
    """Trainers, callbacks, optimizers and datasets lead to modules that aren't the model's."""
    return any(str(base.__module__).startswith(_LIBRARIES) for base in type(value).__mro__)
