"""Iterable datasets, seeded by place and shared among workers without repeats."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import count, islice
from typing import Any

import torch
from torch.utils.data import IterableDataset, get_worker_info
from torch.utils.data._utils import worker as torch_worker

from lit_guide._loading.order import placement
from lit_guide._loading.samples import Transform, transformed
from lit_guide.callbacks._support.errors import InputError
from lit_guide.callbacks._support.plain import NotPlainError, from_plain, to_plain
from lit_guide.callbacks._support.searching import Search, is_tensor
from lit_guide.seeding import (
    digest_of,
    generator_states,
    generators_used,
    reseed,
    set_generator_states,
)

# The shard of a stream that every worker reads whole.
WHOLE = -1


@dataclass(frozen=True)
class Mark:
    """How far one reader had come when it made a batch.

    Attributes:
        shard: The worker's id if the stream splits itself, and otherwise `WHOLE`.
        epoch: The epoch that it was reading.
        batches: How many it had read in that epoch, this one included.
        state: The stream's own `state_dict`, or None if it offers none.
        batches_in_state: How many that state accounts for. The rest must be read again.
        opening_draws: A digest of the global generators after the epoch's first batch.
    """

    shard: int
    epoch: int
    batches: int
    state: Any = None
    batches_in_state: int = 0
    opening_draws: int | None = None


@dataclass(frozen=True)
class Bookmark:
    """Where a resumed epoch starts: each shard's latest mark, and whose turn it is."""

    epoch: int
    marks: dict[int, Mark]
    next_worker: int


