"""The rule memory-growth."""

from collections import defaultdict
from typing import Any

from torch.utils.data import ConcatDataset, Subset, TensorDataset
from typing_extensions import override

from lit_guide.callbacks._guard.check import Check
from lit_guide.callbacks._guard.run import Run
from lit_guide.callbacks._memory.out_of_memory import is_out_of_memory
from lit_guide.callbacks._memory.sizes import GIB, KIB, MIB, amount
from lit_guide.callbacks._memory.usage import allocated_bytes, resident_bytes
from lit_guide.callbacks._support.output import shortlist
from lit_guide.callbacks.checks.data.structure import length
from lit_guide.callbacks.checks.memory.census import Census, Holder, loaders_in
from lit_guide.callbacks.checks.memory.emptying import (
    is_below_its_capacity,
    is_emptied_between_epochs,
)
from lit_guide.callbacks.checks.memory.pacing import EVIDENCE, FIRST_VERDICT, SHORTEST_GAP, Pacing
from lit_guide.callbacks.checks.memory.trend import Growth, Point, Trend
from lit_guide.callbacks.finding import Severity

_FAST, _SLOW = MIB // 2, 4 * KIB
_WORTH_A_HINT, _WORTH_A_WARNING = 8 * MIB, 32 * MIB
_MOST_FOR_AN_EPOCH = GIB
_MOST_SHARES = 4
_WHY = "At this rate a long run will run out of memory."


