"""Takes a run through its warm-up, its timed steps and its traced steps, and then ends it."""

import sys
from contextlib import ExitStack
from typing import Any

from lightning.pytorch import Callback, LightningModule
from typing_extensions import override

from lit_guide._command.job import hold_schedulers
from lit_guide._profiling.by_hand import announcing_manual_optimization
from lit_guide._profiling.parts import BACKWARD, FORWARD
from lit_guide._profiling.plan import Plan, Progress
from lit_guide._profiling.recording import Recording
from lit_guide._profiling.setting import Setting, read_setting
from lit_guide._profiling.timeline import Step, Timeline
from lit_guide.callbacks._support import internals

_WARM_UP, _TIMED, _TRACED, _DONE = range(4)
# A job that compiles for ever is measured as it is.
_MOST_COMPILING_STEPS = 20


class Enough(Exception):
    """Leaves `fit` without the hooks at its end, in which a job may export its model."""


class Session(Callback):
    """Attach it, run `fit` until it raises `Enough`, and close it.

    Attributes:
        steps_of_job: How many steps ran before the job's own end.
        has_outlasted_job: Whether any ran after it.
    """

    setting: Setting
    recording: Recording

    def __init__(self, plan: Plan) -> None:
        self.steps_of_job = 0
        self.has_outlasted_job = False
        self._plan = plan
        self._stages = (plan.warm_up, plan.timed, plan.traced)
        self._stage = _WARM_UP
        self._steps: list[list[Step]] = [[] for _ in self._stages]
        self._progress = [Progress() for _ in self._stages]
        self._compiling_steps = self._batches_in_epoch = 0
        self._is_accumulating = False
        self._cleanup = ExitStack()

    def __deepcopy__(self, memo: dict[int, Any]) -> "Session":
        return self

    @property
    def is_done(self) -> bool:
        return self._stage == _DONE

    @property
    def traced_steps(self) -> int:
        return len(self._steps[_TRACED])

    def timed_steps(self) -> tuple[list[Step], int]:
        """With their number of updates. A job of one or two steps has only the traced ones."""
        stage = _TIMED if self._steps[_TIMED] else _TRACED
        return self._steps[stage], self._progress[stage].updates

    def close(self) -> None:
        self._cleanup.close()

    @override
    def on_train_start(self, trainer: Any, pl_module: LightningModule) -> None:
        print("Timing and tracing training steps...", file=sys.stderr)
        self._module = pl_module
        self._own_limits = trainer.max_epochs, trainer.max_steps
        self._compilations = internals.compilations()
        self.setting = read_setting(trainer)
        self._timeline = trainer.profiler = Timeline(trainer, self._add)
        if not pl_module.automatic_optimization:
            self._cleanup.enter_context(announcing_manual_optimization(self._timeline))
        self._advance()

    @override
    def on_train_batch_start(self, trainer: Any, pl_module: LightningModule, *_: Any) -> None:
        if self.is_done:
            raise Enough

    @override
    def on_train_batch_end(self, trainer: Any, pl_module: LightningModule, *_: Any) -> None:
        is_automatic = pl_module.automatic_optimization
        self._is_accumulating = is_automatic and internals.is_accumulating(trainer)
        self._batches_in_epoch += 1
        self.steps_of_job += not self.has_outlasted_job
        if self._plan.may_outlast_job:
            internals.keep_going(trainer)
            if 0 <= self._own_limits[1] <= trainer.global_step:
                self._outlast_job(trainer)

    @override
    def on_validation_start(self, trainer: Any, pl_module: LightningModule) -> None:
        if self.is_done:
            raise Enough

    @override
    def on_train_epoch_end(self, trainer: Any, pl_module: LightningModule) -> None:
        # A stream that can be read only once has run dry.
        if self.is_done or not self._batches_in_epoch:
            raise Enough
        self._batches_in_epoch = 0
        if self._plan.may_outlast_job and trainer.current_epoch + 1 == self._own_limits[0]:
            self._outlast_job(trainer)

    @override
    def on_train_end(self, trainer: Any, pl_module: LightningModule) -> None:
        # The job has stopped itself.
        raise Enough

    def _outlast_job(self, trainer: Any) -> None:
        self.has_outlasted_job = True
        hold_schedulers(trainer)

    def _add(self, step: Step) -> None:
        if self.is_done:
            return
        earlier, self._compilations = self._compilations, internals.compilations()
        if earlier != self._compilations and self._can_spare_a_step():
            self._compiling_steps += 1
            if self._stage == _TRACED:
                self._steps[_TRACED], self._progress[_TRACED] = [], Progress()
                self.recording.start_over()
            return
        progress, steps = self._progress[self._stage], self._steps[self._stage]
        # The run's first step pays for much that is done only once.
        if steps or self._stage != _WARM_UP:
            progress.seconds += step.total + sum(step.seconds_outside.values())
        steps.append(step)
        progress.steps += 1
        progress.updates += not self._is_accumulating
        progress.is_accumulating = self._is_accumulating
        self._advance()

    def _can_spare_a_step(self) -> bool:
        return self._plan.may_outlast_job and self._compiling_steps < _MOST_COMPILING_STEPS

    def _advance(self) -> None:
        queued = self.setting.queued_batches
        while not self.is_done and self._stages[self._stage].is_over(
            self._progress[self._stage], queued
        ):
            self._stage += 1
            if self._stage == _TRACED:
                self._start_recording()
            elif self.is_done:
                self._timeline.is_traced = False
                self.recording.stop()

    def _start_recording(self) -> None:
        on_gpu = self.setting.device == "cuda"
        self.recording = Recording(self._module, on_gpu, self._is_in_a_pass)
        self._cleanup.callback(self.recording.stop)
        self._timeline.is_traced = True

    def _is_in_a_pass(self) -> bool:
        part = self._timeline.part
        return part is not None and part.phase in (FORWARD, BACKWARD)
