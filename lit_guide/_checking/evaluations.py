"""Cuts evaluations short, but only those that are long: code may count on seeing every sample."""

import time
from contextlib import ExitStack
from typing import Any

from lit_guide.callbacks._support import internals

_MOST_WHOLE_BATCHES, _CUT_BATCHES = 512, 32
_SECONDS = 2.0
# The batches before the first of these are slow with the guard's probes.
_FIRST_TIMED, _LAST_TIMED = 2, 7


class ShortEvaluations:
    """Decides for each loader by its length, and then by the pace of its first batches."""

    def __init__(self) -> None:
        self._began = 0.0

    def install(self, undo: ExitStack, trainer: Any) -> None:
        # Ranks can't agree on a pace, as they may have unequal numbers of batches.
        most = _MOST_WHOLE_BATCHES if trainer.world_size == 1 else _CUT_BATCHES
        internals.limit_evaluation(undo, trainer, lambda n: n if n <= most else _CUT_BATCHES)

    def finish_batch(self, trainer: Any, batch_idx: int, loader: int) -> None:
        if batch_idx == _FIRST_TIMED - 1:
            self._began = time.monotonic()
        elif batch_idx == _LAST_TIMED and trainer.world_size == 1 and not trainer.sanity_checking:
            pace = (time.monotonic() - self._began) / (_LAST_TIMED - _FIRST_TIMED + 1)

            def limit(batches: float) -> float:
                if batches * pace <= _SECONDS:
                    return batches
                return min(batches, _CUT_BATCHES, max(int(_SECONDS / pace), _LAST_TIMED + 2))

            internals.limit_running_loader(trainer, loader, limit)
