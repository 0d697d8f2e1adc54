"""Reads from a scheduler how long it expects the run to be."""

import dis
import math
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch.optim import lr_scheduler as lr

_SIDE_EFFECTS = frozenset({"STORE_ATTR", "STORE_SUBSCR", "STORE_GLOBAL", "STORE_DEREF"})
_IMPURE_NAMES = ("append", "pop", "print", "next", "rand", "uniform", "normal", "gauss", "choice")
_LONGEST_WARMUP = 2**17


@dataclass(frozen=True)
class Size:
    """What a schedule's settings say, counted in its own advances.

    Attributes:
        length: Where its decay ends.
        warmup: Where its rise ends.
        drops: Where the rate falls, or first falls if it does so for ever.
        decay: The factor for each advance, on average, if it falls for ever.
        counts_steps: Whether it is of a kind that is made for optimizer steps.
    """

    length: int = 0
    warmup: int = 0
    drops: tuple[int, ...] = ()
    decay: float = 1.0
    counts_steps: bool = False


def parts_of(scheduler: Any) -> list[Any]:
    """The schedulers that a SequentialLR or a ChainedScheduler steps."""
    return list(getattr(scheduler, "_schedulers", ()))


def size_of(scheduler: Any, likely_lengths: Iterable[float]) -> Size:
    """A hand-written formula has no settings, so it is asked whether it ends at a likely length."""
    if parts := parts_of(scheduler):
        start = max(getattr(scheduler, "_milestones", None) or [0])
        last = size_of(parts[-1], [length - start for length in likely_lengths])
        # Many give the last part the whole length, and many what the warm-up leaves of it.
        is_whole = last.length in likely_lengths or not last.length
        length = last.length if is_whole else start + last.length
        return replace(last, length=length, warmup=size_of(parts[0], ()).warmup)
    if isinstance(scheduler, lr.OneCycleLR):
        return Size(length=scheduler.total_steps, counts_steps=True)
    if isinstance(scheduler, lr.CyclicLR):
        return Size(warmup=round(scheduler.total_size * scheduler.step_ratio), counts_steps=True)
    if isinstance(scheduler, lr.CosineAnnealingLR):
        return Size(length=scheduler.T_max)
    if isinstance(scheduler, lr.LinearLR) and scheduler.start_factor < scheduler.end_factor:
        return Size(warmup=scheduler.total_iters)
    if isinstance(scheduler, (lr.LinearLR, lr.PolynomialLR)):
        return Size(length=scheduler.total_iters)
    if isinstance(scheduler, lr.StepLR):
        return Size(
            drops=(scheduler.step_size,), decay=scheduler.gamma ** (1 / scheduler.step_size)
        )
    if isinstance(scheduler, lr.MultiStepLR):
        return Size(drops=tuple(sorted(scheduler.milestones)))
    if isinstance(scheduler, lr.ExponentialLR):
        return Size(decay=scheduler.gamma)
    if isinstance(scheduler, lr.LambdaLR):
        return _size_of_formula(scheduler.lr_lambdas[0], likely_lengths)
    settings = vars(scheduler)
    lengths = (settings.get(name) for name in ("total_steps", "max_steps", "max_iters", "T_max"))
    return Size(length=next((length for length in lengths if isinstance(length, int)), 0))


def _size_of_formula(formula: Callable[[int], Any], likely_lengths: Iterable[float]) -> Size:
    if isinstance(formula, partial) and "num_warmup_steps" in formula.keywords:
        # Hugging Face builds its schedules this way.
        length = formula.keywords.get("num_training_steps") or 0
        return Size(length, formula.keywords["num_warmup_steps"], counts_steps=True)
    if not _is_pure(formula.func if isinstance(formula, partial) else formula):
        return Size()

    def factor(position: int) -> float:
        # A formula need not be defined beyond the run.
        with suppress(Exception):
            return float(formula(position))
        return math.nan

    ends = [int(n) for n in likely_lengths if 2 <= n < math.inf and _ends_at(factor, int(n))]
    decay = factor(1) / factor(0) if factor(0) > 0 else 1.0
    is_geometric = 0 < decay < 1 and math.isclose(factor(8), factor(0) * decay**8)
    return Size(min(ends, default=0), _end_of_rise(factor), decay=decay if is_geometric else 1.0)


def _is_pure(formula: Any) -> bool:
    code = getattr(formula, "__code__", None)
    if code is None or any(name.startswith(_IMPURE_NAMES) for name in code.co_names):
        return False
    return _SIDE_EFFECTS.isdisjoint(i.opname for i in dis.get_instructions(code))


def _ends_at(factor: Callable[[int], float], n: int) -> bool:
    falls = factor(n - 2) > factor(n - 1) > factor(n)
    return falls and (factor(n) <= 0 or not factor(n + 1) < factor(n))


def _end_of_rise(factor: Callable[[int], float]) -> int:
    low, high = 0, 1
    while factor(high) < factor(high + 1):
        low, high = high, 2 * high
        if high > _LONGEST_WARMUP:
            return 0
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if factor(middle) < factor(middle + 1) else (low, middle)
    return high if low else 0
