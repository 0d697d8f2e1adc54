"""These rules' uses of Lightning's private attributes. Whole runs test each of them."""

from datetime import timedelta
from typing import Any


def save_intervals(callback: Any) -> tuple[int, timedelta | None]:
    """A ModelCheckpoint's `every_n_train_steps`, which is 0 for none, and `train_time_interval`."""
    return callback._every_n_train_steps, callback._train_time_interval


def saves_at_epoch_end(callback: Any, trainer: Any) -> bool:
    """Whether a ModelCheckpoint saves when an epoch ends, rather than when a validation does."""
    return callback._should_save_on_train_epoch_end(trainer)
