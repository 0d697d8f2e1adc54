"""The rule metric-carryover."""

from typing import Any

from torchmetrics import MeanMetric, Metric, SumMetric
from torchmetrics.aggregation import BaseAggregator
from typing_extensions import override

from lit_guide.callbacks._guard.check import Check
from lit_guide.callbacks._guard.run import Run
from lit_guide.callbacks._support import internals
from lit_guide.callbacks.checks.results.carried_arrays import CarriedArrays
from lit_guide.callbacks.checks.results.metric_reads import EARLIER_CALL, Followed, MetricReads
from lit_guide.callbacks.checks.results.running_totals import RunningTotals
from lit_guide.callbacks.checks.results.score_keepers import is_meant_to_last

_WHY = "The score mixes batches that don't belong together, so it is wrong for each of them."
_RESET = "call reset() after compute(), or log the metric object and let Lightning reset it."


class MetricCarryover(Check):
    """A metric's state spilled over between epochs, stages or loaders.

    Why it matters:
        The score becomes an average over old weights or other data. It lags behind the model,
        looks smooth and plausible, and steers checkpoints and early stopping.

    Failing:
        class Model(Base):
            def __init__(self):
                super().__init__()
                self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)

            def validation_step(self, batch):
                self.accuracy.update(self(batch[0]), batch[1])

            def on_validation_epoch_end(self):
                self.log("val_accuracy", self.accuracy.compute())

        fit(Model())

    Fixed:
        class Model(Base):
            def __init__(self):
                super().__init__()
                self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)

            def validation_step(self, batch):
                self.accuracy.update(self(batch[0]), batch[1])
                self.log("val_accuracy", self.accuracy)

        fit(Model())

    Stays quiet on:
        Best-so-far trackers, counters, histories, running windows, arrays with a row for each
        sample or a cell for each epoch, and metrics that are only called for each batch's value.
        One score over several loaders, computed once after the last of them, is a hint.

    Known false alarms and misses:
        It warns of an average over the whole run, unless its name says so with "lifetime",
        "cumulative" or "history". Hand-written state isn't followed from one loader to the next.

        - Metric objects: it misses those in global variables or updated in compiled code. A
          MeanMetric or a Metric of your own that gets one value an epoch passes for a record of the
          epochs, except a MeanMetric that the step of a one-batch evaluation feeds. A training
          metric that is reset inside a batch passes for a window, which may begin with an earlier
          Trainer call's batches.
        - Totals are found only when a logged score is their mean, precision, IoU, Dice or F1. It
          misses one that is logged in only every third epoch or fewer, or only by another stage's
          hooks, and one that an epoch's first batch has ever lowered, as negative rewards can. In
          epochs of three batches or fewer, it misses a total whose count alone starts anew.
        - Lists are found when a score is their mean, or the epoch's closing hook reads all of them.
          Using `get` on their dict, or looping over it, counts as that; scoring a helper through a
          function, a getter or another helper doesn't, nor does indexing the list or passing it on
          with a path. A list that your code slices or trims passes for a window until it outgrows
          that size, or for good if the size can't be read. It warns of a window that a library
          takes, such as pandas' `rolling`, while it fills.
        - Arrays of counts are found only in evaluations of several batches, the second time that
          they are carried over, if the source shows that they are added to and that this stage's
          hooks log them. It warns even if that log call is in a branch for another stage.
        - Resuming: what a GuideModule restores is taken on trust, so a metric that is never reset
          shows only in the second epoch after it. When the same object of another class resumes in
          mid-epoch, it warns unless each batch so far made one update.
    """

    rule = "metric-carryover"
    commands = ("fit", "validate", "test")
    every_step = frozenset({"on_train_batch_start"})

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._reads = self.observer(MetricReads)
        self._reads.readers.append(lambda followed: run.call(self, self._judge, followed))
        initial: dict[str, float] = {}
        self._training, self._evaluation = RunningTotals(run, initial), RunningTotals(run, initial)
        self._arrays = CarriedArrays(run)
        self._first_batch: int | None = None
        # Metrics that spanned two training epochs, with their resets and updates at that time.
        self._suspects: dict[Followed, tuple[int, int]] = {}
        # Metrics that began training with an earlier call's batches, as a window may, and the step
        # at which each was first computed.
        self._heirs: dict[Followed, int] = {}

    @override
    def on_train_epoch_start(self) -> None:
        self._report_totals(self._training.culprits("training"), "training")
        # The first reset shows which of them are windows.
        self._judge_heirs([followed for followed in self._heirs if not followed.inherited])

    @override
    def on_train_batch_start(self, batch: Any) -> None:
        if not self.every_step:
            return
        number = self.run.trainer.fit_loop.total_batch_idx
        if self._first_batch is None:
            self._first_batch = number
        else:
            self.listen_on_every_step()
        self._training.before_batch()
        if not self._training.is_any_left():
            self.listen_on_every_step()

    @override
    def on_eval_start(self) -> None:
        # What validation adds to a total must not pass for the work of a training batch.
        self._training.after_first_batch()

    @override
    def on_eval_batch_start(self, batch: Any, batch_idx: int, loader: int) -> None:
        self._evaluation.before_batch()
        self._arrays.before_batch(batch_idx)

    @override
    def on_eval_epoch_end(self) -> None:
        self._evaluation.after_batches()
        self._arrays.after_batches()

    @override
    def on_eval_end(self) -> None:
        activity = self.run.activity
        self._report_totals(self._evaluation.culprits(activity) + self._arrays.culprits(), activity)

    @override
    def on_train_epoch_end(self) -> None:
        if self._first_batch is not None:
            last_batch = self.run.trainer.fit_loop.total_batch_idx
            self._training.after_batches(count=last_batch - self._first_batch + 1)
        self._first_batch = None
        self.listen_on_every_step("on_train_batch_start")

    @override
    def on_end(self) -> None:
        self._report_totals(self._training.culprits("training"), "training")
        self._judge_heirs(list(self._heirs))
        for followed, (resets, _) in self._suspects.items():
            followed.settle(self._reads.phase)
            if followed.resets == resets and not followed.is_windowed:
                self._report_metric(followed, "earlier training epochs", _RESET)

    def _judge(self, followed: Followed) -> None:
        if len(followed.sources) < 2 or self not in self.run.checks or _spans_by_design(followed):
            return
        if _has_a_value_an_epoch(followed) and not self._scores_a_whole_set(followed):
            return
        *earlier, latest = followed.sources
        if latest.activity == "training" and all(
            phase.activity in ("training", EARLIER_CALL) for phase in earlier
        ):
            self._judge_training(followed)
        elif any(phase.activity == "the sanity check" != latest.activity for phase in earlier):
            self._report_metric(followed, "the sanity check", _RESET)
        elif any(p.activity == latest.activity and p.number != latest.number for p in earlier):
            self._report_metric(followed, "earlier epochs", _RESET)
        elif other := next((p for p in earlier if p.activity != latest.activity), None):
            # FID and its kin take their real images from wherever they can get them.
            if not hasattr(followed.metric, "reset_real_features"):
                fix = "give each stage a metric of its own, and reset it after compute()."
                self._report_metric(followed, other.activity, fix)
        else:
            fix = "keep one metric for each loader, in an nn.ModuleList."
            self._report_metric(followed, "another loader", fix, is_hint=self._reads.is_pooling)

    def _scores_a_whole_set(self, followed: Followed) -> bool:
        """Where an evaluation is one batch, as on a graph, one value is all there is to score."""
        if not (followed.is_fed_by_batches and isinstance(followed.metric, MeanMetric)):
            return False
        trainer, split = self.run.trainer, self.run.eval_split
        limit = getattr(trainer, f"limit_{split}_batches")
        is_uncut = limit == 1 if isinstance(limit, float) else limit > 1
        is_one_batch = getattr(trainer, f"num_{split}_batches") in (1, [1])
        return is_uncut and is_one_batch and followed.sources[-1].activity != "training"

    def _judge_training(self, followed: Followed) -> None:
        """A window of steps may straddle two epochs. It shows itself by the reset that follows."""
        if followed.is_windowed or isinstance(followed.metric, SumMetric):
            return
        epochs = sum(phase.activity == "training" for phase in followed.sources)
        if epochs == 1:
            self._heirs.setdefault(followed, self.run.step)
            return
        resets, updates = self._suspects.get(followed, (-1, 0))
        if resets != followed.resets:
            self._suspects[followed] = (followed.resets, followed.updates)
        elif followed.updates > updates and (epochs > 2 or followed.resets):
            self._report_metric(followed, "earlier training epochs", _RESET)

    def _judge_heirs(self, heirs: list[Followed]) -> None:
        for followed in heirs:
            read = ("training", self._heirs.pop(followed))
            if not followed.is_windowed:
                self._report_metric(followed, EARLIER_CALL, _RESET, read=read)

    def _report_metric(
        self,
        followed: Followed,
        origin: str,
        fix: str,
        is_hint: bool = False,
        read: tuple[str, int] | None = None,
    ) -> None:
        activity, step = read or (followed.sources[-1].activity, self.run.step)
        self.report(
            followed.path,
            f"{followed.path} ({type(followed.metric).__name__}) still held batches from {origin} "
            f"when it was computed for {activity}, at step {step}.\n{_WHY}",
            fix,
            modules=[followed.path.partition("[")[0]],
            severity="hint" if is_hint else None,
            step=step,
        )

    def _report_totals(self, culprits: list[str], activity: str) -> None:
        if paths := [path for path in culprits if not self.is_ignored(path)]:
            self.report(
                paths[0],
                f"{', '.join(paths[:3])} still held earlier batches when {activity} began, and "
                f"went into a logged score at step {self.run.step}.\n{_WHY}",
                "clear it after each epoch's score, and keep one for each stage.",
                modules=[path.partition("[")[0] for path in paths],
            )


def _has_a_value_an_epoch(followed: Followed) -> bool:
    """Such a metric may be a record of the epochs."""
    metric = followed.metric
    is_general = isinstance(metric, BaseAggregator) or not _is_from_torchmetrics(type(metric))
    values = followed.updates - (0 if followed.is_fed_by_batches else followed.inherited)
    return is_general and values <= followed.sources[-1].number + 1


def _spans_by_design(followed: Followed) -> bool:
    return (
        is_meant_to_last(followed.path)
        or internals.keeps_only_extremes(followed.metric)
        or _hides_its_resets(followed.metric)
    )


def _is_from_torchmetrics(value: Any) -> bool:
    return value.__module__.startswith("torchmetrics.")


def _hides_its_resets(metric: Metric) -> bool:
    """A `reset` that doesn't call the inherited one leaves the count of updates standing."""
    reset = type(metric).reset
    names = getattr(getattr(reset, "__code__", None), "co_names", ())
    return not _is_from_torchmetrics(reset) and "super" not in names
