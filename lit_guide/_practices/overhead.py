"""Spares a Trainer the work that it does on every step, and that nobody sees."""

import math
import time
from contextlib import nullcontext
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import RichProgressBar
from lightning.pytorch.profilers import PassThroughProfiler
from typing_extensions import override

from lit_guide.callbacks._support import internals

_REDRAWS_PER_SECOND = 5


def trim_overhead(trainer: Any) -> None:
    """Changes only what is at Lightning's defaults."""
    if type(trainer.profiler) is PassThroughProfiler:
        trainer.profiler = IdleProfiler()
    for bar in (c for c in trainer.callbacks if type(c) is RichProgressBar):
        # Its default redraws after every step, which takes about a millisecond from training.
        if internals.replace_default_refresh_rate(bar, _REDRAWS_PER_SECOND):
            vars(bar).setdefault("on_train_batch_end", PacedBatchEnd(bar))


class IdleProfiler(PassThroughProfiler):
    """Lightning's own starts a generator around each hook, some seventy times a step."""

    _nothing = nullcontext()

    @override
    def profile(self, action_name: str) -> Any:
        return self._nothing


class PacedBatchEnd:
    """A bar's `on_train_batch_end` that counts every batch, but gathers scores only to draw them.

    It goes on the bar itself, because the user may hold that.
    """

    def __init__(self, bar: RichProgressBar) -> None:
        self._bar = bar
        self._drawn_at = -math.inf

    def __call__(
        self, trainer: Trainer, module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        bar, now = self._bar, time.monotonic()
        progress, task = bar.progress, bar.train_progress_bar_id
        if progress is None or task is None or self._is_due(progress.console, now):
            self._drawn_at = now
            type(bar).on_train_batch_end(bar, trainer, module, outputs, batch, batch_idx)
        elif bar.is_enabled:
            progress.update(task, completed=batch_idx + 1)

    def _is_due(self, console: Any, now: float) -> bool:
        # A file gets the bar only once, when the run ends.
        is_live = console.is_terminal or console.is_jupyter
        return is_live and not 0 <= now - self._drawn_at < 1 / _REDRAWS_PER_SECOND
