"""How much faster one thing is than another, and how sure that is."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Gain:
    """A speed-up, and the range that holds its true value with 95% confidence."""

    ratio: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.ratio:.2f}x ({self.low:.2f}-{self.high:.2f})"

    def then(self, other: "Gain") -> "Gain":
        """The gain of both, where `other` was measured on top of this one."""
        widths = (math.log(gain.high / gain.ratio) for gain in (self, other))
        return _around(self.ratio * other.ratio, math.hypot(*widths))


def paired_gain(before: Sequence[float], after: Sequence[float]) -> Gain:
    """From the times of two or more rounds. A drift that slows both of a pair cancels out.

    It is a trimmed mean with Yuen's interval, so that the few rounds which
    another program disturbed neither make a gain nor hide one.
    """
    logs = sorted(math.log(old / new) for old, new in zip(before, after, strict=True))
    cut = len(logs) // 7
    kept = logs[cut : len(logs) - cut]
    spread = float(np.std([kept[0]] * cut + kept + [kept[-1]] * cut, ddof=1))
    error = spread * math.sqrt((len(logs) - 1) / (len(kept) * (len(kept) - 1)))
    return _around(math.exp(statistics.fmean(kept)), _student_t(len(kept) - 1) * error)


def pooled(gains: Sequence[Gain]) -> Gain:
    """The mean of independent measurements. Its range is wider where they disagree."""
    logs = [math.log(gain.ratio) for gain in gains]
    width = math.hypot(*(math.log(gain.high / gain.ratio) for gain in gains)) / len(gains)
    if len(gains) > 1:
        error = statistics.stdev(logs) / math.sqrt(len(gains))
        width = max(width, _student_t(len(gains) - 1) * error)
    return _around(math.exp(statistics.fmean(logs)), width)


def _around(ratio: float, log_width: float) -> Gain:
    return Gain(ratio, ratio / math.exp(log_width), ratio * math.exp(log_width))


def _student_t(freedom: int) -> float:
    """The 97.5% quantile, by the Cornish-Fisher series where that is within 1%."""
    few = {1: 12.706, 2: 4.303, 3: 3.182}
    z = statistics.NormalDist().inv_cdf(0.975)
    second = (5 * z**5 + 16 * z**3 + 3 * z) / (96 * freedom**2)
    return few.get(freedom, z + (z**3 + z) / (4 * freedom) + second)
