"""When a fit writes last.ckpt, and when it gives way to a signal."""

from collections.abc import Callable

from lightning.pytorch import Trainer

from lit_guide.callbacks._support import internals, position
from lit_guide.callbacks._support.preemption import Preemption


class SavePoints:
    """One fit's saves: after each epoch and validation, every so many steps, and at a stop.

    Args:
        save: Writes last.ckpt, and returns its path.
        every_n_steps: The most optimizer steps between two saves, or None.
    """

    def __init__(self, save: Callable[[Trainer], str], every_n_steps: int | None) -> None:
        self._write, self._every_n_steps = save, every_n_steps
        self._preemption = Preemption()
        self._path, self._step, self._is_due = "", 0, False
        # From then on, the fit does things that an unbroken run wouldn't.
        self.has_saved_stop = False

    def listen(self, trainer: Trainer) -> None:
        self._preemption = self._preemption.listen(trainer)

    def start_training(self, trainer: Trainer) -> None:
        self._path, self._step = str(trainer.ckpt_path), trainer.global_step
        self.listen(trainer)
        position.BatchEnds(self._before_validation, self._between_batches).attach(trainer)

    def start_epoch(self, trainer: Trainer) -> None:
        # Not at the last epoch's end, which would have kept its scores from the logger.
        self._preemption.exit_if_agreed(trainer, self._path)

    def save_soon(self) -> None:
        self._is_due = True

    def end_epoch(self, trainer: Trainer) -> None:
        self.save(trainer)
        if self._preemption.is_requested(trainer):
            self._preemption.requeue_if_agreed()

    def end_training(self, trainer: Trainer) -> None:
        position.BatchEnds.detach_all(trainer)
        self._preemption.is_requested(trainer)
        self._preemption.exit_if_agreed(trainer, self._path)

    def save(self, trainer: Trainer) -> None:
        if not self.has_saved_stop:
            self._step, self._is_due = trainer.global_step, False
            self._path = self._write(trainer)

    def _before_validation(self, trainer: Trainer) -> None:
        if not (trainer.should_stop or self._preemption.may_be_requested(trainer)):
            return
        is_last = position.is_epochs_last_batch(trainer)
        if internals.stops_early(trainer) and (not is_last or _is_validation_forced(trainer)):
            self._save_stop(trainer)
        elif _has_stepped(trainer) and internals.is_validation_due(trainer):
            # Validation may take longer than the time that a preempted job has left.
            self._save_if_preempted(trainer)

    def _between_batches(self, trainer: Trainer) -> None:
        if position.is_epochs_last_batch(trainer):
            return
        if position.is_stopping(trainer):
            self._save_stop(trainer)
        elif _has_stepped(trainer):
            self._save_if_preempted(trainer)
            every = self._every_n_steps
            if self._is_due or (every and trainer.global_step // every > self._step // every):
                self.save(trainer)

    def _save_stop(self, trainer: Trainer) -> None:
        """Saves for good, since Lightning goes on to validate and to end the epoch as if whole."""
        self.save(trainer)
        self.has_saved_stop = True

    def _save_if_preempted(self, trainer: Trainer) -> None:
        if self._preemption.is_requested(trainer):
            self.save(trainer)
            self._preemption.requeue_if_agreed()
            self._preemption.exit_if_agreed(trainer, self._path)


def _has_stepped(trainer: Trainer) -> bool:
    """Whether no gradients are waiting for the optimizer."""
    is_automatic = trainer.lightning_module.automatic_optimization
    return not (is_automatic and internals.is_accumulating(trainer))


def _is_validation_forced(trainer: Trainer) -> bool:
    """Whether Lightning is about to validate only because `should_stop` is set."""
    trainer.should_stop = False
    was_due_anyway = internals.is_validation_due(trainer)
    trainer.should_stop = True
    return internals.is_validation_due(trainer) and not was_due_anyway
