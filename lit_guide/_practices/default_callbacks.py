"""Adds the everyday callbacks to a Trainer, around those that the user brought."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from lightning.pytorch import Callback
from lightning.pytorch import callbacks as stock

from lit_guide._practices.conductor import Conductor
from lit_guide._practices.overhead import trim_overhead
from lit_guide.callbacks import Checkpoint, EpochReport, Guard, Summary
from lit_guide.callbacks._support import internals

if TYPE_CHECKING:
    from lit_guide.module import GuideModule


def install_callbacks(
    module: "GuideModule", returned: Sequence[Callback] | Callback | None
) -> None:
    """Edits the Trainer's list, because Lightning would let returned callbacks replace users'.

    Args:
        module: Attached to a Trainer that is about to run.
        returned: What the module's `configure_callbacks` returned, which Lightning adds next.
    """
    trainer: Any = module.trainer
    own = [returned] if isinstance(returned, Callback) else list(returned or ())
    conductor = (
        next((c for c in trainer.callbacks if isinstance(c, Conductor)), None) or Conductor()
    )
    # Lightning is about to check these settings against the module.
    conductor.settings.take_back(trainer)
    wants_guard = module._guide.options.guard
    # The guard of LIT_GUIDE=1 never raises, so it must not take the place of the module's.
    stand_ins = [c for c in trainer.callbacks if isinstance(c, Guard) and c._gives_way]
    unwanted = [conductor, *stand_ins] if wants_guard else [conductor, conductor.added_guard]
    callbacks = [c for c in trainer.callbacks if not any(c is other for other in unwanted)]

    def brought(*kinds: type) -> bool:
        return any(isinstance(callback, kinds) for callback in (*callbacks, *own))

    supply_checkpoint(callbacks, own)
    trim_overhead(trainer)

    if brought(stock.ProgressBar) and not brought(EpochReport):
        callbacks.append(EpochReport())

    if summary := _automatic_summary(callbacks):
        callbacks.remove(summary)
        if not brought(Summary, stock.ModelSummary):
            callbacks.append(Summary())

    if wants_guard and not brought(Guard):
        conductor.added_guard = Guard()
        callbacks.append(conductor.added_guard)

    # First, so that the user's callbacks find scores logged and gradients final. Lightning's own
    # order, with the Tuner before and checkpoints after the rest, comes above that.
    trainer.callbacks = sorted([conductor, *callbacks], key=_place)


def supply_checkpoint(callbacks: list[Any], own: Sequence[Callback] = ()) -> Checkpoint | None:
    """Puts a Checkpoint in the place of the Trainer's own, and returns it if there was need."""
    if not any(isinstance(callback, stock.Checkpoint) for callback in callbacks):
        return None
    automatic = _automatic_checkpoint(callbacks)
    if automatic is not None:
        callbacks.remove(automatic)
    if any(isinstance(callback, stock.ModelCheckpoint) for callback in (*callbacks, *own)):
        return None
    checkpoint = Checkpoint()
    # Under ddp_spawn, this is all that the main process has kept of an earlier fit.
    checkpoint.best_model_path = automatic.best_model_path if automatic else ""
    # Before other kinds, because ckpt_path="best" asks the first.
    places = (i for i, callback in enumerate(callbacks) if isinstance(callback, stock.Checkpoint))
    callbacks.insert(next(places, len(callbacks)), checkpoint)
    return checkpoint


def _place(callback: Callback) -> int:
    if isinstance(callback, stock.LearningRateFinder | stock.BatchSizeFinder):
        return 0
    return 2 if isinstance(callback, stock.Checkpoint) else 1


def _automatic_checkpoint(callbacks: list[Any]) -> Any:
    """The Trainer adds one with no settings, and only when it was given no other."""
    found = [callback for callback in callbacks if isinstance(callback, stock.Checkpoint)]
    if len(found) != 1 or type(found[0]) is not stock.ModelCheckpoint:
        return None
    defaults = internals.checkpoint_settings(stock.ModelCheckpoint())
    return found[0] if internals.checkpoint_settings(found[0]) == defaults else None


def _automatic_summary(callbacks: list[Any]) -> Any:
    """The Trainer adds one with no settings, after the progress bar, when it was given no other."""
    found = [callback for callback in callbacks if isinstance(callback, stock.ModelSummary)]
    if len(found) != 1 or type(found[0]) is not stock.RichModelSummary:
        return None
    later = callbacks[callbacks.index(found[0]) :]
    if any(isinstance(callback, stock.ProgressBar) for callback in later):
        return None
    defaults = internals.summary_settings(stock.RichModelSummary())
    return found[0] if internals.summary_settings(found[0]) == defaults else None
