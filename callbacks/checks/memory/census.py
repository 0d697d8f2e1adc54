"""Estimates the bytes that each attribute and global holds, without running the user's code."""

import sys
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, Dataset

from lit_guide.callbacks._guard.attributes import (
    Attribute,
    SharedNames,
    attributes_of,
    helpers_of,
    named_parts,
)
from lit_guide.callbacks._guard.run import Run
from lit_guide.callbacks._memory import internals
from lit_guide.callbacks._memory.sizes import KIB, storages_of
from lit_guide.callbacks._support.searching import container_base, entries_of, is_tensor

_FLAT = frozenset({int, float, str, bytes, bytearray})
_TENSOR_OVERHEAD_BYTES = 400
# Up to this many entries are each worth a name, as in ['train']. More are one pile.
_FEW = 16
_SAMPLE, _INNER_SAMPLE = 64, 8
_DEEPEST = 8
_MOST_VISITS = 4000
_SMALLEST_BYTES = 16 * KIB


@dataclass
class Holder:
    """An attribute or a metric's state, over all objects of a class. It refers to no tensor.

    Attributes:
        places: The bytes at each attribute's path, and at the paths inside it.
        attributes: Those of `places` that are the attributes themselves.
    """

    is_metric: bool
    size_bytes: float = 0
    places: dict[str, float] = field(default_factory=dict)
    attributes: list[str] = field(default_factory=list)


class Census:
    """Searches the modules, the callbacks, the datasets, their classes and their globals.

    Attributes:
        total_bytes: All that the last count found, with what is sure to level off.
    """

    def __init__(self, run: Run) -> None:
        self._run = run
        self._shared: SharedNames | None = None
        self.total_bytes = 0.0
        self._seen: dict[int, Any] = {}
        self._samples = self._visits_left = 0
        self._bounded_bytes = 0.0

    def take(self) -> dict[str, Holder]:
        """The holders of any size, by class and attribute."""
        holders: dict[str, Holder] = {}
        self._bounded_bytes = 0
        try:
            with internals.unobserved():
                for attribute in self._attributes():
                    self._visits_left = _MOST_VISITS
                    places: dict[str, float] = {}
                    is_data = attribute.owner is attribute.value
                    size = self._size(attribute.value, attribute.path, places, _DEEPEST, is_data)
                    if places:
                        owner = type(attribute.owner)
                        is_metric = any(base.__name__ == "Metric" for base in owner.__mro__)
                        cause = f"{owner.__name__}.{'state' if is_metric else attribute.name}"
                        holder = holders.setdefault(cause, Holder(is_metric))
                        holder.size_bytes += size
                        # Added up, because two datasets of one class have the same path.
                        for place, held in places.items():
                            holder.places[place] = holder.places.get(place, 0) + held
                        holder.attributes.append(attribute.path)
                # L-BFGS fills a history of a fixed length.
                states = [getattr(one, "state", None) for one in self._run.trainer.optimizers]
                histories = [s for s in states if isinstance(s, dict) and len(s) == 1]
                self._visits_left = _MOST_VISITS
                self._bounded_bytes += self._size(histories, None, {}, _DEEPEST, False)
        finally:
            self._seen = {}
        self.total_bytes = self._bounded_bytes + sum(one.size_bytes for one in holders.values())
        return holders

    def _attributes(self) -> Iterator[Attribute]:
        trainer, parts = self._run.trainer, named_parts(self._run.module)
        owners = [*parts, *helpers_of(trainer)]
        loaders = loaders_in([trainer.train_dataloader, trainer.val_dataloaders])
        datasets = [loader.dataset for loader in loaders]
        if self._shared is None:
            self._shared = SharedNames([*(owner for _, owner in owners), *datasets])
            for dataset in datasets:
                with suppress(TypeError, NotImplementedError):
                    self._samples += len(dataset)  # type: ignore[arg-type]
        self._seen = {id(owner): owner for _, owner in owners}
        for dataset in datasets:
            yield Attribute(dataset, "", type(dataset).__name__, dataset)
        for path, part in parts:
            for name, buffer in part._buffers.items():
                yield Attribute(part, path, name, buffer)
        yield from attributes_of(owners)
        yield from self._shared

    def _size(
        self, value: Any, path: str | None, places: dict[str, float], depth: int, in_data: bool
    ) -> float:
        """Notes the size under `path`, which is None inside a pile."""
        kind = type(value)
        if kind in (int, float):
            return 32
        self._visits_left -= 1
        if value is None or id(value) in self._seen or not depth or self._visits_left < 0:
            return 0
        # Keeping it stops its id from being given to another object.
        self._seen[id(value)] = value
        size: float
        if kind in _FLAT:
            size = sys.getsizeof(value)
        elif is_tensor(value):
            storages = (storage for storage, _ in storages_of(value))
            size = _TENSOR_OVERHEAD_BYTES + sum(map(self._size_of_storage, storages))
        elif issubclass(kind, np.ndarray):
            size = self._size_of_array(value, depth)
        elif issubclass(kind, DataLoader):
            return 0
        else:
            in_data = in_data or Dataset in kind.__mro__
            size = self._size_of_contents(value, path, places, depth, in_data)
        if path is not None and size >= _SMALLEST_BYTES:
            places[path] = size
        return size

    def _size_of_contents(
        self, value: Any, path: str | None, places: dict[str, float], depth: int, in_data: bool
    ) -> float:
        base = container_base(value)
        entries = entries_of(value, _MOST_VISITS)
        length = base.__len__(value) if base else len(entries)
        # A dataset's cache ends at an entry for each sample.
        is_bounded = (base is deque and value.maxlen is not None) or (
            in_data and base is not None and length <= self._samples
        )
        is_pile = base is not None and (is_bounded or length > _FEW)
        if is_pile:
            entries = entries[:: len(entries) // (_SAMPLE if path else _INNER_SAMPLE) + 1]
        sizes = []
        for step, item in entries:
            if self._visits_left < 0:
                break
            inner = None if is_pile or path is None else path + step
            sizes.append(self._size(item, inner, places, depth - 1, in_data and not is_bounded))
        size = sum(sizes)
        if is_pile and len(sizes) > 1:
            # The first entry is charged with all that the entries share.
            size += (length - len(sizes)) * sum(sizes[1:]) / (len(sizes) - 1)
        self._bounded_bytes += size * is_bounded
        return 0 if is_bounded else size + 8 * length

    def _size_of_array(self, array: Any, depth: int) -> float:
        # A view is as large as what it keeps alive. For a mapped file, that is nothing.
        if array.base is None:
            return array.nbytes
        return self._size(array.base, None, {}, depth, False)

    def _size_of_storage(self, storage: Any) -> int:
        if id(storage) in self._seen:
            return 0
        self._seen[id(storage)] = storage
        return storage.nbytes()


def loaders_in(value: Any) -> list[DataLoader]:
    """The loaders in a list or dict of them, however nested."""
    if isinstance(value, DataLoader):
        return [value]
    inner = value.values() if isinstance(value, dict) else value
    is_nested = isinstance(value, (dict, list, tuple))
    return [one for item in islice(inner, _FEW) for one in loaders_in(item)] if is_nested else []
