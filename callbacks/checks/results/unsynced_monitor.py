"""The rule unsynced-monitor."""

import math
from typing import Any

from typing_extensions import override

from lit_guide.callbacks._guard.check import Check
from lit_guide.callbacks._guard.run import Run
from lit_guide.callbacks._support import internals
from lit_guide.callbacks.checks.results.monitors import choosers, latest_score, logged_name


class UnsyncedMonitor(Check):
    """The monitored value is one rank's only.

    Why it matters:
        Each rank scores its own share of the data. The best checkpoint and the moment to stop are
        then chosen on a fraction of the samples, and a plateau scheduler gives each rank a
        learning rate of its own.

    Failing:
        class Model(Base):
            def validation_step(self, batch):
                self.log("val_loss", self.loss(batch))

        fit(Model(), callbacks=[pl.callbacks.EarlyStopping("val_loss")], devices=2)

    Fixed:
        class Model(Base):
            def validation_step(self, batch):
                self.log("val_loss", self.loss(batch), sync_dist=True)

        fit(Model(), callbacks=[pl.callbacks.EarlyStopping("val_loss")], devices=2)

    Stays quiet on:
        Scores that agree on all ranks, whether through `sync_dist`, torchmetrics, a reduction by
        hand, or because each rank evaluates all the data. Scores that nothing monitors.

    Known false alarms and misses:
        It compares the values, so it says nothing for as long as they agree by chance. A training
        score is compared once its epoch is over.
    """

    rule = "unsynced-monitor"

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._scores: dict[str, float | None] = {}

    @override
    def on_start(self) -> None:
        if self.run.trainer.world_size == 1:
            self.retire()

    @override
    def on_train_epoch_start(self) -> None:
        # The last epoch's scores weren't final when it ended, as the guard's hook comes first.
        self._note(list(self._readers()))

    @override
    def on_eval_end(self) -> None:
        # The sanity check decides nothing, and code often skips its reductions there.
        if not self.run.trainer.sanity_checking:
            logged = {logged_name(n) for n in internals.names_in_running_loop(self.run.trainer)}
            self._note([monitor for monitor in self._readers() if logged_name(monitor) in logged])

    @override
    def on_end(self) -> None:
        self._note(list(self._readers()))

    @override
    def share(self) -> Any:
        scores, self._scores = self._scores, {}
        return scores

    @override
    def on_shared(self, shares: list[Any]) -> None:
        for monitor in shares[0]:
            scores = [share.get(monitor) for share in shares]
            rank = next((r for r, score in enumerate(scores) if _differ(score, scores[0])), None)
            if rank is not None:
                self.report(
                    monitor,
                    f"{monitor} is {_shown(scores[0])} on rank 0 and {_shown(scores[rank])} on "
                    f"rank {rank}, at step {self.run.step}.\n"
                    f"{self._readers().get(monitor, 'A callback')} decides by it, so on one "
                    "rank's share of the data.",
                    "log it on every rank with sync_dist=True, or log a torchmetrics object that "
                    "syncs when it is computed.",
                    cause=monitor,
                )

    def _readers(self) -> dict[str, str]:
        """Who decides by each monitor."""
        trainer = self.run.trainer
        plateaus = (config for config in trainer.lr_scheduler_configs if config.reduce_on_plateau)
        return {
            **{c.monitor: type(c.scheduler).__name__ for c in plateaus if c.monitor},
            **{callback.monitor: type(callback).__name__ for callback in choosers(trainer)},
        }

    def _note(self, monitors: list[str]) -> None:
        self._scores.update({name: latest_score(self.run.trainer, name) for name in monitors})


def _differ(one: float | None, other: float | None) -> bool:
    if one is None or other is None:
        return one is not other
    return not (math.isnan(one) or math.isnan(other) or math.isclose(one, other, rel_tol=1e-5))


def _shown(score: float | None) -> str:
    return "missing" if score is None else f"{score:.6g}"
