"""Tuning's uses of Lightning's and torch's private parts. Each function has a test of its own."""

from contextlib import AbstractContextManager
from typing import Any


def keep_going(trainer: Any) -> None:
    """Moves the Trainer's limits on just before it reaches them.

    Until then they stay as the job set them, because modules compute schedules from them.
    """
    trainer.should_stop = False
    if trainer.max_steps != -1:
        trainer.fit_loop.epoch_loop.max_steps = max(trainer.max_steps, trainer.global_step + 1)
    if trainer.max_epochs != -1:
        trainer.fit_loop.max_epochs = max(trainer.max_epochs, trainer.current_epoch + 2)


def compiled_code_draws_like_eager() -> AbstractContextManager[Any]:
    """Inductor otherwise has a random number generator of its own."""
    from torch._inductor import config

    return config.patch(fallback_random=True)
