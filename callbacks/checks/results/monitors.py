"""The callbacks that choose by a logged score, and reading that score without side effects."""

from numbers import Real
from typing import Any

from torch import Tensor

from lit_guide.callbacks._support import internals
from lit_guide.callbacks._support.monitor import LOADER_SUFFIX
from lit_guide.callbacks._support.namespaces import is_a
from lit_guide.callbacks._support.searching import is_of


def checkpoint_callbacks(trainer: Any) -> list[Any]:
    return [callback for callback in trainer.callbacks if is_a(callback, "ModelCheckpoint")]


def choosers(trainer: Any) -> list[Any]:
    """The checkpoint and early-stopping callbacks whose monitor decides something."""
    return [
        callback
        for callback in trainer.callbacks
        if is_a(callback, "ModelCheckpoint", "EarlyStopping")
        and isinstance(callback.monitor, str)
        and getattr(callback, "save_top_k", 1) != 0
    ]


def validates_within_epochs(trainer: Any) -> bool:
    interval = getattr(trainer, "val_check_interval", None)
    return not (isinstance(interval, float) and interval == 1)


def described(callback: Any) -> str:
    monitor = f"monitor={callback.monitor!r}" if callback.monitor else ""
    return f"{type(callback).__name__}({monitor})"


def logged_name(monitor: str) -> str:
    """The name as `self.log` got it, before Lightning added to it."""
    return monitor.partition(LOADER_SUFFIX)[0].removesuffix("_epoch").removesuffix("_step")


def latest_score(trainer: Any, monitor: str) -> float | None:
    scores = internals.latest_scores(trainer)
    return as_number(scores.get(monitor, scores.get(f"{monitor}{LOADER_SUFFIX}0")))


def as_number(value: Any) -> float | None:
    """The value of a real number, or of a plain tensor that holds one."""
    if type(value) is Tensor:
        is_readable = value.numel() == 1 and not (value.is_meta or value.is_complex())
        return float(value.detach()) if is_readable and not value.is_sparse else None
    try:
        return float(value) if is_of(value, Real) else None
    except OverflowError:
        return None
