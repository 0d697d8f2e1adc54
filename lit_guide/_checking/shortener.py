"""Makes a run short without changing the Trainer's settings.

Schedules are sized from those settings, and judged against them. So the Trainer keeps its length,
and the middle of each epoch is skipped instead.
"""

import math
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from typing_extensions import override

from lit_guide._checking.evaluations import ShortEvaluations
from lit_guide.callbacks import Guard, GuardError
from lit_guide.callbacks._guard.attributes import own_classes
from lit_guide.callbacks._guard.plan import planned_run
from lit_guide.callbacks._guard.short_run import HandEvaluations, ShortRun
from lit_guide.callbacks._support import internals
from lit_guide.callbacks._support.internals import is_accumulating
from lit_guide.callbacks.checks.results.monitors import validates_within_epochs

# A round is a stretch of training with a validation: an epoch, or part of the run's only one.
_ROUNDS, _MOST_ROUNDS = 3, 8
_FEWEST_STEPS = 24
_ROUND_STEPS = 40
_ROUND_SECONDS = 3.0
_FEWEST_ROUND_BATCHES, _MOST_ROUND_BATCHES = 8, 320
# Manual optimization may accumulate for long, or step where Lightning doesn't count it.
_BATCHES_WITHOUT_A_STEP = 128
# The first batches are slow with imports, compiling and the guard's probes.
_UNTIMED_BATCHES = 4
# Hooks may evaluate by hand every ten epochs, or every hundred batches.
_MOST_ROUNDS_FOR_HOOKS, _LONG_ROUND_STEPS = 11, 102
_LOOP_HOOKS = ("on_train_batch_end", "on_train_epoch_start", "on_train_epoch_end")