class KeyedBatches(IterableDataset):
    """A stream's collated batches, each with its `Mark`.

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
        self.bookmark: Bookmark | None = None
        self._has_own_epoch = False
        # In shared memory, where persistent workers see it change.
        self.epoch_and_rank = torch.zeros(2, dtype=torch.int64).share_memory_()

    def start_epoch(self, epoch: int) -> None:
        self.epoch_and_rank.copy_(torch.tensor([epoch, placement(None)[0]]))

    def __iter__(self) -> Iterator[tuple[Any, Mark] | None]:
        epoch, rank = self.epoch_and_rank.tolist()
        mark = None
        if self.bookmark is not None and self.bookmark.epoch == epoch:
            own_id = getattr(get_worker_info(), "id", 0)
            mark = self.bookmark.marks.get(own_id, self.bookmark.marks.get(WHOLE))
            if own_id < self.bookmark.next_worker:
                # torch asks worker 0 first, so those whose turn is over pass once.
                yield None
        if mark is not None and mark.epoch < epoch:
            # Ends the earlier epoch as the first run did, for state that outlasts an epoch.
            if mark.state is not None and mark.batches_in_state == mark.batches:
                next(self._read(mark.epoch, mark), None)
            mark = None
        for batch, reached, worker in self._read(epoch, mark):
            for offset, sample in enumerate(batch):
                place = (reached.batches - 1) * self.batch_size + offset
                reseed(self.seed, "sample", epoch, rank, worker.shard, place)
                batch[offset] = transformed(sample, self.transform)
            yield self.collate(batch), reached

    def _read(
        self, epoch: int, mark: Mark | None
    ) -> Iterator[tuple[list[Any], Mark, "_WatchedWorker"]]:
        """Yields this worker's batches of raw samples, from after the mark."""
        # A restored stream may have its share in its state, and not ask for the worker's id again.
        is_split = mark is not None and mark.shard != WHOLE
        worker = _WatchedWorker((self.seed, "stream", epoch), is_split)
        samples, keeper, start_state = self._open(epoch, mark, worker)
        first, done = (0, 0) if mark is None else (mark.batches_in_state, mark.batches)
        states = generator_states()
        opening_draws = mark.opening_draws if mark is not None and first else None
        draws_throughout = False
        for number in count(first):
            # The stream draws from one unbroken sequence, so a seed that it sets itself holds.
            set_generator_states(states)
            with worker:
                batch = list(islice(samples, self.batch_size))
            earlier, states = states, generator_states()
            if not batch or (self.drop_last and len(batch) < self.batch_size):
                if number == 0 and not worker.is_split and not torch.distributed.is_initialized():
                    raise self._nothing_to_read(len(batch))
                return
            # A shuffle at the start is drawn again on resuming. Later draws aren't in the stream's
            # state, so only reading from the start brings them back.
            drew = keeper is not None and any(generators_used(earlier, states))
            if keeper is not None and opening_draws is None:
                opening_draws = digest_of(states)
            elif drew and not draws_throughout:
                # A resumed reading's first batch may hold both kinds.
                draws_throughout = number > first or digest_of(states) != opening_draws
            if number < done or not worker.owns_batch(number):
                continue
            state = None if draws_throughout or (drew and not number) else _state_of(keeper)
            held = (start_state, first) if state is None else (state, number + 1)
            shard = worker.shard if worker.is_split else WHOLE
            if self._is_last_by_length(number):
                # Lightning stops at the length, and the stream's code after its loop must run.
                with worker:
                    next(samples, None)
            yield batch, Mark(shard, epoch, number + 1, *held, opening_draws), worker

    def _open(
        self, epoch: int, mark: Mark | None, worker: "_WatchedWorker"
    ) -> tuple[Iterator[Any], Any, Any]:
        """Returns the samples, whichever of stream and iterator offers state, and that state."""

        def restored(keeper: Any) -> Any:
            if mark is None or mark.state is None:
                return _state_of(keeper)
            keeper.load_state_dict(from_plain(mark.state))
            return mark.state

        is_training = self.split == "train"
        if is_training and hasattr(self.source, "set_epoch"):
            if get_worker_info() is not None and not self._has_own_epoch:
                _take_own_epoch(self.source)
                self._has_own_epoch = True
            self.source.set_epoch(epoch)
        reseed(self.seed, "stream", epoch)
        with worker:
            if is_training and _offers_state(self.source):
                state = restored(self.source)
                return iter(self.source), self.source, state
            samples = iter(self.source)
            if is_training and _offers_state(samples):
                return samples, samples, restored(samples)
        return samples, None, None

    def _is_last_by_length(self, number: int) -> bool:
        return isinstance(self, SizedKeyedBatches) and number + 1 == len(self)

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


def _take_own_epoch(stream: Any) -> None:
    """Copies an epoch that the stream keeps in shared memory, as Hugging Face's do.

    Every worker sets it. Shared, their writes would race, and one that is ending the earlier epoch
    would take the others back with it.
    """
    for steps, tensor in Search(is_tensor).within(stream):
        if steps and "epoch" in steps[-1].lower() and tensor.numel() == 1 and tensor.is_shared():
            tensor.data = tensor.clone()


def _offers_state(stream: Any) -> bool:
    return hasattr(stream, "state_dict") and hasattr(stream, "load_state_dict")


def _state_of(keeper: Any) -> Any:
    with suppress(NotPlainError):
        return None if keeper is None else to_plain(keeper.state_dict())
    return None


class _WatchedWorker:
    """Stands in for torch's worker info while the stream runs, to see whether it is asked."""

    def __init__(self, key: tuple[int | str, ...], is_split: bool) -> None:
        self._info = get_worker_info()
        self._key = key
        self._was_asked = False
        self.is_split = is_split

    def __getattr__(self, name: str) -> Any:
        assert self._info is not None
        if name == "dataset":
            return self._info.dataset.source  # type: ignore[attr-defined]
        if name in ("id", "seed") and not self._was_asked:
            self._was_asked = self.is_split = True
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
        return self._info.id if self._info is not None and self.is_split else 0

    def owns_batch(self, number: int) -> bool:
        info = self._info
        return info is None or self.is_split or number % info.num_workers == info.id
