"""How many steps warm up, how many are timed, and how many are traced."""

import math
from dataclasses import dataclass

_LONGEST_WAIT_SECONDS = 30.0


@dataclass
class Progress:
    """How far a stage has come."""

    steps: int = 0
    updates: int = 0
    seconds: float = 0.0
    is_accumulating: bool = False


@dataclass(frozen=True)
class Stage:
    """Ends after `steps` or `seconds`, whichever comes first.

    Attributes:
        updates: The fewest optimizer steps. Unless it is 0, the stage also ends with one, so that
            accumulation doesn't skew the optimizer's share.
        drains_loader: Whether it goes on until the batches that workers had ready are used up.
            Those that they made while the run started would hide a slow loader.
    """

    steps: int
    seconds: float = math.inf
    updates: int = 0
    drains_loader: bool = False

    def is_over(self, progress: Progress, queued_batches: int) -> bool:
        if self.updates and (progress.is_accumulating or progress.updates < self.updates):
            return False
        is_drained = progress.steps > queued_batches or progress.seconds >= _LONGEST_WAIT_SECONDS
        if self.drains_loader and not is_drained:
            return False
        return progress.steps >= self.steps or progress.seconds >= self.seconds


@dataclass(frozen=True)
class Plan:
    """Steps are timed without torch.profiler, which slows small operators several times over."""

    warm_up: Stage = Stage(steps=20, seconds=3, updates=2, drains_loader=True)
    timed: Stage = Stage(steps=100, seconds=10, updates=3, drains_loader=True)
    traced: Stage = Stage(steps=10, seconds=1, updates=1)
    may_outlast_job: bool = True

    @staticmethod
    def timing(steps: int | None) -> "Plan":
        return Plan() if steps is None else Plan(timed=Stage(steps, updates=1))

    @staticmethod
    def within(steps: int) -> "Plan":
        """For a job that can't go on for longer than this."""
        traced = min(3, max(1, steps // 4))
        warm_up = (steps - traced + 1) // 2
        timed = steps - traced - warm_up
        return Plan(Stage(warm_up), Stage(timed), Stage(traced), may_outlast_job=False)
