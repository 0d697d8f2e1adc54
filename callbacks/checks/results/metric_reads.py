"""Follows each torchmetrics object: whose batches its state holds, and when it is computed."""

from collections.abc import Callable
from functools import wraps
from typing import Any, NamedTuple

from lightning.pytorch import LightningModule
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.wrappers import MinMaxMetric, Running
from typing_extensions import override

from lit_guide.callbacks._guard.events import Observer
from lit_guide.callbacks._guard.run import Run
from lit_guide.callbacks._guard.stand_ins import restore
from lit_guide.callbacks._support import internals, position
from lit_guide.callbacks._support.module_hooks import is_capturing
from lit_guide.callbacks._support.namespaces import is_a
from lit_guide.callbacks._support.searching import is_of
from lit_guide.callbacks.checks.results.monitors import validates_within_epochs
from lit_guide.callbacks.checks.results.score_keepers import kept_values

EARLIER_CALL = "an earlier Trainer call"
_MOST_SOURCES = 8


class Phase(NamedTuple):
    """A stretch of batches that deserves a score of its own: an epoch, or one loader's pass."""

    activity: str
    number: int
    loader: int = 0


class Followed:
    """One metric. Its `update` and `compute` are wrapped, and torchmetrics copies neither.

    Attributes:
        sources: The phases whose updates are in the state, as of the last `settle`.
        updates: How many updates have been settled since the last reset.
        inherited: How many of them are older than this Trainer call.
        resets: How many resets have been noticed.
        is_windowed: Whether it has been reset before a training epoch's end.
        is_fed_by_batches: Whether a step or a batch's hook has updated it.
        was_read_by_a_batch: Whether one of those made the latest `compute`.
        value: What `compute` last returned, if that was one number.
    """

    def __init__(
        self,
        path: str,
        metric: Metric,
        phase: Phase,
        on_read: Callable[["Followed"], None],
        module: LightningModule,
    ) -> None:
        self.path, self.metric = path, metric
        self.updates = metric.update_count
        self.inherited = self.updates if phase.activity == EARLIER_CALL else 0
        self.sources = [phase] if self.updates else []
        self.resets = self._calls = 0
        self.is_windowed = self.is_fed_by_batches = self.was_read_by_a_batch = False
        self.value: Tensor | None = None
        update, compute = vars(metric)["update"], vars(metric)["compute"]
        # Such a `forward` updates twice, the second time on a state that it throws away.
        updates_twice = metric.full_state_update is not False or metric.dist_sync_on_step

        @wraps(update)
        def counted_update(*args: Any, **kwargs: Any) -> Any:
            if not (is_capturing() or (updates_twice and internals.is_scoring_one_batch(metric))):
                self._calls += 1
                self.is_fed_by_batches = self.is_fed_by_batches or _is_in_a_batch(module)
            return update(*args, **kwargs)

        @wraps(compute)
        def noted_compute(*args: Any, **kwargs: Any) -> Any:
            value = compute(*args, **kwargs)
            if not (is_capturing() or internals.is_scoring_one_batch(metric)):
                is_number = isinstance(value, Tensor) and value.numel() == 1
                self.value = value.detach() if is_number else None
                self.was_read_by_a_batch = _is_in_a_batch(module)
                on_read(self)
            return value

        self._wrappers = {"update": counted_update, "compute": noted_compute}
        vars(metric).update(self._wrappers)

    def settle(self, phase: Phase, interrupted: Phase | None = None) -> None:
        """Books the latest updates under a phase. A count that doesn't add up shows a reset.

        Args:
            phase: The one that has been running.
            interrupted: A training epoch whose end can't have been the reason for a reset.
        """
        count = self.metric.update_count
        if count != self.updates + self._calls:
            self.is_windowed |= phase.activity == "training" and phase in self.sources and count > 0
            self.is_windowed |= self.sources[-1:] == [interrupted]
            self.sources, self.inherited = [], 0
            self.resets += 1
        if count and self._calls and phase not in self.sources:
            self.sources = [*self.sources[-_MOST_SOURCES:], phase]
        self.updates, self._calls = count, 0

    def release(self) -> None:
        for name, wrapper in self._wrappers.items():
            restore(self.metric, name, wrapper)


