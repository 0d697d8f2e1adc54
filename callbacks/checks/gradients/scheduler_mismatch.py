"""The rule scheduler-mismatch."""

from typing import Any

from torch.optim import Optimizer
from typing_extensions import override

from lit_guide.callbacks._guard.check import Check
from lit_guide.callbacks._guard.run import Run
from lit_guide.callbacks.checks.gradients.schedule_fit import (
    Plan,
    matches,
    planned_run,
    sized_in_epochs,
    sized_in_steps,
)
from lit_guide.callbacks.checks.gradients.schedule_pace import (
    Pace,
    find_schedulers,
    has_a_pace,
    lost_its_scheduler,
    unwrapped,
)
from lit_guide.callbacks.checks.gradients.schedule_sizes import Size, size_of

_FEWEST_UPDATES = 4
_FEWEST_IN_A_WHOLE_RUN = 8
# Without a finished epoch, this many batches show a pace.
_EARLY_BATCHES = 100
# Code that steps by hand may do so only every tenth epoch.
_LONGEST_WAIT_EPOCHS = 11


class SchedulerMismatch(Check):
    """A learning-rate schedule is advanced at the wrong rate: never, twice, or in the wrong unit.

    Why it matters:
        Lightning advances a scheduler once an epoch unless told otherwise, and never under manual
        optimization. A schedule that counts steps then stays in its warm-up for the whole run,
        and one that counts epochs but advances by step is spent at once. Nothing fails.

    Failing:
        class Model(Base):
            def configure_optimizers(self):
                optimizer = torch.optim.Adam(self.parameters())
                steps = self.trainer.estimated_stepping_batches
                cycle = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=steps)
                return [optimizer], [cycle]

        fit(Model())

    Fixed:
        class Model(Base):
            def configure_optimizers(self):
                optimizer = torch.optim.Adam(self.parameters())
                steps = self.trainer.estimated_stepping_batches
                cycle = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=steps)
                return [optimizer], [{"scheduler": cycle, "interval": "step"}]

        fit(Model())

    Stays quiet on:
        Plateau schedulers, restarts, runs that are shorter than their schedule, a `frequency`,
        schedulers that take turns, and any pace that the schedule's length was chosen for.

    Known false alarms and misses:
        It warns when a shortened run has exactly as many steps as the schedule has epochs, and
        when a run ends before a scheduler that is stepped by hand is first due. It misses a wrong
        unit when the schedule's size matches nothing in the Trainer's settings, and schedulers
        that keep no count in `last_epoch`.
    """

    rule = "scheduler-mismatch"
    every_step = frozenset({"on_train_batch_start", "on_after_update"})

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._paces: list[Pace] = []
        self._scheduled: set[int] = set()
        self._unchanged_rates: dict[Optimizer, list[Any]] = {}
        self._batches = self._epochs = 0

    @override
    def on_train_start(self) -> None:
        trainer = self.run.trainer
        # A learning-rate finder swaps in a scheduler of its own, and runs the loop by its own plan.
        kinds = {base.__name__ for callback in trainer.callbacks for base in type(callback).__mro__}
        if trainer.fast_dev_run or "LearningRateFinder" in kinds:
            self.retire()

    @override
    def on_train_epoch_start(self) -> None:
        # Only now have the last epoch's hooks all had their turn.
        if self._batches:
            self._judge(is_final=False)
            self._find()

    @override
    def on_train_batch_start(self, batch: Any) -> None:
        if not self._batches:
            self._unchanged_rates = {o: _rates(o) for o in self.run.trainer.optimizers}
            self._find()
        elif self._batches == _EARLY_BATCHES:
            self._judge(is_final=False)
        self._batches += 1
        for pace in self._paces:
            pace.catch_up()
            pace.batches += 1

    @override
    def on_after_update(self, optimizer: Optimizer) -> None:
        for pace in self._paces:
            pace.updates += pace.optimizer is optimizer
        if self.run.is_probed:
            self._compare_rates()

    @override
    def on_train_epoch_end(self) -> None:
        self._epochs += 1
        for pace in self._paces:
            pace.epochs += 1

    @override
    def on_end(self) -> None:
        if self._batches:
            self._judge(is_final=True)

    def _find(self) -> None:
        known = {id(pace.scheduler): pace for pace in self._paces}
        found = find_schedulers(self.run)
        self._scheduled |= {id(unwrapped(getattr(s, "optimizer", None))) for s, _, _ in found}
        self._paces = [known.get(id(f[0])) or Pace(*f) for f in found if has_a_pace(f[0])]

    def _compare_rates(self) -> None:
        self._unchanged_rates = {o: r for o, r in self._unchanged_rates.items() if r == _rates(o)}

    def _judge(self, is_final: bool) -> None:
        plan = planned_run(self.run.trainer)
        self._compare_rates()
        for pace in self._paces:
            pace.catch_up()
        for pace in self._paces:
            if pace.updates >= _FEWEST_UPDATES and not pace.was_reset:
                size = size_of(pace.scheduler, (plan.epochs, plan.steps, plan.batches))
                if verdict := self._verdict(pace, size, plan, is_final):
                    self._report(pace.name, *verdict)
        if self._has_waited(self._epochs, self._batches, is_final):
            for optimizer in self._unchanged_rates:
                if id(optimizer) not in self._scheduled and lost_its_scheduler(optimizer):
                    self._report(f"The scheduler of {type(optimizer).__name__}", *self._never(None))
                self._scheduled.add(id(optimizer))

    def _verdict(
        self, pace: Pace, size: Size, plan: Plan, is_final: bool
    ) -> tuple[str, str] | None:
        projected = plan.batches * pace.advances / pace.batches
        if size.length and abs(size.length - projected) <= 0.1 * size.length:
            return None
        if pace.doubles >= 2:
            return (
                "advances twice between one update and the next.\nThe schedule runs too fast.",
                "step it in one place. Under automatic optimization, Lightning already does.",
            )
        if self._is_by_epoch(pace, is_final) and (evidence := sized_in_steps(size, plan)):
            return (
                f"advances once an epoch, but {evidence}.\nThe run ends near the schedule's start.",
                'return it as {"scheduler": ..., "interval": "step"}, or by hand step it after '
                "each optimizer step.",
            )
        is_by_step = pace.advances >= 0.75 * pace.updates and pace.advances >= 3 * pace.epochs
        if is_by_step and (evidence := sized_in_epochs(size, plan)):
            return (
                f"advances at every step, but {evidence}, in a run of {plan.epochs} epochs.\n"
                "The schedule is spent long before the run ends.",
                "advance it once an epoch, or size it from trainer.estimated_stepping_batches.",
            )
        if is_by_step and 2 * pace.updates <= pace.batches:
            return _accumulation_verdict(pace, size, plan)
        if self._is_never_advanced(pace, matches(size.length, plan.steps), is_final):
            return self._never(pace.config)
        return None

    def _is_lightnings(self, pace: Pace) -> bool:
        return pace.config is not None and self.run.module.automatic_optimization

    def _is_by_epoch(self, pace: Pace, is_final: bool) -> bool:
        if self._is_lightnings(pace):
            has_waited = pace.epochs > 0 or is_final or pace.batches >= _EARLY_BATCHES
            is_told = pace.config.interval == "epoch" and pace.advances <= pace.epochs
            return has_waited and is_told and pace.updates >= 2 * pace.epochs
        return 0 < pace.advances <= pace.epochs <= pace.updates / 2

    def _is_never_advanced(self, pace: Pace, counts_steps: bool, is_final: bool) -> bool:
        # While another scheduler or a hand-written warm-up sets the rate, this one may be waiting.
        others = (other.advances for other in self._paces if other.optimizer is pace.optimizer)
        if any(others) or pace.optimizer not in self._unchanged_rates:
            return False
        if self._is_lightnings(pace):
            chances = pace.epochs if pace.config.interval == "epoch" else pace.updates
            if chances < 2 * pace.config.frequency:
                return False
        is_overdue = counts_steps and pace.updates >= _FEWEST_IN_A_WHOLE_RUN
        return is_overdue or self._has_waited(pace.epochs, pace.batches, is_final)

    def _has_waited(self, epochs: int, batches: int, is_final: bool) -> bool:
        trainer = self.run.trainer
        # A run that was cut off in its first epoch never came to that epoch's end.
        is_whole = epochs > 1 or trainer.is_last_batch
        is_over = is_final and is_whole and batches >= _FEWEST_IN_A_WHOLE_RUN
        return is_over or epochs >= _LONGEST_WAIT_EPOCHS

    def _never(self, config: Any) -> tuple[str, str]:
        fix = 'return it from configure_optimizers, under the key "lr_scheduler".'
        if not self.run.module.automatic_optimization:
            fix = "call its step() yourself, as manual optimization requires."
        elif config is not None:
            fix = "call its step() in lr_scheduler_step, or remove that override."
        return "was never advanced.\nThe learning rate stays at the schedule's first value.", fix

    def _report(self, name: str, seen: str, fix: str) -> None:
        message = f"{name} {seen}".replace(".\n", f", as seen at step {self.run.step}.\n", 1)
        self.report(name, message, fix, cause=fix)


def _accumulation_verdict(pace: Pace, size: Size, plan: Plan) -> tuple[str, str] | None:
    updates = round(plan.batches * pace.updates / pace.batches, 0)
    if pace.advances >= 0.9 * pace.batches and matches(size.length, updates):
        return (
            f"advances at every batch, but lasts the run's {size.length} optimizer steps.\n"
            "With gradient accumulation, it is spent long before the run ends.",
            "step it only when the optimizer steps.",
        )
    if pace.advances <= pace.updates + 1 and plan.steps < size.length == plan.batches:
        return (
            f"advances at every optimizer step, but lasts the run's {size.length} batches.\n"
            "With gradient accumulation, the run ends early in the schedule.",
            "size it from trainer.estimated_stepping_batches.",
        )
    return None


def _rates(optimizer: Optimizer) -> list[Any]:
    # A rate that is a tensor may be on the device, so its count of changes stands in for it.
    rates = (group.get("lr") for group in optimizer.param_groups)
    return [getattr(rate, "_version", rate) for rate in rates]
