"""The rule dropped-eval-samples."""

from typing import TYPE_CHECKING, Any

import numpy as np
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    RandomSampler,
    WeightedRandomSampler,
    default_collate,
)
from typing_extensions import override

from lit_guide.callbacks._guard.check import Check
from lit_guide.callbacks._support import internals
from lit_guide.callbacks._support.searching import copy_of_vars
from lit_guide.callbacks.checks.data import structure
from lit_guide.callbacks.checks.data.batches import Batches, Pass
from lit_guide.callbacks.checks.data.sample_lists import is_inside

if TYPE_CHECKING:
    from lit_guide.callbacks._guard.run import Run

_READ_ONCE = "read each evaluation sample once, with a plain DataLoader and no sampler."


class DroppedEvalSamples(Check):
    """Evaluation drops samples, or counts some twice.

    Why it matters:
        The score is then not that of the whole set. It changes with the batch size or the number
        of devices, and can't be compared with anyone else's.

    Failing:
        fit(Base(), val=DataLoader(samples(30), batch_size=8, drop_last=True))

    Fixed:
        fit(Base(), val=DataLoader(samples(30), batch_size=8))

    Stays quiet on:
        Limits that are set on the Trainer, `drop_last` with nothing left over, and samplers that
        pick a split. A distributed sampler's padding gets a hint during `fit`, or below 1% of the
        set, and so does `drop_last` on a stream of unknown length.

    Known false alarms and misses:
        It warns of padding that the module removes again. It misses samples that a step skips,
        and those that a custom sampler loses on several ranks or beyond 512 batches.
    """

    rule = "dropped-eval-samples"
    commands = ("fit", "validate", "test", "predict")

    def __init__(self, run: "Run") -> None:
        super().__init__(run)
        self._batches = self.observer(Batches)
        self._checked: list[Any] = []

    @override
    def on_eval_end(self) -> None:
        passes = self._batches.evaluation
        loaders = [reading.loader for reading in passes]
        is_known = list(map(id, loaders)) == list(map(id, self._checked))
        if self.run.trainer.sanity_checking or is_known:
            return
        self._checked = loaders
        for reading in passes:
            if isinstance(reading.loader, DataLoader) and not self._is_limited(reading.loader):
                self._check_batches(reading)
                self._check_sampler(reading.loader)
                self._check_count(reading)
        lengths = {structure.length(loader) for loader in loaders} - {None}
        mode = self._batches.evaluation_mode
        is_uneven = len(lengths) > 1 and mode in ("min_size", "max_size_cycle")
        if is_uneven and not any(map(self._is_limited, loaders)):
            effect = "cuts the longer short" if mode == "min_size" else "repeats the shorter"
            seen = f"is combined with a loader of another length, and mode={mode!r} {effect}"
            self._report(loaders[0], seen, 'use mode="sequential" or "max_size".')

    def _is_limited(self, loader: Any) -> bool:
        limit = getattr(self.run.trainer, f"limit_{self.run.eval_split}_batches")
        if isinstance(limit, float):
            return limit < 1
        batches = structure.length(loader)
        return batches is None or limit <= batches

    def _check_batches(self, reading: Pass) -> None:
        loader = reading.loader
        batcher = copy_of_vars(loader.batch_sampler) or copy_of_vars(loader.sampler)
        batch_size = batcher.get("batch_size")
        if not batcher.get("drop_last") or not isinstance(batch_size, int):
            return
        fix = "pass drop_last=False to evaluation loaders."
        if not structure.is_stream(loader):
            is_plain = structure.sampler_of(loader) is batcher.get("sampler")
            size = structure.length(batcher["sampler"]) if is_plain else None
            if size and size % batch_size:
                seen = f"loses {size % batch_size} of {size} samples to drop_last=True"
                self._report(loader, seen, fix)
        elif (size := _stream_size(loader)) is None:
            seen = "has drop_last=True, which loses any samples after the last full batch"
            self._report(loader, seen, fix, is_minor=True)
        elif size % batch_size:
            self._report(loader, f"loses some of its {size} samples to drop_last=True", fix)

    def _check_sampler(self, loader: Any) -> None:
        outer = structure.sampler_of(loader)
        sampler = internals.users_sampler(outer)
        if type(sampler) in (RandomSampler, WeightedRandomSampler) and sampler.replacement:
            seen = "is sampled with replacement, which skips some samples and repeats others"
            self._report(loader, seen, _READ_ONCE)
        elif type(sampler) is RandomSampler and len(sampler) != len(sampler.data_source):
            seen = f"has {len(sampler.data_source)} samples, and {len(sampler)} are drawn"
            self._report(loader, seen, _READ_ONCE)
        for part in structure.parts_of(loader):
            # A wrapper may repeat an index on purpose, for another crop or window.
            is_plain = type(loader.dataset).__module__.startswith("torch.")
            if is_plain and (repeats := len(part.indices) - len(np.unique(part.indices))):
                fix = "list each index once, and oversample only the training part."
                self._report(loader, f"repeats {repeats} of its indices", fix)
        if type(outer) is DistributedSampler or outer is not sampler:
            self._check_padding(loader, outer)

    def _check_padding(self, loader: Any, sampler: Any) -> None:
        size = len(sampler.dataset)
        extra = sampler.total_size - size
        if extra < 0:
            seen = f"loses {-extra} of {size} samples to its DistributedSampler's drop_last=True"
            self._report(loader, seen, "evaluate on one device, or without drop_last.")
        elif extra:
            self._report(
                loader,
                f"has {size} samples, and counts {extra} twice on {sampler.num_replicas} ranks",
                "compute final scores on one device, with Trainer(devices=1).",
                is_minor=self.run.command == "fit" or extra < size / 100,
            )

    def _check_count(self, reading: Pass) -> None:
        """For samplers and collate functions of the user's, only what arrives tells."""
        loader, sizes = reading.loader, reading.sizes
        size = structure.length(loader.dataset)
        if not (size and sizes and all(sizes) and reading.is_complete):
            return
        # Another collate function may put time, or a graph's nodes, first.
        is_stacked = loader.collate_fn is default_collate
        has_rows = is_stacked or (len(reading.forms) > 1 and max(sizes) == loader.batch_size)
        missing = size - sum(sizes)
        # A list may leave out samples that have no target, or be as long as a batch by chance.
        if is_inside(reading.input, reading.possible_lists):
            return
        # A sampler that leaves out more than a batch is taken to pick a split.
        sampler = structure.sampler_of(loader)
        is_split = structure.parts_of(loader) and not structure.is_in_order(sampler)
        is_remainder = abs(missing) < max(sizes) and not is_split
        is_loss = missing and (is_remainder or structure.is_in_order(sampler))
        if has_rows and is_loss and self.run.trainer.world_size == 1:
            self._report(loader, f"has {size} samples, and {sum(sizes)} arrive", _READ_ONCE)

    def _report(self, loader: Any, seen: str, fix: str, is_minor: bool = False) -> None:
        name = structure.name_of(loader)
        self.report(
            name,
            f"In {self.run.activity}, {name} {seen}.\n"
            "The results are not those of the whole set, with each sample counted once.",
            fix,
            severity="hint" if is_minor else None,
        )


def _stream_size(loader: Any) -> int | None:
    """What the stream says, or else the length of the one table or dataset that it holds."""
    size = structure.length(loader.dataset)
    if size is not None:
        return size
    held = copy_of_vars(loader.dataset).values()
    tables = list(filter(_is_a_table, held))
    return len(tables[0]) if len(tables) == 1 else None


def _is_a_table(value: Any) -> bool:
    has_axes = hasattr(type(value), "ndim") and getattr(value, "ndim", 0) > 1
    return has_axes or "tensors" in copy_of_vars(value)
