"""Spares a Trainer the work that it does on every step, and that nobody sees."""

import math
import time
from contextlib import ContextDecorator, nullcontext, suppress
from functools import lru_cache
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import RichProgressBar
from lightning.pytorch.profilers import PassThroughProfiler

from lit_guide.callbacks._support import internals

_REDRAWS_PER_SECOND = 5


def trim_overhead(trainer: Any) -> None:
    """Changes only what is at Lightning's defaults."""
    if type(trainer.profiler) is PassThroughProfiler:
        trainer.profiler = IdleProfiler()
    for bar in (c for c in trainer.callbacks if type(c) is RichProgressBar):
        # Its default redraws after every step, which takes about a millisecond from training.
        if internals.replace_default_refresh_rate(bar, _REDRAWS_PER_SECOND):
            paced = PacedHooks(bar)
            vars(bar).setdefault("on_train_batch_end", paced.on_train_batch_end)
            vars(bar).setdefault("on_exception", paced.on_exception)


class _Untimed(nullcontext[str], ContextDecorator):
    """Like any profiler's action, it gives its name and also serves as a decorator."""


class IdleProfiler(PassThroughProfiler):
    """Lightning's own starts a generator around each hook, some seventy times a step."""

    profile: Any = staticmethod(lru_cache(maxsize=1024)(lambda action_name: _Untimed(action_name)))


class PacedHooks:
    """Has a bar count every batch, but gather scores only to draw them.

    These go on the bar itself, because the user may hold that.
    """

    def __init__(self, bar: RichProgressBar) -> None:
        self._bar = bar
        self._drawn_at = -math.inf

    def on_train_batch_end(
        self, trainer: Trainer, module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        bar, now = self._bar, time.monotonic()
        progress, task = bar.progress, bar.train_progress_bar_id
        if progress is None or task is None or self._is_due(progress.console, now):
            self._drawn_at = now
            type(bar).on_train_batch_end(bar, trainer, module, outputs, batch, batch_idx)
        elif bar.is_enabled:
            progress.update(task, completed=batch_idx + 1)

    def on_exception(self, trainer: Trainer, module: LightningModule, error: BaseException) -> None:
        bar = self._bar
        # Gathering may wait for other ranks, or fail on the device that caused the error.
        if trainer.training and trainer.world_size == 1:
            with suppress(Exception):
                type(bar).on_train_epoch_end(bar, trainer, module)
        type(bar).on_exception(bar, trainer, module, error)

    def _is_due(self, console: Any, now: float) -> bool:
        # A file gets the bar only once, when the run ends.
        is_live = console.is_terminal or console.is_jupyter
        return is_live and not 0 <= now - self._drawn_at < 1 / _REDRAWS_PER_SECOND
