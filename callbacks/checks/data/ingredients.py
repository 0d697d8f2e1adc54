"""What a loader's dataset, transforms and functions hold, and which names their code uses."""

import io
import random
import re
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch.nn.parameter import is_lazy

from lit_guide.callbacks._guard.attributes import own_classes, with_nested
from lit_guide.callbacks._guard.nests import is_dense
from lit_guide.callbacks._support.namespaces import is_a
from lit_guide.callbacks._support.searching import copy_of_vars, entries_of, is_of, starts_with
from lit_guide.callbacks.checks.data.structure import dataset_of, length, name_of

GENERATORS = (np.random.RandomState, np.random.Generator, random.Random, torch.Generator)
_MOST_OBJECTS = 400
_MOST_ITEMS = 12
_FRAMEWORKS = ("torch", "numpy", "lightning", "pytorch_lightning")
_DRAWS = re.compile(
    r"rand|rng|normal(?!i)|uniform|choice|bernoulli|multinomial|shuffle|permutation"
)
_SEEDS = re.compile(r"^(manual_)?seed(_everything)?$|^(default_rng|RandomState|Random|Generator)$")


@dataclass
class Ingredients:
    """Found by following attributes, closures and globals from a loader.

    Attributes:
        generators: Random generators, by a path such as "Noisy.transform.rng".
        codes: Those of the functions that may run while samples are read.
        has_samples: Whether data is stored, as opposed to made up at each read.
        is_shared: Whether a read in another process might move a file's position or a counter.
    """

    generators: dict[str, Any] = field(default_factory=dict)
    codes: list[CodeType] = field(default_factory=list)
    has_samples: bool = False
    is_shared: bool = False

    @cached_property
    def names(self) -> set[str]:
        return {name for code in self.codes for name in (*_names_of(code), *code.co_freevars)}

    @property
    def may_draw(self) -> bool:
        return bool(self.generators) or any(map(_DRAWS.search, self.names))

    @property
    def may_seed(self) -> bool:
        return any(map(_SEEDS.search, self.names))


def ingredients_of(loader: Any) -> Ingredients:
    found = Ingredients()
    dataset = dataset_of(loader)
    functions = [
        (name, copy_of_vars(loader).get(name)) for name in ("collate_fn", "worker_init_fn")
    ]
    queue: deque[tuple[str, Any]] = deque([(name_of(loader), dataset), *functions])
    seen: dict[int, Any] = {}
    enough = min(length(dataset) or 16, 16)
    while queue and len(seen) < _MOST_OBJECTS:
        path, value = queue.popleft()
        if id(value) in seen or is_of(value, str | int | float | ModuleType | type | None):
            continue
        seen[id(value)] = value
        if is_of(value, GENERATORS):
            found.generators[path] = value
        elif is_of(value, io.IOBase) or _package(type(value)) == "multiprocessing":
            found.is_shared = True
        elif is_of(value, torch.Tensor | np.ndarray):
            found.has_samples |= _rows_in(value) >= enough
            found.is_shared |= _is_shared_counter(value)
        else:
            if is_of(value, list) and len(value) >= enough:
                found.has_samples |= not starts_with(value, int | float)
            queue.extend(_held_by(value, path, found.codes))
    return found


def _rows_in(array: Any) -> int:
    """Zero unless it is a table or a nest of tensors."""
    if is_lazy(array):
        return 0
    if getattr(array, "is_nested", False):
        return array.size(0)
    return len(array) if array.ndim > 1 else 0


def _is_shared_counter(array: Any) -> bool:
    is_plain = is_dense(array) and not is_lazy(array)
    return is_plain and array.is_cpu and array.ndim < 2 and array.is_shared()


def _package(value: Any) -> str:
    return str(getattr(value, "__module__", "")).partition(".")[0]


def _held_by(value: Any, path: str, codes: list[CodeType]) -> Iterator[tuple[str, Any]]:
    if is_of(value, FunctionType):
        if _package(value) not in _FRAMEWORKS:
            codes.append(value.__code__)
            yield from _used_by(value)
    # A LightningModule leads to everything else in the run.
    elif not is_a(value, "LightningModule"):
        yield from ((path + step, item) for step, item in entries_of(value, _MOST_ITEMS))
        if is_of(value, MethodType):
            yield path, value.__func__
        for kind in own_classes([value]):
            for name, item in vars(kind).items():
                if name != "__init__" and is_of(item, (FunctionType, *GENERATORS)):
                    yield f"{path}.{name}", item


def _names_of(code: CodeType) -> list[str]:
    return [name for part in with_nested(code) for name in part.co_names]


def _used_by(function: FunctionType) -> Iterator[tuple[str, Any]]:
    yield from ((name, function.__globals__.get(name)) for name in _names_of(function.__code__))
    yield function.__name__, function.__defaults__
    yield from ((step.lstrip("."), item) for step, item in entries_of(function, _MOST_ITEMS))
