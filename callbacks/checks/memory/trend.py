"""Tells steady growth from warm-up, from a cache that fills, and from a list that is emptied."""

from bisect import bisect_left
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

_MOST_POINTS = 48
_STRETCHES = 4


class Point(NamedTuple):
    """A size after so many training batches, and whatever the caller wants back with it."""

    batches: int
    epoch: int
    size_bytes: float
    detail: Any = None


@dataclass(frozen=True)
class Growth:
    """A steady rise.

    Attributes:
        outlasts_epoch: Whether it went on well past an epoch's end, where lists are emptied.
        earlier_bytes: How far the size had risen before this began.
        is_levelling_off: Whether the whole trend, this rise and what came before, has slowed.
    """

    first: Point
    last: Point
    outlasts_epoch: bool
    earlier_bytes: float
    is_levelling_off: bool

    @property
    def batches(self) -> int:
        return self.last.batches - self.first.batches

    @property
    def size_bytes(self) -> float:
        return self.last.size_bytes - self.first.size_bytes

    @property
    def bytes_per_batch(self) -> float:
        return self.size_bytes / self.batches


class Trend:
    """One size over the run, since it last fell."""

    def __init__(self) -> None:
        self._points: list[Point] = []
        self._bound = 0.0

    def add(self, point: Point) -> None:
        if self._points and point.size_bytes < 0.8 * self._points[-1].size_bytes:
            self._bound = max(self._bound, self._points[-1].size_bytes)
            self._points = []
        self._points.append(point)
        if len(self._points) > _MOST_POINTS:
            del self._points[1 : _MOST_POINTS // 2 : 2]

    def latest_rate(self) -> float:
        """Bytes a batch. Filling up again towards an earlier height is no growth."""
        if len(self._points) < 2 or self._points[-1].size_bytes <= 2 * self._bound:
            return 0
        return _rate(*self._points[-2:])

    def growths(self, fewest_batches: int) -> list[Growth]:
        """Every steady rise that is still going on, the longest first."""
        if self.latest_rate() <= 0:
            return []
        points, lowest, last = self._points, self._points[0].size_bytes, self._points[-1]
        has_slowed = _has_slowed(points)
        return [
            Growth(
                first, last, points[-3].epoch > first.epoch, first.size_bytes - lowest, has_slowed
            )
            for start, first in enumerate(points[:-_STRETCHES])
            if last.batches - first.batches >= fewest_batches and _is_steady(points[start:])
        ]


def _has_slowed(points: list[Point]) -> bool:
    """Compares the two halves, without the first eighth, which may hold a warm-up."""
    first, span = points[0].batches, points[-1].batches - points[0].batches
    early, middle = (
        min(points[:-1], key=lambda point: abs(point.batches - first - share * span))
        for share in (1 / 8, 1 / 2)
    )
    return early is not middle and _rate(middle, points[-1]) < 0.8 * _rate(early, middle)


def _is_steady(points: list[Point]) -> bool:
    """Whether each quarter has its share of the rise, with no sign of slowing at the end."""
    batches, rate = [point.batches for point in points], _rate(points[0], points[-1])
    cuts = [0]
    for stretch in range(1, _STRETCHES):
        cut = bisect_left(batches, batches[0] + (batches[-1] - batches[0]) * stretch / _STRETCHES)
        cuts.append(min(max(cut, cuts[-1] + 1), len(points) - 1 - _STRETCHES + stretch))
    rates = [_rate(points[a], points[b]) for a, b in pairwise([*cuts, len(points) - 1])]
    is_slowing = all(later < 0.95 * earlier for earlier, later in pairwise(rates))
    has_ended = min(rates[-1], _rate(*points[-2:])) < 0.75 * rate
    return rate > 0 and min(rates) >= 0.5 * rate and not is_slowing and not has_ended


def _rate(earlier: Point, later: Point) -> float:
    return (later.size_bytes - earlier.size_bytes) / (later.batches - earlier.batches)