class Shortener(ShortRun):
    """Ends one Trainer call after a few rounds, and counts what it saw.

    Args:
        guard: The run goes on for a little longer while one of its rules is undecided.
        before_the_end: Called with the Trainer after training, while the guard still watches.
    """

    def __init__(self, guard: Guard, before_the_end: Callable[[Any], None]) -> None:
        self.batches = self.epochs = self._updates = 0
        self._guard, self._before_the_end = guard, before_the_end
        self._undo = ExitStack()
        self._rounds = self._first_step = 0
        self._began = math.inf
        self._is_validation_due = self._is_skip_due = self._is_closing = False
        self._evaluations = ShortEvaluations()
        self._start_round()

    def __reduce__(self) -> tuple[Any, ...]:
        return ShortRun, ()

    @property
    def steps(self) -> int:
        """With several optimizers, Lightning counts more steps than there were batches."""
        return min(self._updates, self.batches) or self.batches

    @override
    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        # Predictions stay whole, since the script goes on to use them.
        if stage != "predict":
            self._evaluations.install(self._undo, trainer)
        if stage == "fit" and self._guard._watch:
            self._guard._watch.run.add(HandEvaluations, [])
            internals.validate_also(self._undo, trainer, lambda: self._needs_validation(trainer))
            internals.between_batches(self._undo, trainer, lambda: self._skip_if_due(trainer))

    @override
    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._first_step = trainer.global_step

    @override
    def on_train_batch_end(self, trainer: Any, pl_module: Any, *_: Any, **__: Any) -> None:
        self.batches += 1
        self._updates = trainer.global_step - self._first_step
        if self.batches == _UNTIMED_BATCHES:
            self._began = self._round_began = time.monotonic()
        # Whatever went wrong after this would only be its consequence.
        for finding in (f for f in self._guard.findings if f.rule == "non-finite"):
            if finding.severity == "error":
                self.has_shortened = True
                raise GuardError(finding)
        if self._is_closing or trainer.is_last_batch or is_accumulating(trainer):
            return
        if not trainer.strategy.broadcast(self._is_round_over(pl_module)):
            return
        if _is_last_epoch(trainer) and not self._has_seen_enough(trainer, self._rounds + 1):
            self._is_validation_due = not self._has_validated and validates_within_epochs(trainer)
            self._rounds += 1
            self._start_round()
        else:
            self._is_closing = self._is_skip_due = True

    @override
    def on_validation_batch_end(
        self,
        trainer: Any,
        pl_module: Any,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        self._evaluations.finish_batch(trainer, batch_idx, dataloader_idx)

    on_test_batch_end = on_validation_batch_end

    @override
    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if not trainer.sanity_checking:
            self.evaluations += 1
            self._has_validated, self._is_validation_due = not self._is_validation_due, False

    on_test_end = on_predict_end = on_validation_end

    @override
    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self.epochs += 1
        self._rounds += 1
        is_over = trainer.current_epoch + 1 == trainer.max_epochs or _is_at_max_steps(trainer)
        is_out_of_epochs = self._is_closing and _is_last_epoch(trainer)
        if not is_over and (is_out_of_epochs or self._has_seen_enough(trainer, self._rounds)):
            self.has_shortened = True
            internals.stop_after_this_epoch(trainer)
        self._start_round()

    @override
    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._before_the_end(trainer)

    @override
    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._undo.close()

    @override
    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._undo.close()

    def _start_round(self) -> None:
        self._round_start = (self.batches, self._updates)
        self._round_began = time.monotonic() if self._began < math.inf else math.inf
        self._is_closing = self._has_validated = False

    def _is_round_over(self, module: Any) -> bool:
        batches = self.batches - self._round_start[0]
        steps = min(self._updates - self._round_start[1], batches)
        may_hide_steps = not module.automatic_optimization and batches >= _BATCHES_WITHOUT_A_STEP
        if batches < _FEWEST_ROUND_BATCHES or not (steps or may_hide_steps):
            return False
        is_late = time.monotonic() - self._round_began > _ROUND_SECONDS
        is_long = self._rounds == _ROUNDS and self._awaits_evaluation(module.trainer)
        most_steps = _LONG_ROUND_STEPS if is_long else _ROUND_STEPS
        # The epoch's last window is still to come.
        return steps + 1 >= most_steps or batches >= _MOST_ROUND_BATCHES or is_late

    def _has_seen_enough(self, trainer: Any, rounds: int) -> bool:
        is_late = time.monotonic() - self._began > _ROUNDS * _ROUND_SECONDS
        wants_more = self.steps < _FEWEST_STEPS or self._guard._is_undecided()
        most = _MOST_ROUNDS if wants_more else _ROUNDS
        if self._awaits_evaluation(trainer):
            most = _MOST_ROUNDS_FOR_HOOKS
        return trainer.strategy.broadcast(rounds >= (_ROUNDS if is_late else most))

    def _awaits_evaluation(self, trainer: Any) -> bool:
        """Whether there has been none, and one of the script's own hooks may yet run one."""
        if self.evaluations or trainer.enable_validation:
            return False
        kinds = own_classes([trainer.lightning_module, *trainer.callbacks])
        return any(hook in vars(kind) for kind in kinds for hook in _LOOP_HOOKS)

    def _needs_validation(self, trainer: Any) -> bool:
        is_ending = self.batches > self._round_start[0] and (
            trainer.is_last_batch or _is_at_max_steps(trainer)
        )
        is_needed = self._is_validation_due or (is_ending and not self._has_validated)
        self.has_shortened |= is_needed
        return is_needed

    def _skip_if_due(self, trainer: Any) -> None:
        if self._is_skip_due:
            self._is_skip_due, self.has_shortened = False, True
            internals.skip_to_last_window(trainer)


def _is_at_max_steps(trainer: Any) -> bool:
    return 0 <= trainer.max_steps <= trainer.global_step


def _is_last_epoch(trainer: Any) -> bool:
    """Whether the whole run would have no further one. Code may rely on that."""
    plan = planned_run(trainer)
    # A stream that only `max_steps` ends may be endless, and never meant to start again.
    is_endless = plan.epochs == math.inf == plan.steps_per_epoch and plan.steps < math.inf
    return is_endless or trainer.current_epoch + 1 >= plan.epochs
