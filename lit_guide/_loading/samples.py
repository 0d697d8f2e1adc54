"""Map-style datasets whose samples are seeded by (seed, epoch, index)."""

from collections.abc import Callable, Sequence
from typing import Any

from torch.utils.data import Dataset

from lit_guide.seeding import reseed

Transform = Callable[[Any], Any]


def transformed(sample: Any, transform: Transform | None) -> Any:
    """Applies the transform to a tuple's first item, and otherwise to the whole sample."""
    if transform is None:
        return sample
    if not isinstance(sample, tuple):
        return transform(sample)
    items = (transform(sample[0]), *sample[1:])
    return sample._make(items) if hasattr(sample, "_make") else items


class KeyedSamples(Dataset):
    """Some or all of a dataset. Reading and transforming a sample draws from the sample's seed.

    Args:
        source: Anything with a length that takes an index.
        indices: The source's samples that belong here.
        transform: Applied to each sample.
        seed: The run's seed, or a fixed word where samples must be the same in every run.
    """

    def __init__(
        self, source: Any, indices: Sequence[int], transform: Transform | None, seed: int | str
    ) -> None:
        self.source = source
        self.indices = indices
        self.transform = transform
        self.seed = seed

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, key: int | tuple[int, int] | list[int]) -> Any:
        if isinstance(key, list):
            return [self[position] for position in key]
        # The epoch travels with the key, so persistent workers never hold a stale one.
        epoch, position = key if isinstance(key, tuple) else (0, key)
        index = int(self.indices[position])
        reseed(self.seed, "sample", epoch, index)
        return transformed(self.source[index], self.transform)