class MemoryGrowth(Check):
    """Memory rises steadily, in an attribute, a callback, a metric, a global or the process.

    Why it matters:
        Something from every step is kept and never let go of. The run dies when memory is full,
        which may be hours later and at a line that has nothing to do with it.

    Failing:
        class Model(Base):
            def on_fit_start(self):
                self.pictures = []

            def training_step(self, batch):
                self.pictures.append(torch.ones(512, 512))
                return self.loss(batch)

        fit(Model(), max_epochs=13)

    Fixed:
        from collections import deque

        class Model(Base):
            def on_fit_start(self):
                self.pictures = deque(maxlen=16)

            def training_step(self, batch):
                self.pictures.append(torch.ones(512, 512))
                return self.loss(batch)

        fit(Model(), max_epochs=13)

    Stays quiet on:
        Warm-up, caches that level off, a deque with a `maxlen`, a dataset's cache of its samples,
        and lists and metrics that have been seen to be emptied. It takes 84 steps of steady growth
        and 32 MiB in all to draw a warning, at 0.5 MiB a step, or at 4 KiB a step if that goes on
        from epoch to epoch. When the run ends, 40 steps are enough, and 12 draw a hint. So does a
        ring buffer or a queue that is still shorter than the length at which it makes room, or
        that makes room at a length that can't be read from the code.

    Known false alarms and misses:
        It warns of a cache outside a dataset that gains 0.5 MiB a step and isn't full by step 96,
        and of a list that grows as fast until a longer epoch ends, unless an epoch's hook itself
        empties it and it will stay below 1 GiB. A cache that fills at random can look steady by
        chance. It searches the modules, the callbacks, the data module, the datasets, their
        classes, hooks and globals. Growth elsewhere is reported without a name, and growth in
        loader workers is missed.
    """

    rule = "memory-growth"
    every_step = frozenset({"on_train_batch_start"})

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._census = Census(run)
        self._holders: dict[str, Trend] = defaultdict(Trend)
        self._totals: dict[str, Trend] = defaultdict(Trend)
        self._pacing = Pacing()
        self._batches = 0
        self._most_held_bytes = 0.0
        self._growing: set[str] = set()
        self._has_run_out = False

    @override
    def on_train_batch_start(self, batch: Any) -> None:
        if self._batches >= self._pacing.next_glance:
            self._glance()
        self._batches += 1

    @override
    def on_exception(self, exception: BaseException) -> None:
        # No new count: there may be no memory for one.
        if is_out_of_memory(exception):
            self._has_run_out = True
            self._judge(12, _WORTH_A_WARNING, "warning")

    @override
    def on_end(self) -> None:
        if 0 < self._pacing.last_count <= self._batches - SHORTEST_GAP:
            self._count(self._in_use())
        self._judge(40, _WORTH_A_WARNING, "warning")
        self._judge(12, _WORTH_A_HINT, "hint")

    @override
    def is_undecided(self) -> bool:
        return self._batches <= FIRST_VERDICT and any(
            trend.latest_rate() >= _FAST for trend in self._holders.values()
        )

    def _glance(self) -> None:
        in_use = self._in_use()
        if self._pacing.wants_count(self._batches, in_use):
            self._count(in_use)
            self._judge(EVIDENCE, _WORTH_A_WARNING, "warning")
            trends = (self._holders | self._totals).items()
            self._growing = {name for name, trend in trends if trend.latest_rate() >= _FAST / 2}
        self._pacing.plan(self._batches, self._growing)

    def _in_use(self) -> dict[str, int]:
        device = self.run.trainer.strategy.root_device
        # Pages of mapped files are resident too, but the system takes them back when it must.
        sizes = {"the process": resident_bytes(with_mapped_files=False)}
        allocated = allocated_bytes(device)
        return sizes if allocated is None else {**sizes, str(device): allocated}

    def _count(self, in_use: dict[str, int]) -> None:
        holders, epoch = self._census.take(), self.run.trainer.current_epoch
        self._pacing.note_count(self._batches, in_use, self._census.total_bytes)
        for cause in dict.fromkeys([*self._holders, *holders]):
            holder = holders.get(cause) or Holder(is_metric=False)
            self._holders[cause].add(Point(self._batches, epoch, holder.size_bytes, holder))
        # The most, not the latest, because memory stays resident after its holder has let it go.
        self._most_held_bytes = max(self._most_held_bytes, self._census.total_bytes)
        for where, size in in_use.items():
            self._totals[where].add(Point(self._batches, epoch, size, self._most_held_bytes))

    def _judge(self, batches: int, least_bytes: int, severity: Severity) -> None:
        steady = {cause: trend.growths(batches) for cause, trend in self._holders.items()}
        together = sum(growths[0].bytes_per_batch for growths in steady.values() if growths)
        for cause, growths in steady.items():
            for growth in growths:
                # One leak may be spread over a few lists, as of inputs, outputs and targets.
                shares = min(together / growths[0].bytes_per_batch, _MOST_SHARES)
                matters = _matters(growth, least_bytes, _WORTH_A_WARNING, shares)
                # The tail of a cache that fills ever more slowly can look steady for a while.
                is_tail = growth.size_bytes < growth.earlier_bytes
                if matters and not is_tail and (cause, "warning") not in self._reported:
                    self._name(cause, growth, severity)
                    break
        # Allocators make the totals noisy, so they take the full evidence.
        for where, trend in self._totals.items():
            for growth in trend.growths(EVIDENCE):
                is_explained = growth.last.detail - growth.first.detail > growth.size_bytes / 3
                if is_explained or (where, "warning") in self._reported:
                    break
                if _matters(growth, 2 * _WORTH_A_WARNING, 8 * _WORTH_A_WARNING) and (
                    severity == "hint" or growth.first.batches >= self._batches_to_fill_caches()
                ):
                    self._report_unnamed(where, growth, severity)

    def _batches_to_fill_caches(self) -> float:
        """A dataset that is read in this process may cache its samples where no search looks."""
        most: float = 0
        for loader in loaders_in(self.run.trainer.train_dataloader):
            if not loader.num_workers and not _is_in_memory(loader.dataset):
                batches = length(loader)
                most = max(most, 1000 if batches is None else batches)
        return most

    def _name(self, cause: str, growth: Growth, severity: Severity) -> None:
        before, now = growth.first.detail.places, growth.last.detail.places
        gains = {place: size - before.get(place, 0) for place, size in now.items()}
        grown = [path for path in dict.fromkeys(growth.last.detail.attributes) if gains[path] > 0]
        if all(map(self.is_ignored, grown)) or self._may_wait_for_epoch_end(grown[0], growth):
            return
        # The innermost place that accounts for the growth, unless several layers share in it.
        whole = [p for p, gain in gains.items() if gain >= 0.75 * growth.size_bytes]
        places = [max(whole, key=len)] if whole else grown
        fix = "keep numbers instead, empty it once it is used, or bound it: deque(maxlen=...)."
        if growth.last.detail.is_metric:
            fix = "reset the metric every epoch, or use one of fixed size, as with thresholds=100."
        elif not self._has_run_out and is_below_its_capacity(self.run, places[0]):
            severity, fix = "hint", "nothing, if it will fit in memory when it is full."
        self.report(
            places[0],
            f"{shortlist(places)} {'grows' if len(places) == 1 else 'grow'} {self._rate(growth)}",
            fix,
            cause=cause,
            modules=grown,
            severity=severity,
        )

    def _may_wait_for_epoch_end(self, path: str, growth: Growth) -> bool:
        trainer = self.run.trainer
        is_small = growth.bytes_per_batch * trainer.num_training_batches <= _MOST_FOR_AN_EPOCH
        is_open = is_small and not (growth.outlasts_epoch or self._has_run_out)
        return is_open and is_emptied_between_epochs(trainer, path)

    def _report_unnamed(self, where: str, growth: Growth, severity: Severity) -> None:
        self.report(
            where,
            f"The memory of {where} grows {self._rate(growth)} "
            "No attribute or global holds most of it.",
            "look for retained graphs, open figures, unbounded caches and leaking extensions; "
            "tracemalloc or memray shows where it is allocated.",
            cause=where,
            severity=severity,
        )

    def _rate(self, growth: Growth) -> str:
        step = "step" if self.run.trainer.accumulate_grad_batches == 1 else "batch"
        return (
            f"by {amount(growth.bytes_per_batch)} a {step}, and has reached "
            f"{amount(growth.last.size_bytes)} at step {self.run.step}.\n{_WHY}"
        )


def _matters(growth: Growth, least_if_fast: int, least_if_slow: int, shares: float = 1) -> bool:
    if shares * growth.bytes_per_batch >= _FAST:
        return shares * growth.size_bytes >= least_if_fast
    is_lasting = growth.outlasts_epoch and not growth.is_levelling_off
    return is_lasting and growth.size_bytes >= least_if_slow and growth.bytes_per_batch >= _SLOW


def _is_in_memory(dataset: Any) -> bool:
    if type(dataset) is Subset:
        return _is_in_memory(dataset.dataset)
    if type(dataset) is ConcatDataset:
        return all(map(_is_in_memory, dataset.datasets))
    return type(dataset) in (TensorDataset, list)
