"""The DataLoaders that GuideDataModule returns."""

import warnings
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from itertools import islice
from typing import Any

from torch.utils.data import DataLoader, default_collate

from lit_guide._loading.order import placement
from lit_guide._loading.samplers import EpochOrder
from lit_guide._loading.samples import collate
from lit_guide._loading.streams import WHOLE, Bookmark, KeyedBatches, Mark
from lit_guide.callbacks._support import position, ranks
from lit_guide.callbacks._support.output import counted, say
from lit_guide.seeding import generators_restored

_END = object()


class KeyedLoader(DataLoader):
    """Starts reading at the first `next`, and leaves the global generators as it found them.

    Lightning calls `iter` before it sets the epoch, so an eager start would have workers fetch
    the wrong epoch on resuming.
    """

    dataset: Any
    _trainer: Any = None

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        if isinstance(self.dataset, KeyedBatches):
            yield from (batch for batch, _ in self._marked_batches(epoch=0))
        else:
            yield from self._fetched()

    @property
    def stacks_samples(self) -> bool:
        """Tells the guard whether a batch's first axis is sure to hold its samples."""
        return self.collate_fn in (collate, default_collate)

    @contextmanager
    def following(self, trainer: Any) -> Iterator[None]:
        """Lets a loader that was built outside the Trainer see how far that has trained."""
        own, self._trainer = self._trainer, trainer
        try:
            yield
        finally:
            self._trainer = own

    def _marked_batches(self, epoch: int) -> Iterator[tuple[Any, Mark]]:
        self.dataset.start_epoch(epoch)
        return (item for item in self._fetched() if item is not None)

    def _fetched(self) -> Iterator[Any]:
        batches = super().__iter__()
        if self.num_workers > 0 or getattr(self.dataset, "is_plain_tensors", False):
            yield from batches
            return
        while True:
            with generators_restored():
                batch = next(batches, _END)
            if batch is _END:
                return
            yield batch

    def _trained(self, epoch: int, delivered: int) -> tuple[int, int]:
        """The epoch to resume and its trained batches. Without a Trainer, what was delivered."""
        if self._trainer is None:
            return epoch, delivered
        now = position.current(self._trainer)
        return now.epoch, now.batches or 0

    def _say(self, text: str) -> None:
        if self._trainer is None:
            warnings.warn(text, stacklevel=1)
        else:
            say(self._trainer, text)


