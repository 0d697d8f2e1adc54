"""Map-style datasets whose samples are seeded by (seed, epoch, index)."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, Subset, TensorDataset, default_collate

from lit_guide.seeding import (
    Tripwire,
    derive,
    derive_each,
    generator_states,
    generators_used,
    reseed,
    seed_each,
)

Transform = Callable[[Any], Any]
Key = int | tuple[int, int]


def transformed(sample: Any, transform: Transform | None) -> Any:
    """Applies the transform to a tuple's first item, and otherwise to the whole sample."""
    if transform is None:
        return sample
    if not isinstance(sample, tuple):
        return transform(sample)
    items = (transform(sample[0]), *sample[1:])
    return sample._make(items) if hasattr(sample, "_make") else items


class Rows(Sequence):
    """A batch of a TensorDataset's samples, which are stacked already."""

    def __init__(self, columns: list[Tensor]) -> None:
        self.columns = columns

    def __len__(self) -> int:
        return len(self.columns[0])

    def __getitem__(self, index: Any) -> Any:
        return tuple(column[index] for column in self.columns)


def collate(samples: Sequence[Any]) -> Any:
    return samples.columns if isinstance(samples, Rows) else default_collate(samples)  # type: ignore[arg-type]


class KeyedSamples(Dataset):
    """Some or all of a dataset. Reading and transforming a sample draws from the sample's seed.

    Seeding costs more than reading many a sample, so after its first batch this seeds only the
    generators that reading has used. A batch that turns out to use another is read again.

    Args:
        source: Anything with a length that takes an index.
        indices: The source's samples that belong here.
        transform: Applied to each sample.
        seed: The run's seed, or a fixed word where samples must be the same in every run.
        is_stacked: Whether batches go through `collate`, rather than a function of the user's.
    """

    def __init__(
        self,
        source: Any,
        indices: Sequence[int],
        transform: Transform | None,
        seed: int | str,
        is_stacked: bool,
    ) -> None:
        self.source = source
        self.indices = indices
        self.transform = transform
        self.seed = seed
        self._is_stacked = is_stacked
        self.is_plain_tensors = is_stacked and transform is None and _is_plain_tensors(source)
        self._reads_batches = _reads_batches(source)
        self._used: tuple[bool, ...] | None = None

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, key: Key | list[Key]) -> Any:
        if isinstance(key, list):
            return self.__getitems__(key)
        epoch, (index,) = self._locate([key])
        reseed(self.seed, "sample", epoch, index)
        return transformed(self.source[index], self.transform)

    def __getitems__(self, keys: list[Key]) -> Sequence[Any]:
        epoch, indices = self._locate(keys)
        if self.is_plain_tensors:
            return _rows(self.source, indices)
        samples = None if self._used is None else self._read_quickly(epoch, indices, self._used)
        if samples is None:
            samples = self._read_watching(epoch, indices)
        if not self._is_stacked:
            reseed(self.seed, "collate", epoch, indices[0])
        return samples

    def _locate(self, keys: list[Key]) -> tuple[int, list[int]]:
        # The epoch travels with the key, so persistent workers never hold a stale one.
        pairs = [key if isinstance(key, tuple) else (0, key) for key in keys]
        positions = [position for _, position in pairs]
        if isinstance(self.indices, np.ndarray):
            return pairs[0][0], self.indices[positions].tolist()
        return pairs[0][0], [self.indices[position] for position in positions]

    def _read_watching(self, epoch: int, indices: list[int]) -> list[Any]:
        samples, used = [], self._used or (False, False, False)
        for index in indices:
            reseed(self.seed, "sample", epoch, index)
            before = generator_states()
            samples.append(transformed(self.source[index], self.transform))
            used = tuple(map(max, used, generators_used(before, generator_states())))
        self._used = used
        return samples

    def _read_quickly(
        self, epoch: int, indices: list[int], used: tuple[bool, ...]
    ) -> list[Any] | None:
        """Returns None if reading drew from a generator that wasn't seeded."""
        unused = [not is_used for is_used in used]
        tripwire = Tripwire(derive(self.seed, "batch", epoch, indices[0]), unused)
        if any(used):
            # All at once, since hashing is slower between reads that empty the CPU's caches.
            samples, all_seeds = [], derive_each((self.seed, "sample", epoch), indices)
            for index, seeds in zip(indices, all_seeds, strict=True):
                seed_each(seeds, used)
                samples.append(transformed(self.source[index], self.transform))
        elif self._reads_batches:
            read = self.source.__getitems__(indices)
            # Some return a finished batch, for a collate_fn that passes it on.
            self._reads_batches = isinstance(read, list) and len(read) == len(indices)
            if not self._reads_batches:
                return None
            samples = [transformed(sample, self.transform) for sample in read]
        else:
            samples = [transformed(self.source[index], self.transform) for index in indices]
        return None if tripwire.has_tripped() else samples


def _reads_batches(source: Any) -> bool:
    """Whether it has a `__getitems__` that a subclass hasn't outdated with a new `__getitem__`."""
    for kind in type(source).__mro__:
        if "__getitems__" in vars(kind):
            return kind is not Subset or _reads_batches(source.dataset)
        if "__getitem__" in vars(kind):
            return False
    return False


def _is_plain_tensors(source: Any) -> bool:
    if type(source) is Subset:
        return _is_plain_tensors(source.dataset)
    return type(source) is TensorDataset and all(
        type(tensor) is Tensor and tensor.layout is torch.strided for tensor in source.tensors
    )


def _rows(source: Any, indices: list[int]) -> Rows:
    while isinstance(source, Subset):
        source, indices = source.dataset, [int(source.indices[index]) for index in indices]
    size = len(source)
    rows = torch.tensor([index + size if index < 0 else index for index in indices])
    # Contiguous as stacking would make them, since the layout decides how kernels round.
    return Rows([t.index_select(0, rows.to(t.device)).contiguous() for t in source.tensors])
