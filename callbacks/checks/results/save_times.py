"""Works out from the settings alone when a ModelCheckpoint would save in the whole run."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from lit_guide.callbacks._guard.plan import planned_run
from lit_guide.callbacks._support import internals

_MOST_BATCHES = 200_000


class _Batch(NamedTuple):
    """`epoch` counts from 1, and `step` is None inside an accumulation window."""

    number: int
    epoch: int
    step: int | None
    is_last: bool
    is_validated: bool


def saves_between_validations(callback: Any, trainer: Any) -> str | None:
    """The occasion, if it would rank weights that were trained since their validation."""
    steps, time = internals.save_intervals(callback)
    if time is not None:
        return f"every {time}"
    at_epoch_end = internals.saves_at_epoch_end(callback, trainer)
    if steps and trainer.val_check_batch is None:
        return f"every {steps} steps"
    if (steps or at_epoch_end) and _ranks_late(callback, trainer, steps, at_epoch_end):
        return f"every {steps} steps" if steps else "at the end of an epoch"
    return None


def epochs_after_last_save(callback: Any, trainer: Any) -> int:
    """How many epochs the run goes on for, after the last save that `every_n_epochs` brings."""
    every, epochs = callback.every_n_epochs, planned_run(trainer).epochs
    return int(epochs % every) if every and every < epochs < math.inf else 0


def _ranks_late(callback: Any, trainer: Any, steps: int, at_epoch_end: bool) -> bool:
    """Follows ModelCheckpoint through a run in which each validation is the best so far."""
    scored = ranked = None
    is_waiting = False
    for batch in _batches(trainer):
        if steps and batch.step and batch.step % steps == 0:
            # Lightning puts such a save off if it has no score yet, or if the epoch is over.
            if scored is None or (batch.is_last and not at_epoch_end):
                is_waiting = True
            # A score that is ranked again can't beat itself, but it can take second place.
            elif scored != ranked or callback.save_top_k > 1:
                return True
        if batch.is_validated:
            scored = batch.number
            if is_waiting and not at_epoch_end:
                ranked, is_waiting = scored, False
        epochs = callback.every_n_epochs
        if batch.is_last and epochs and batch.epoch % epochs == 0 and scored is not None:
            if scored < batch.number and (scored != ranked or callback.save_top_k > 1):
                return True
            ranked = scored
    return False


def _batches(trainer: Any) -> Iterator[_Batch]:
    length, window = trainer.num_training_batches, trainer.accumulate_grad_batches
    epochs_apart, batches_apart = trainer.check_val_every_n_epoch, trainer.val_check_batch
    epoch, place, step = 1, 0, 0
    for number in range(1, int(min(planned_run(trainer).batches, _MOST_BATCHES)) + 1):
        place += 1
        is_last = place == length
        has_stepped = is_last or place % window == 0
        step += has_stepped
        is_due = (place if epochs_apart else number) % (batches_apart or math.inf) == 0
        is_validated = is_due and epoch % (epochs_apart or 1) == 0
        yield _Batch(number, epoch, step if has_stepped else None, is_last, is_validated)
        if is_last:
            epoch, place = epoch + 1, 0