class SampleLoader(KeyedLoader):
    """Trains on a map-style dataset, and resumes without reading the samples that it skips."""

    _epoch = _delivered = 0
    _start: tuple[int, int] | None = None

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        self._epoch = getattr(self.sampler, "epoch", 0)
        (epoch, skipped), self._start = self._start or (self._epoch, 0), None
        batches = self._fetched()
        if isinstance(self.sampler, EpochOrder):
            self._delivered = self.sampler.skipped_batches = skipped * (epoch == self._epoch)
        else:
            # Under overfit_batches, Lightning has put in a sampler of its own.
            self._delivered, batches = skipped, islice(batches, skipped, None)
        for batch in batches:
            self._delivered += 1
            yield batch

    def state_dict(self) -> dict[str, Any]:
        epoch, batches = self._start or self._trained(self._epoch, self._delivered)
        return {"epoch": epoch, "batches": batches, **self._shape()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        batches = state.get("batches", 0) if "samples" in state else 0
        now = self._shape()
        if batches and self._trainer is not None and any(state[key] != now[key] for key in now):
            batches = self._moved(min(batches * state["samples_per_batch"], state["samples"]))
        self._start = (state.get("epoch", 0), batches)

    def _shape(self) -> dict[str, int]:
        step = (self.batch_size or 1) * placement(self._trainer)[1]
        return {"samples": len(self.dataset), "samples_per_batch": step}

    def _moved(self, trained: int) -> int:
        """Finds the place in batches of another size, repeating samples rather than losing any."""
        step, window = self._shape()["samples_per_batch"], self._trainer.accumulate_grad_batches
        is_over = trained >= len(self.dataset)
        batches = len(self) if is_over else trained // step // window * window
        position.move_to_batch(self._trainer, batches, is_last=batches == len(self))
        repeated = 0 if is_over else trained - batches * step
        self._say(
            f"This epoch's batches have changed. It had trained on {counted(trained, 'sample')}, "
            f"and goes on after batch {batches} of {len(self)}, which repeats {repeated} places "
            "in its order."
        )
        return batches


class StreamLoader(KeyedLoader):
    """Trains on a stream, and resumes from the marks that came with the trained batches."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._passes = 0
        # By the epoch's batches so far. Several, because Lightning fetches ahead of training.
        self._places: deque[tuple[int, Bookmark]] = deque([(0, Bookmark(0, {}, 0))], maxlen=3)
        self._first_batch = 0

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        epoch = self._passes if self._trainer is None else self._trainer.current_epoch
        self._passes = epoch + 1
        start, delivered = self.dataset.bookmark, self._first_batch
        if start is None or start.epoch != epoch:
            start, delivered = Bookmark(epoch, self._places[-1][1].marks, 0), 0
        self._places.clear()
        self._places.append((delivered, start))
        marks = start.marks
        for number, (batch, mark) in enumerate(self._marked_batches(epoch), delivered + 1):
            marks = {**marks, mark.shard: mark}
            self._places.append((number, Bookmark(epoch, marks, mark.shard + 1)))
            yield batch

    def state_dict(self) -> dict[str, Any]:
        """Gathers every rank's place, so all ranks must call it."""
        delivered, place = self._places[-1]
        epoch, batches = self._trained(place.epoch, delivered)
        trained = batches
        if epoch > place.epoch:
            trained = self._trainer.fit_loop.epoch_loop.batch_progress.current.processed
        place = dict(self._places).get(trained, place)
        mine = {
            "marks": [asdict(mark) for mark in place.marks.values()],
            "next_worker": place.next_worker if batches else 0,
        }
        return {"epoch": epoch, "batches": batches, **self._shape(), "ranks": ranks.gather(mine)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        rank, size = placement(self._trainer)
        if len(state.get("ranks", ())) != size or not self._fits(state):
            if state.get("batches") and self._trainer is not None:
                position.move_to_batch(self._trainer, 0, is_last=False)
                self._say(
                    "The stream's saved place doesn't fit this batch size or number of workers or "
                    f"processes, so the epoch starts over and repeats {state['batches']} batches."
                )
            return
        mine, workers = state["ranks"][rank], max(self.num_workers, 1)
        marks = {mark["shard"]: Mark(**mark) for mark in mine["marks"]}
        turn = state["batches"] if WHOLE in marks else mine["next_worker"]
        self.dataset.bookmark = Bookmark(state["epoch"], marks, turn % workers)
        self._passes, self._first_batch = state["epoch"], state["batches"]
        self._places.append((self._first_batch, self.dataset.bookmark))
        current = [mark for mark in marks.values() if mark.epoch == state["epoch"]]
        if again := sum(mark.batches - mark.batches_in_state for mark in current):
            reason = "draws random numbers that its state_dict doesn't hold"
            if all(mark.state is None for mark in current):
                reason = "has no state_dict of plain data"
            elif all(mark.batches == 1 for mark in current if mark.batches > mark.batches_in_state):
                reason = "stopped after a reader's first batch, too early to rely on its state_dict"
            self._say(
                f"The stream {reason}, so it starts over: reading repeats this epoch's first "
                f"{again * self.dataset.batch_size} samples, and training skips them. If the "
                "stream doesn't give the same samples again, others are repeated or missed."
            )

    def _shape(self) -> dict[str, int]:
        return {"batch_size": self.dataset.batch_size, "workers": max(self.num_workers, 1)}

    def _fits(self, state: dict[str, Any]) -> bool:
        shards = {mark["shard"] for share in state["ranks"] for mark in share["marks"]}
        now = self._shape()
        same_workers = shards <= {WHOLE} or state["workers"] == now["workers"]
        return same_workers and state["batch_size"] == now["batch_size"]


def unchanged(batch: Any) -> Any:
    return batch
