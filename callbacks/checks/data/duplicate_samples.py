"""The rule duplicate-samples."""

from typing import TYPE_CHECKING, Any

import numpy as np
from torch.utils.data import RandomSampler, SequentialSampler
from typing_extensions import override

from lit_guide.callbacks._guard.check import Check
from lit_guide.callbacks._support.searching import copy_of_vars
from lit_guide.callbacks.checks.data import structure
from lit_guide.callbacks.checks.data.batches import Batches, Pass
from lit_guide.callbacks.checks.data.fingerprints import begin_alike

if TYPE_CHECKING:
    from lit_guide.callbacks._guard.run import Run

_Delivery = dict[str, np.ndarray]
_MOST_COMPARED = 2048


class DuplicateSamples(Check):
    """Workers or ranks each deliver the same samples.

    Why it matters:
        Every worker and every rank runs its own copy of a dataset. Unless each takes its share,
        an epoch holds each sample several times, and the extra processes add nothing.

    Failing:
        class Stream(torch.utils.data.IterableDataset):
            data = samples(32)

            def __len__(self):
                return 32

            def __iter__(self):
                for index in range(32):
                    yield self.data[index]

        fit(Base(), DataLoader(Stream(), batch_size=8, num_workers=2))

    Fixed:
        class Stream(torch.utils.data.IterableDataset):
            data = samples(32)

            def __len__(self):
                return 32

            def __iter__(self):
                worker = torch.utils.data.get_worker_info()
                for index in range(worker.id, 32, worker.num_workers):
                    yield self.data[index]

        fit(Base(), DataLoader(Stream(), batch_size=8, num_workers=2))

    Stays quiet on:
        Sampling with replacement, naturally repeated rows, and a sampler's padding. Ranks that
        each evaluate the whole set get a hint.

    Known false alarms and misses:
        It warns of files that hold the same rows and go to different workers. It compares the
        first two workers, and misses a stream that each of them both shuffles and augments.
    """

    rule = "duplicate-samples"
    commands = ("fit", "validate", "test", "predict")

    def __init__(self, run: "Run") -> None:
        super().__init__(run)
        self._batches = self.observer(Batches)
        self._fresh: list[Pass] = []
        self._has_checked_early = False

    @override
    def on_train_batch_end(self, outputs: Any, batch: Any) -> None:
        # An endless stream never reaches the end of an epoch.
        if not self._has_checked_early and self.run.step >= 64:
            self._has_checked_early = True
            self._check_workers(self._batches.training)

    @override
    def on_train_epoch_end(self) -> None:
        self._check_workers(self._batches.training)

    @override
    def on_eval_end(self) -> None:
        self._check_workers(self._batches.evaluation)

    @override
    def share(self) -> Any:
        fresh, self._fresh = self._fresh, []
        # Ranks that split one model are meant to get the same data.
        replicas = (self.run.trainer.distributed_sampler_kwargs or {}).get("num_replicas")
        if not fresh or replicas != self.run.trainer.world_size:
            return None
        return [
            (
                structure.name_of(reading.loader),
                reading.input,
                _delivery(reading, slice(None)) if _may_overlap(reading.loader) else {},
                _whole_dataset(reading.loader),
            )
            for reading in fresh
        ]

    @override
    def on_shared(self, shares: list[Any]) -> None:
        for rank, theirs in enumerate(shares[1:], start=1):
            for (name, path, first, rows), (_, _, other, other_rows) in zip(
                shares[0], theirs, strict=False
            ):
                if (rows is not None and rows == other_rows) or _are_same(first, other, path):
                    self._report_ranks(name, rank)
                    return

    def _check_workers(self, passes: list[Pass]) -> None:
        self._fresh = [reading for reading in passes if not reading.is_glance]
        for reading in self._fresh:
            loader, workers = reading.loader, structure.workers_of(reading.loader)
            if workers < 2 or not structure.is_stream(loader):
                continue
            # A loader takes batches from its workers in turn.
            first, second = (_delivery(reading, slice(n, None, workers)) for n in (0, 1))
            if _are_same(first, second, reading.input) and not _stores_repeats(loader):
                name = structure.name_of(loader)
                self.report(
                    name,
                    f"The {workers} workers of {name} deliver the same samples in "
                    f"{self.run.activity}, seen at step {self.run.step}.\n"
                    "Each worker runs its own copy of the stream, so samples count several times.",
                    "in __iter__, take only the share that torch.utils.data.get_worker_info() "
                    "assigns, or use one worker.",
                    cause="workers",
                )

    def _report_ranks(self, name: str, rank: int) -> None:
        is_training = self.run.meeting != "evaluation"
        self.report(
            name,
            f"Ranks 0 and {rank} get the same samples from {name} in {self.run.activity}, seen at "
            f"step {self.run.step}.\nThey repeat each other's work, so more devices add nothing.",
            "leave use_distributed_sampler on or pass a DistributedSampler; in a stream, take "
            "only this rank's share.",
            cause="ranks",
            severity=None if is_training or self.run.command == "predict" else "hint",
        )


def _delivery(reading: Pass, batches: slice) -> _Delivery:
    return {path: reading.sequence(path, batches)[:_MOST_COMPARED] for path in reading.forms}


def _are_same(first: _Delivery, second: _Delivery, path: str) -> bool:
    if path not in first or path not in second:
        return False
    # Augmentation changes the inputs, but leaves the labels in the same order.
    if any(begin_alike(first[key], second[key]) for key in first.keys() & second.keys()):
        return True
    mine, theirs = set(first[path].tolist()), set(second[path].tolist())
    # Rows that repeat by nature do so within one process as often as between two.
    repeats = len(first[path]) - len(mine) + len(second[path]) - len(theirs)
    return len(mine & theirs) >= max(8, 10 * repeats, min(len(mine), len(theirs)) / 5)


def _may_overlap(loader: Any) -> bool:
    sampler = structure.sampler_of(loader)
    is_shared_out = type(sampler).__name__.endswith(("DistributedSampler", "SamplerWrapper"))
    is_split = is_shared_out and copy_of_vars(sampler).get("num_replicas", 2) > 1
    takes_rank_zero = is_split and copy_of_vars(sampler).get("rank") == 0
    return takes_rank_zero or not (is_split or _stores_repeats(loader))


def _whole_dataset(loader: Any) -> int | None:
    """Identifies the stored rows, if this process reads every one of them."""
    sampler = structure.sampler_of(loader)
    is_shuffled = type(sampler) is RandomSampler and structure.is_permutation(sampler)
    is_whole = is_shuffled or type(sampler) is SequentialSampler
    return structure.stored_digest(loader) if is_whole else None


def _stores_repeats(loader: Any) -> bool:
    rows = structure.rows_behind(loader)
    return rows is not None and len(np.unique(rows.prints)) < 0.6 * len(rows.prints)
