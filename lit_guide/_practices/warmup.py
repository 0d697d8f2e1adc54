"""A linear warm-up that works on top of any other schedule."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from typing_extensions import override


class Warmup(LRScheduler):
    """Makes optimizer step n, counted from 1, use n / steps of the scheduled rate.

    torch's own combinations can't do this: they step all their parts at one pace, and refuse
    plateau schedulers.
    """

    def __init__(self, optimizer: Optimizer, steps: int) -> None:
        self.steps = steps
        # Per group, the rate that we set and the full rate behind it.
        self.lowered: list[tuple[float, float]] = []
        super().__init__(optimizer)

    @override
    def get_lr(self) -> list[float]:  # type: ignore[override]
        share = min(1.0, (self.last_epoch + 1) / self.steps)
        self.lowered = [(rate * share, rate) for rate in self._full_rates()]
        return [lowered for lowered, _ in self.lowered]

    @contextmanager
    def lifted(self) -> Iterator[None]:
        """Shows the full rates to another scheduler, since most compute from the current one."""
        self._set_rates(self._full_rates())
        self.lowered = []
        yield
        self._set_rates(self.get_lr())

    def _full_rates(self) -> list[float]:
        rates = [float(group["lr"]) for group in self.optimizer.param_groups]
        for index, (lowered, full) in enumerate(self.lowered):
            # Any other value was set from outside, and is the new full rate.
            if rates[index] == lowered:
                rates[index] = full
        return rates

    def _set_rates(self, rates: list[float]) -> None:
        for group, rate in zip(self.optimizer.param_groups, rates, strict=True):
            group["lr"] = rate
