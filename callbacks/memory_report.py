"""Where a run's memory goes."""

import sys
from contextlib import suppress
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from torch import Tensor
from torch.compiler import is_compiling
from typing_extensions import override

from lit_guide.callbacks._memory import out_of_memory, picture
from lit_guide.callbacks._memory.breakdown import Breakdown
from lit_guide.callbacks._memory.recording import Recording
from lit_guide.callbacks._memory.sizes import MIB
from lit_guide.callbacks._memory.text import closing_report
from lit_guide.callbacks._memory.usage import Usage
from lit_guide.callbacks._support import internals
from lit_guide.callbacks._support.errors import InputError
from lit_guide.callbacks._support.namespaces import Callback
from lit_guide.callbacks._support.output import say

_PHASES = {"test": "testing", "predict": "prediction"}


class MemoryReport(Callback):
    """Shows where memory goes, by kind and by module, and says what to try when it runs out.

    It prints its report when a run ends. It also sends these keys to the Trainer's loggers, every
    `log_every_n_steps` training steps and at the end of each training epoch, validation, test and
    prediction. With several processes, the figures are those of rank 0.

    | key | where | what |
    | --- | --- | --- |
    | memory/process_mib | everywhere | resident memory of the process and its loader workers |
    | memory/workers_mib | while there are workers | their part of that |
    | memory/allocated_mib | CUDA, MPS | held by tensors |
    | memory/reserved_mib | CUDA | held by torch's allocator |
    | memory/peak_mib | CUDA | most held by tensors since torch's peak was last reset |
    """

    def __init__(self) -> None:
        self._breakdown = Breakdown()
        self._usage: Usage | None = None
        self._recording: Recording | None = None
        self._logged_step = 0

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_recording": None}

    @property
    def breakdown(self) -> dict[str, int]:
        """The bytes of a training step: "parameters", "gradients", "optimizer", "activations".

        They are those of the latest `fit`, and of its largest measured batch. Before the first
        training batch it is empty.
        """
        return self._breakdown.totals()

    def plot(self, ax: Any = None) -> tuple[Any, Any]:
        """Draws the latest `fit`, or else the latest run: memory over time, and the breakdown.

        Args:
            ax: Two matplotlib Axes to draw on, or one for memory over time alone. None makes a
                new figure.

        Returns:
            The figure and its axes. Nothing is shown or saved.

        Raises:
            ModuleNotFoundError: If matplotlib is not installed.
        """
        if self._usage is None or not self._usage.history:
            raise InputError(
                "There is nothing to plot yet. Pass this MemoryReport to a Trainer's callbacks and "
                "run it. Under ddp_spawn or ddp_fork, call plot from a hook, inside the run."
            )
        return picture.draw(self._usage, self._breakdown, ax)

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._close()
        self._recording = Recording(trainer, pl_module)
        if stage == "fit":
            self._breakdown = self._recording.breakdown
        if not self.breakdown:
            self._usage = self._recording.usage

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._logged_step = trainer.global_step
        if self._recording:
            self._recording.enter("training")

    @override
    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._recording:
            self._recording.start_epoch()

    @override
    def on_train_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._recording:
            self._recording.start_train_batch(batch)

    @override
    def on_before_backward(self, trainer: Any, pl_module: Any, loss: Tensor) -> None:
        # Under manual optimization, this and the next are called from a step that may be compiled.
        if not is_compiling() and self._recording and self._recording.watch:
            self._recording.watch.before_backward(loss)

    @override
    def on_before_optimizer_step(self, trainer: Any, pl_module: Any, optimizer: Any) -> None:
        if not is_compiling() and self._recording and self._recording.watch:
            self._recording.watch.read_gradients()

    @override
    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._recording:
            self._recording.finish_train_batch()
        every = trainer.log_every_n_steps
        if every and trainer.loggers and trainer.global_step // every > self._logged_step // every:
            self._logged_step = trainer.global_step
            self._log(trainer)

    @override
    def on_validation_start(self, trainer: Any, pl_module: LightningModule) -> None:
        if self._recording:
            self._recording.enter(_PHASES.get(trainer.state.fn.value, "validation"))

    on_test_start = on_predict_start = on_validation_start

    @override
    def on_validation_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if self._recording:
            self._recording.start_eval_batch(batch)

    on_test_batch_start = on_predict_batch_start = on_validation_batch_start

    @override
    def on_validation_batch_end(self, *args: Any, **kwargs: Any) -> None:
        if self._recording:
            self._recording.finish_eval_batch()

    on_test_batch_end = on_predict_batch_end = on_validation_batch_end

    @override
    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.sanity_checking:
            self._log(trainer)
            if self._recording and trainer.state.fn == "fit":
                self._recording.enter("training")

    on_test_end = on_predict_end = on_validation_end

    @override
    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._recording:
            self._recording.stop_watching()
        # Lightning files an epoch's scores under its last step, which it has already counted.
        self._log(trainer, steps_back=1)

    @override
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._recording and self._recording.batches:
            self._recording.collect()

    @override
    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        recording = self._recording
        try:
            if recording and out_of_memory.is_out_of_memory(exception):
                # With no memory left, this may fail too. The error to raise is the first one.
                with suppress(Exception):
                    _say_on_any_rank(trainer, out_of_memory.explain(recording, exception))
                recording.batch = None
                with suppress(Exception):
                    out_of_memory.free_memory(recording.usage.device)
        finally:
            self._close()

    @override
    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        recording = self._recording
        self._close()
        if recording and recording.usage.history:
            say(trainer, closing_report(recording.usage, recording.breakdown))

    def _close(self) -> None:
        recording, self._recording = self._recording, None
        if recording:
            recording.stop_watching()

    def _log(self, trainer: Trainer, steps_back: int = 0) -> None:
        if self._recording:
            sizes = self._recording.usage.sample(self._recording.batches)
            # Straight to the loggers: self.log would mix these into the run's scores.
            values = {f"memory/{name}_mib": size / MIB for name, size in sizes.items()}
            for logger in trainer.loggers:
                logger.log_metrics(dict(values), step=internals.logging_step(trainer) - steps_back)


def _say_on_any_rank(trainer: Trainer, text: str) -> None:
    """The rank that runs out may not be rank 0, and the others never hear of it."""
    if trainer.is_global_zero:
        say(trainer, text)
    else:
        print(text, file=sys.stderr, flush=True)
