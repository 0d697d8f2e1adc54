"""The rule monitor-direction."""

import math
from typing import Any

from torchmetrics import Metric
from typing_extensions import override

from lit_guide.callbacks._guard.check import Check
from lit_guide.callbacks._guard.run import Run
from lit_guide.callbacks._support import internals
from lit_guide.callbacks._support.namespaces import is_a
from lit_guide.callbacks.checkpoint import Checkpoint
from lit_guide.callbacks.checks.results.direction import direction_in_name
from lit_guide.callbacks.checks.results.metric_reads import MetricReads
from lit_guide.callbacks.checks.results.monitors import (
    as_number,
    choosers,
    described,
    latest_score,
    logged_name,
)


class MonitorDirection(Check):
    """A checkpoint or an early stop picks the worst value of its metric.

    Why it matters:
        `mode` is "min" unless it is given. With an accuracy, the checkpoint that is kept is the
        worst of the run, and early stopping ends the run because it improves.

    Failing:
        class Model(Base):
            def validation_step(self, batch):
                self.log("val_acc", (self(batch[0]).argmax(1) == batch[1]).float().mean())

        fit(Model(), callbacks=[pl.callbacks.EarlyStopping("val_acc")])

    Fixed:
        class Model(Base):
            def validation_step(self, batch):
                self.log("val_acc", (self(batch[0]).argmax(1) == batch[1]).float().mean())

        fit(Model(), callbacks=[pl.callbacks.EarlyStopping("val_acc", mode="max")])

    Stays quiet on:
        Metrics of unknown direction, negated scores, an adversary's scores, and a checkpoint of
        the worst that is named so or kept beside one of the best.

    Known false alarms and misses:
        The direction comes from the torchmetrics object behind the score, or else from its name.
        So it warns of a hand-written score with a misleading name, and misses one whose name
        says nothing or both, as `recall_at_k_loss` does.
    """

    rule = "monitor-direction"

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._reads = self.observer(MetricReads)
        self._logged_objects: dict[str, Metric] = {}
        self._undecided: list[Any] = []
        self._hand_written: set[str] = set()

    @override
    def on_start(self) -> None:
        callbacks = choosers(self.run.trainer)
        self._undecided = [c for c in callbacks if not _wants_no_advice(c, callbacks)]
        self._judge()

    @override
    def on_train_epoch_start(self) -> None:
        self._judge()

    @override
    def on_eval_end(self) -> None:
        self._judge()

    @override
    def on_train_epoch_end(self) -> None:
        self._judge()

    @override
    def on_end(self) -> None:
        self._judge()

    def _judge(self) -> None:
        for callback in list(self._undecided):
            monitor = callback.monitor
            logged = internals.logged_metric_object(self.run.trainer, logged_name(monitor))
            if logged is not None:
                self._logged_objects[monitor] = logged
            score = latest_score(self.run.trainer, monitor)
            if score is None or (verdict := self._direction(monitor, score)) is None:
                continue
            self._undecided.remove(callback)
            if verdict[0] != callback.mode:
                self._report(callback, *verdict)
        if not self._undecided:
            self.retire()

    def _direction(self, monitor: str, score: float) -> tuple[str, str] | None:
        """The better mode, and how that is known."""
        named = direction_in_name(logged_name(monitor))
        metric = self._logged_objects.get(monitor)
        if metric is None and named is None and monitor not in self._hand_written:
            metric = self._metric_that_computed(monitor, score)
        if metric is not None and metric.higher_is_better is not None:
            mode = "max" if metric.higher_is_better else "min"
            # A subclass may have turned the score round, and inherited the flag.
            is_trusted = named in (None, mode) or type(metric).__module__.startswith("torchmetrics")
            return (mode, f"it comes from {type(metric).__name__}") if is_trusted else None
        # A negative accuracy or error has been negated, and zero doesn't tell.
        return (named, "going by its name") if named and score > 0 else None

    def _metric_that_computed(self, monitor: str, score: float) -> Metric | None:
        # At these values, a score also equals its complement or many an unrelated one.
        if score in (0, 0.5, 1) or math.isnan(score):
            return None
        computed = [each for each in self._reads.followed.values() if each.value is not None]
        metrics = [each.metric for each in computed if as_number(each.value) == score]
        if computed and not metrics:
            # In a long run, it would equal one of them by chance sooner or later.
            self._hand_written.add(monitor)
        return metrics[0] if len({metric.higher_is_better for metric in metrics}) == 1 else None

    def _report(self, callback: Any, mode: str, evidence: str) -> None:
        harm = (
            "The run will be stopped for improving, and go on while it gets worse."
            if is_a(callback, "EarlyStopping")
            else "The checkpoint that is kept as the best is the worst."
        )
        self.report(
            described(callback),
            f"{described(callback)} has mode={callback.mode!r}, but a "
            f"{'higher' if mode == 'max' else 'lower'} {callback.monitor} is better "
            f"({evidence}).\n{harm}",
            f"pass mode={mode!r}.",
            cause=callback.monitor,
        )


def _wants_no_advice(callback: Any, callbacks: list[Any]) -> bool:
    if isinstance(callback, Checkpoint):
        return callback._given_mode is None
    return is_a(callback, "ModelCheckpoint") and (
        "worst" in (callback.filename or "").lower()
        or any(
            is_a(other, "ModelCheckpoint")
            and other.monitor == callback.monitor
            and other.mode != callback.mode
            for other in callbacks
        )
    )