class MetricReads(Observer):
    """Finds the metrics of the module and its callbacks, and tells `readers` of each `compute`.

    Attributes:
        is_pooling: Whether an evaluation's loaders are all done.
    """

    every_step = frozenset({"on_train_batch_start"})

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.followed: dict[int, Followed] = {}
        self.readers: list[Callable[[Followed], None]] = []
        self.phase = Phase(EARLIER_CALL, 0)
        self.is_pooling = False
        self._evaluations = 0
        self._interrupted: Phase | None = None

    @override
    def on_train_epoch_start(self) -> None:
        self._find_metrics()
        self._resume_training()

    @override
    def on_train_batch_start(self, batch: Any) -> None:
        if self.phase.activity != "training":
            self._resume_training()
        if self.every_step and not validates_within_epochs(self.run.trainer):
            self.listen_on_every_step()

    @override
    def on_eval_start(self) -> None:
        self._evaluations += 1
        self._settle_last_batch()
        if self.phase.activity == "training" and not position.is_epochs_last_batch(
            self.run.trainer
        ):
            self._interrupted = self.phase
        self._find_metrics()
        self._enter(Phase(self.run.activity, self._evaluations))

    @override
    def on_eval_batch_start(self, batch: Any, batch_idx: int, loader: int) -> None:
        if loader != self.phase.loader:
            self._enter(self.phase._replace(loader=loader))

    @override
    def on_eval_epoch_end(self) -> None:
        # A metric that was built during this evaluation must not be booked under the next phase.
        self._find_metrics()
        self.is_pooling = True

    @override
    def on_train_epoch_end(self) -> None:
        self._settle_last_batch()
        self._resume_training()

    @override
    def close(self) -> None:
        while self.followed:
            self.followed.popitem()[1].release()

    def _resume_training(self) -> None:
        if self.phase.activity == EARLIER_CALL:
            self._find_metrics()
        self._enter(Phase("training", self.run.trainer.current_epoch))
        self._interrupted = None

    def _settle_last_batch(self) -> None:
        """A window may happen to close with an epoch's last batch."""
        if self.phase.activity == "training":
            for followed in self.followed.values():
                if followed.was_read_by_a_batch:
                    followed.settle(self.phase, interrupted=self.phase)

    def _enter(self, phase: Phase) -> None:
        for followed in self.followed.values():
            followed.settle(self.phase, self._interrupted)
        self.phase, self.is_pooling = phase, False

    def _find_metrics(self) -> None:
        found: dict[int, tuple[str, Metric]] = {}
        inner: set[int] = set()
        for path, value in kept_values(self.run):
            if not is_of(value, Metric):
                continue
            if isinstance(value, MinMaxMetric | Running):
                # These keep their inner metric going, or swap its state, by design.
                inner.update(map(id, value.modules()))
            elif id(value) not in inner:
                found[id(value)] = (path, value)
        for key in self.followed.keys() - found.keys():
            self.followed.pop(key).release()
        for key, (path, metric) in found.items():
            if key not in self.followed and vars(metric).keys() >= {"update", "compute"}:
                followed = Followed(path, metric, self.phase, self._was_read, self.run.module)
                self.followed[key] = followed
                # Restored state belongs to the run that goes on, and to no phase that was seen.
                if followed.inherited and self._is_resumed(followed):
                    followed.sources = []

    def _is_resumed(self, followed: Followed) -> bool:
        trainer = self.run.trainer
        if not position.is_resuming(trainer):
            return False
        # Other modules restore no metrics, but one in a retry loop still holds its epoch's start.
        batches = position.current(trainer).batches
        return is_a(self.run.module, "GuideModule") or followed.inherited == batches

    def _was_read(self, followed: Followed) -> None:
        self.run.call(self, self._tell_readers, followed)

    def _tell_readers(self, followed: Followed) -> None:
        followed.settle(self.phase, self._interrupted)
        for reader in self.readers:
            reader(followed)


def _is_in_a_batch(module: LightningModule) -> bool:
    return (internals.running_hook(module) or "").endswith(("_step", "_batch_end"))
