"""The rule scheduler-mismatch."""

import math
from typing import Any

from torch.optim import Optimizer
from typing_extensions import override

from lit_guide.callbacks._guard.check import Check
from lit_guide.callbacks._guard.plan import Plan, planned_run
from lit_guide.callbacks._guard.run import Run
from lit_guide.callbacks._guard.short_run import is_shortened
from lit_guide.callbacks._support.output import shortlist
from lit_guide.callbacks.checks.gradients.schedule_fit import (
    fits_steps,
    ignores_accumulation,
    sized_in_epochs,
    sized_in_steps,
)
from lit_guide.callbacks.checks.gradients.schedule_pace import (
    EARLY_BATCHES,
    Pace,
    find_schedulers,
    has_a_pace,
    is_reached_by_code,
    lost_its_scheduler,
    unwrapped,
)
from lit_guide.callbacks.checks.gradients.schedule_sizes import Size, size_of

_FEWEST_UPDATES = 4
_FEWEST_IN_A_WHOLE_RUN = 8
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
        schedulers that take turns, and any pace that the schedule's length was chosen for. A
        scheduler that your code refers to has until the end of the run for its first step.

    Known false alarms and misses:
        It warns when a run has by chance as many steps as the schedule has epochs, and when
        `max_epochs` ends it before a scheduler that is stepped by hand is first due. It misses a
        wrong unit when the schedule's size matches nothing in the Trainer's settings, or is a round
        number under `limit_train_batches`, and schedulers that keep no count in `last_epoch`. If
        the run stops before `max_epochs`, it misses one that your code reads but never steps.
    """

    rule = "scheduler-mismatch"

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._paces: list[Pace] = []
        self._scheduled: set[int] = set()
        self._has_fixed_windows = True
        self._unchanged_rates: dict[Optimizer, list[Any]] = {}
        self._batches = self._epochs = self._latest_batch = 0

    @override
    def on_train_start(self) -> None:
        trainer = self.run.trainer
        # A learning-rate finder swaps in a scheduler of its own, and runs the loop by its own plan.
        kinds = {base.__name__ for callback in trainer.callbacks for base in type(callback).__mro__}
        self._has_fixed_windows = "GradientAccumulationScheduler" not in kinds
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
            self._latest_batch = self.run.trainer.fit_loop.total_batch_idx - 1
            self._unchanged_rates = {o: _rates(o) for o in self.run.trainer.optimizers}
            self._find()
        # Lightning's own pace needs a look only in probes, and just before an epoch's end.
        is_due = self.run.is_probed or self.run.trainer.is_last_batch
        if not is_due and "on_after_update" not in self.every_step:
            return
        earlier = self._batches
        self._catch_up()
        if earlier <= EARLY_BATCHES < self._batches:
            self._judge(is_final=False)

    @override
    def on_after_update(self, optimizer: Optimizer) -> None:
        for pace in self._paces:
            pace.updates += pace.optimizer is optimizer and not pace.is_lightnings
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
        self._paces = [known.get(id(f[0])) or Pace(*f, self.run) for f in found if has_a_pace(f[0])]
        if not all(pace.is_lightnings for pace in self._paces):
            self.listen_on_every_step("on_train_batch_start", "on_after_update")
        elif self._paces:
            self.listen_on_every_step("on_train_batch_start")

    def _catch_up(self) -> None:
        latest = self.run.trainer.fit_loop.total_batch_idx
        batches, self._latest_batch = max(0, latest - self._latest_batch), latest
        self._batches += batches
        for pace in self._paces:
            pace.batches += batches
            pace.catch_up(self.run)

    def _compare_rates(self) -> None:
        self._unchanged_rates = {o: r for o, r in self._unchanged_rates.items() if r == _rates(o)}

    def _judge(self, is_final: bool) -> None:
        plan = planned_run(self.run.trainer)
        self._compare_rates()
        self._catch_up()
        verdicts: list[tuple[str, str, str]] = []
        for pace in self._paces:
            if pace.updates >= _FEWEST_UPDATES and not pace.was_reset:
                size = size_of(pace.scheduler, (plan.epochs, plan.steps, plan.batches))
                if verdict := self._verdict(pace, size, plan, is_final):
                    verdicts.append((pace.name, *verdict))
        if self._has_waited(self._epochs, self._batches, is_final):
            for optimizer in self._unchanged_rates:
                if id(optimizer) not in self._scheduled and lost_its_scheduler(optimizer):
                    verdicts.append((self._name_of_lost(optimizer), *self._never(None)))
                self._scheduled.add(id(optimizer))
        self._report(verdicts)

    def _name_of_lost(self, optimizer: Optimizer) -> str:
        name, known = f"The scheduler of {type(optimizer).__name__}", self.run.trainer.optimizers
        if optimizer in known and sum(type(other) is type(optimizer) for other in known) > 1:
            return f"{name} (optimizer {known.index(optimizer)})"
        return name

    def _verdict(
        self, pace: Pace, size: Size, plan: Plan, is_final: bool
    ) -> tuple[str, str] | None:
        projected = plan.batches * pace.advances / pace.batches
        if is_shortened(self.run.trainer) and pace.advances <= pace.epochs:
            projected = plan.epochs * pace.advances / max(1, pace.epochs)
        if size.length and abs(size.length - projected) <= 0.1 * size.length:
            return None
        if pace.doubles >= 2:
            return (
                "advances twice between one update and the next.\nThe schedule runs too fast.",
                "step it in one place. Under automatic optimization, Lightning already does.",
            )
        if pace.is_by_epoch(is_final) and (evidence := sized_in_steps(size, plan)):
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
        if is_by_step and self._has_fixed_windows and 2 * pace.updates <= pace.batches:
            return ignores_accumulation(pace, size, plan)
        if self._is_never_advanced(pace, size, plan, is_final):
            return self._never(pace.config)
        return None

    def _is_never_advanced(self, pace: Pace, size: Size, plan: Plan, is_final: bool) -> bool:
        # While another scheduler or a hand-written warm-up sets the rate, this one may be waiting.
        others = (other.advances for other in self._paces if other.optimizer is pace.optimizer)
        if any(others) or pace.optimizer not in self._unchanged_rates:
            return False
        if is_shortened(self.run.trainer):
            return is_final and self._has_nobody_to_advance_it(pace)
        if pace.is_lightnings:
            chances = pace.epochs if pace.config.interval == "epoch" else pace.updates
            if chances < 2 * pace.config.frequency:
                return False
        elif plan.ends_early or self.run.trainer.should_stop:
            # The run may have ended before the epoch in which the user's code steps it.
            is_final = False
        is_overdue = fits_steps(size, plan) and pace.updates >= _FEWEST_IN_A_WHOLE_RUN
        if is_overdue or not self._has_waited(pace.epochs, pace.batches, is_final):
            return is_overdue
        # Code that steps it may begin late, as for weight averaging.
        return is_final or pace.is_lightnings or not is_reached_by_code(pace, self.run)

    def _has_nobody_to_advance_it(self, pace: Pace) -> bool:
        """In a shortened run, its turn may have been skipped, so waiting proves nothing."""
        if pace.is_lightnings and pace.config.frequency == 1:
            return True
        if not pace.is_lightnings and not is_reached_by_code(pace, self.run):
            return True
        self.run.not_checked[self.rule] = "the run was too short for a scheduler's first turn"
        return False

    def _has_waited(self, epochs: int, batches: int, is_final: bool) -> bool:
        trainer = self.run.trainer
        # A run that was cut off in its first epoch never came to that epoch's end.
        is_whole = epochs > 1 or trainer.is_last_batch
        is_over = is_final and is_whole and batches >= _FEWEST_IN_A_WHOLE_RUN
        return is_over or epochs >= _LONGEST_WAIT_EPOCHS

    def _never(self, config: Any) -> tuple[str, str]:
        fix = 'return it from configure_optimizers, under the key "lr_scheduler".'
        batches = self.run.trainer.num_training_batches
        if batches == math.inf and self._epochs:
            batches = round(self._batches / self._epochs)
        frequency = config.frequency if config is not None and config.interval == "step" else 1
        first_turn = math.lcm(frequency, self.run.trainer.accumulate_grad_batches)
        if not self.run.module.automatic_optimization:
            fix = "call its step() yourself, as manual optimization requires."
        elif frequency > batches:
            fix = (
                f"lower its frequency of {frequency}. Lightning counts it anew in each "
                f"epoch, and an epoch has {batches} batches."
            )
        elif first_turn > batches and batches % frequency:
            fix = (
                f"change its frequency of {frequency}. Lightning counts it in batches, anew "
                "in each epoch, and skips a turn that falls inside an accumulation window."
            )
        elif config is not None:
            fix = "call its step() in lr_scheduler_step, or remove that override."
        return "was never advanced.\nThe learning rate stays at the schedule's first value.", fix

    def _report(self, verdicts: list[tuple[str, str, str]]) -> None:
        """Schedulers that need the same fix share a finding."""
        by_fix: dict[str, dict[str, str]] = {}
        for name, seen, fix in verdicts:
            # An `ignore` entry may give the class or the attribute without the brackets.
            if not (self.is_ignored(name) or self.is_ignored(name.partition(" (")[0])):
                by_fix.setdefault(fix, {})[name] = seen
        for fix, seen_of in by_fix.items():
            name, *others = seen_of
            ending = f", as seen at step {self.run.step}."
            if others:
                ending += f" The same mistake affects {shortlist(others)}."
            message = f"{name} {seen_of[name]}".replace(".\n", f"{ending}\n", 1)
            self.report(name, message, fix, cause=fix)


def _rates(optimizer: Optimizer) -> list[Any]:
    # A rate that is a tensor may be on the device, so its count of changes stands in for it.
    rates = (group.get("lr") for group in optimizer.param_groups)
    return [getattr(rate, "_version", rate) for rate in rates]
