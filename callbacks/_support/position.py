"""Where a fit stands, and making Lightning go on from exactly there.

Lightning guesses the place from its counters, which mean different things in different hooks. A
checkpoint therefore says outright how far the run had come, and which work was still owed.
"""

import os
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any, Literal

from lightning.pytorch import Trainer
from torch import Tensor

from lit_guide.callbacks._support import internals
from lit_guide.callbacks._support.checkpoint_file import stamp, stamped

_COUNTERS = ("ready", "started", "processed", "completed")


@dataclass(frozen=True)
class Position:
    """The next thing that a fit will do.

    Attributes:
        epoch: The epoch that is under way, or else the next one.
        batches: How many of its batches are trained, or None if it hasn't begun.
        owed: What is left of the last batch or epoch. "validation" is everything that follows a
            batch, "plateau" is Lightning's step of plateau schedulers, and "batch" means that the
            save interrupted the next batch.
    """

    epoch: int
    batches: int | None
    owed: Literal["nothing", "validation", "plateau", "batch"]


def current(trainer: Trainer) -> Position:
    epochs = trainer.fit_loop.epoch_progress.current
    batches = trainer.fit_loop.epoch_loop.batch_progress.current
    _, started, processed, completed = (getattr(epochs, name) for name in _COUNTERS)
    _, begun, trained, closed = (getattr(batches, name) for name in _COUNTERS)
    if started == processed:
        if started and is_cut_short(trainer):
            return Position(started - 1, trained, "nothing")
        return Position(started, None, "plateau" if completed < processed else "nothing")
    if begun > trained:
        return Position(processed, trained, "batch")
    if internals.has_finished_validating(trainer):
        return Position(processed, trained, "plateau")
    is_open = trainer.validating or closed < trained or BatchEnds.is_before(trainer)
    return Position(processed, trained, "validation" if is_open else "nothing")


def is_stopping(trainer: Trainer) -> bool:
    """Whether `max_steps` or `should_stop` ends the fit before another batch."""
    return 0 <= trainer.max_steps <= trainer.global_step or internals.stops_early(trainer)


def is_cut_short(trainer: Trainer) -> bool:
    """Whether the fit stops with batches left in the epoch, which Lightning ends all the same."""
    epochs = trainer.fit_loop.epoch_progress.current
    is_between = epochs.ready > epochs.started  # type: ignore[attr-defined]
    return is_stopping(trainer) and not is_between and not is_epochs_last_batch(trainer)


def is_epochs_last_batch(trainer: Trainer) -> bool:
    return trainer.is_last_batch or trainer.fit_loop.batch_idx + 1 == trainer.num_training_batches


def is_resuming(trainer: Trainer) -> bool:
    # Lightning's Tuner also restores a checkpoint, from a hidden file that it then deletes.
    name = os.path.basename(str(trainer.ckpt_path or ""))
    is_tuners = name.startswith((".lr_find_", ".scale_batch_size_"))
    return trainer.state.fn == "fit" and bool(name) and not is_tuners


def save(trainer: Trainer, checkpoint: dict[str, Any]) -> None:
    """Adds the position and the latest scores, which schedulers and callbacks go on reading."""
    latest = internals.latest_scores(trainer).items()
    scores = {name: score.detach().cpu() for name, score in latest if isinstance(score, Tensor)}
    stamp(checkpoint, position=asdict(current(trainer)), scores=scores)


@dataclass(frozen=True)
class Resumption:
    """A checkpoint's position, on its way into a Trainer."""

    position: Position
    scores: dict[str, Tensor]

    @classmethod
    def prepare(cls, trainer: Trainer, checkpoint: dict[str, Any]) -> "Resumption | None":
        """Rewrites a loaded checkpoint's counters, before Lightning reads them."""
        ours = stamped(checkpoint)
        if not is_resuming(trainer) or "position" not in ours or "loops" not in checkpoint:
            return None
        position = Position(**ours["position"])
        loop = checkpoint["loops"]["fit_loop"]
        # An epoch that is ready counts as unfinished, so Lightning restores the loaders' states.
        epochs = dict.fromkeys(_COUNTERS, position.epoch) | {"ready": position.epoch + 1}
        epochs["started"] += position.batches is not None
        loop["epoch_progress"] = {"total": epochs, "current": epochs}
        batches = loop["epoch_loop.batch_progress"]
        batches["total"] = dict.fromkeys(_COUNTERS, batches["total"]["processed"])
        batches["is_last_batch"] &= batches["current"]["ready"] == position.batches
        batches["current"] = dict.fromkeys(_COUNTERS, position.batches or 0)
        return cls(position, ours["scores"])

    def restore_scores(self, trainer: Trainer) -> None:
        internals.restore_scores(trainer, self.scores)

    def enter(self, trainer: Trainer, before_first_batch: Callable[[], None] | None = None) -> None:
        """Call from `on_train_start`. Of several callbacks that do, the first takes effect."""
        loop = trainer.fit_loop
        if not loop.restarting or "advance" in vars(loop.epoch_loop):
            return
        internals.restore_early_loaders(trainer)
        self.restore_scores(trainer)
        if self.position.batches is not None:
            internals.before_resumed_batch(
                trainer, lambda: self._finish_batch(trainer, before_first_batch)
            )
            return
        internals.end_restart(trainer)
        internals.keep_started_pass(trainer)
        epochs = loop.epoch_progress
        epochs.total.ready = epochs.current.ready = self.position.epoch
        if self.position.owed == "plateau":
            epochs.current.completed -= 1
            loop.epoch_loop.update_lr_schedulers("epoch", update_plateau_schedulers=True)
            epochs.current.completed += 1

    def _finish_batch(self, trainer: Trainer, first: Callable[[], None] | None) -> None:
        if first is not None:
            first()
        if self.position.owed in ("validation", "plateau"):
            internals.close_batch(trainer, validate=self.position.owed == "validation")


def move_to_batch(trainer: Trainer, batches: int, is_last: bool) -> None:
    """Changes how many of the resumed epoch's batches count as trained."""
    progress = trainer.fit_loop.epoch_loop.batch_progress
    progress.is_last_batch = is_last
    for name in _COUNTERS:
        setattr(progress.current, name, batches)


class BatchEnds:
    """Calls back around all that follows a training batch, where Lightning has no hook.

    In `on_train_batch_end` the module's own hook, the logger, validation and plateau schedulers
    are still to come, so a checkpoint from there lacks their work.
    """

    def __init__(self, before: Callable[[Trainer], None], after: Callable[[Trainer], None]) -> None:
        self._before, self._after = before, after
        self._is_before = False

    @staticmethod
    def is_before(trainer: Trainer) -> bool:
        ends: Any = trainer.fit_loop.epoch_loop.on_advance_end
        # Others may have wrapped the method too, as the guard does.
        while ends is not None and not (isinstance(ends, BatchEnds) and ends._is_before):
            ends = getattr(ends, "__wrapped__", None)
        return ends is not None

    def attach(self, trainer: Trainer) -> None:
        loop = trainer.fit_loop.epoch_loop
        self._trainer, self.__wrapped__ = trainer, loop.on_advance_end
        vars(loop)["on_advance_end"] = self

    @staticmethod
    def detach_all(trainer: Trainer) -> None:
        vars(trainer.fit_loop.epoch_loop).pop("on_advance_end", None)

    def __call__(self, *arguments: Any) -> None:
        self._is_before = True
        self._before(self._trainer)
        self._is_before = False
        self.__wrapped__(*arguments)
        self._after(self._trainer)
