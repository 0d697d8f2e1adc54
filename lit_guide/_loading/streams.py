"""Iterable datasets, seeded by place and shared among workers without repeats."""

from collections.abc import Callable, Iterator
from itertools import count, islice
from typing import Any

import torch
from torch.utils.data import IterableDataset, get_worker_info
from torch.utils.data._utils import worker as torch_worker

from lit_guide._loading.order import placement
from lit_guide._loading.samples import Transform, transformed
from lit_guide.callbacks._support.errors import InputError
from lit_guide.seeding import generator_states, reseed, set_generator_states


class KeyedBatches(IterableDataset):
    """A stream's collated batches.

    A stream that asks `get_worker_info()` for the worker's id is trusted to split itself. Any
    other would come out once per worker, so here the workers take turns at its batches, which
    keeps the order of a single process.
    """

    def __init__(
        self,
        source: Any,
        split: str,
        transform: Transform | None,
        seed: int | str,
        batch_size: int,
        drop_last: bool,
        collate: Callable[[list[Any]], Any],
    ) -> None:
        self.source = source
        self.split = split
        self.transform = transform
        self.seed = seed
        self.batch_size = batch_size
        self.drop_last = drop_last
        self.collate = collate
        # In shared memory, where persistent workers see it change.
        self.epoch_and_rank = torch.zeros(2, dtype=torch.int64).share_memory_()

    def start_epoch(self, epoch: int) -> None:
        self.epoch_and_rank.copy_(torch.tensor([epoch, placement(None)[0]]))

    def __iter__(self) -> Iterator[Any]:
        epoch, rank = self.epoch_and_rank.tolist()
        if self.split == "train" and hasattr(self.source, "set_epoch"):
            self.source.set_epoch(epoch)
        worker = _WatchedWorker((self.seed, "stream", epoch))
        reseed(self.seed, "stream", epoch)
        with worker:
            samples = iter(self.source)
        states = generator_states()
        for number in count():
            # The stream draws from one unbroken sequence, so a seed that it sets itself holds.
            set_generator_states(states)
            with worker:
                batch = list(islice(samples, self.batch_size))
            states = generator_states()
            if not batch or (self.drop_last and len(batch) < self.batch_size):
                if number == 0 and not worker.was_asked and not torch.distributed.is_initialized():
                    raise self._nothing_to_read(len(batch))
                return
            if worker.owns_batch(number):
                for offset, sample in enumerate(batch):
                    place = number * self.batch_size + offset
                    reseed(self.seed, "sample", epoch, rank, worker.shard, place)
                    batch[offset] = transformed(sample, self.transform)
                yield self.collate(batch)

    def _nothing_to_read(self, found: int) -> InputError:
        if found:
            return InputError(
                f"The {self.split} stream has {found} samples, so drop_last=True leaves no batch "
                f"of {self.batch_size}. Lower batch_size, or turn drop_last off."
            )
        return InputError(
            f"The {self.split} stream is empty. Check its source, and that its __iter__ starts "
            "over for every epoch."
        )


class SizedKeyedBatches(KeyedBatches):
    """For a stream that knows its length, where only one process reads it."""

    def __len__(self) -> int:
        size = len(self.source)
        return size // self.batch_size if self.drop_last else -(-size // self.batch_size)


class _WatchedWorker:
    """Stands in for torch's worker info while the stream runs, to see whether it is asked."""

    def __init__(self, key: tuple[int | str, ...]) -> None:
        self._info = get_worker_info()
        self._key = key
        self.was_asked = False

    def __getattr__(self, name: str) -> Any:
        assert self._info is not None
        if name == "dataset":
            return self._info.dataset.source  # type: ignore[attr-defined]
        if name in ("id", "seed") and not self.was_asked:
            self.was_asked = True
            # From here on the workers read different samples, and must draw different numbers.
            reseed(*self._key, self._info.id, "start")
        return getattr(self._info, name)

    def __enter__(self) -> None:
        if self._info is not None:
            torch_worker._worker_info = self  # type: ignore[assignment]

    def __exit__(self, *exception: object) -> None:
        torch_worker._worker_info = self._info

    @property
    def shard(self) -> int:
        return self._info.id if self._info is not None and self.was_asked else 0

    def owns_batch(self, number: int) -> bool:
        info = self._info
        return info is None or self.was_asked or number % info.num_workers == info.id
