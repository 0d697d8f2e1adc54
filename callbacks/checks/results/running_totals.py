"""Hand-written totals and lists that start an epoch uncleared, and end up in a logged score."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import combinations
from typing import Any

import numpy as np
from torch import Tensor

from lit_guide.callbacks._guard.container_sizes import capacity, longest_window
from lit_guide.callbacks._guard.run import Run
from lit_guide.callbacks._support import internals
from lit_guide.callbacks._support.searching import glance, is_of
from lit_guide.callbacks.checks.results.list_reads import logs_and_reads_whole
from lit_guide.callbacks.checks.results.monitors import as_number
from lit_guide.callbacks.checks.results.score_keepers import (
    first_attribute,
    holder_and_attribute,
    is_clock,
    is_meant_to_last,
    kept_values,
    owners,
)

_CLOSING_HOOKS = {"training": "on_train_epoch_end", "testing": "on_test_epoch_end"}
_MOST_COUNTS = 6
_BATCHES_IN_A_SHORT_PHASE = 3
# A count that was still zero in the first epoch looks cleared, and its formulas aren't tried.
_MOST_MISFITS = 1
# Reading a longer list from a device would take as long as an epoch's logging.
_LONGEST_LIST = 10_000
_NUMBERS = (int, float, np.number, Tensor)


@dataclass(frozen=True)
class Growth:
    """A total, or a list's length: before a phase, after its first batch, and at its end."""

    start: float
    first: float
    end: float
    is_carried: bool


class RunningTotals:
    """Watches one kind of phase at a time: training epochs, or evaluations.

    Counters and histories also grow for ever, so growth alone proves nothing. A total counts once
    a logged score turns out to be its quotient, and a list once a score is made from all of it.
    """

    def __init__(self, run: Run, initial: dict[str, float]) -> None:
        self._run = run
        # A value from before the first batch, such as an epsilon, is no leftover.
        self._initial = initial
        self._start: dict[str, float] = {}
        self._first: dict[str, float] = {}
        self._grown: dict[str, Growth] = {}
        # A list's mean as it is, and without the leftovers.
        self._means: dict[str, tuple[float, float] | None] = {}
        # What a first batch has lowered once is cleared there, even if a later one outdoes it.
        self._cleared: set[str] = set()
        # Only the sanity check is easily outdone, so that excuse serves once.
        self._excused: set[str] = set()
        # How often none of a total's quotients has fitted a score.
        self._misfits: Counter[str] = Counter()
        self._batches = 0

    def before_batch(self) -> None:
        if not self._batches:
            self._start = self._sizes()[0]
            if not self._initial:
                self._initial.update(self._start)
        self.after_first_batch()
        self._batches += 1

    def after_first_batch(self) -> None:
        """Shows a total that the first batch itself clears. At other times, this does nothing."""
        if self._batches == 1 and not self._first and self.is_any_left():
            self._first = self._sizes()[0]

    def after_batches(self, count: int = 0) -> None:
        """Takes stock before the user's hook reads and clears anything.

        Args:
            count: The number of batches, if `before_batch` wasn't called for all of them.
        """
        self._grown, self._means = {}, {}
        if not self.is_any_left():
            return
        self.after_first_batch()
        self._batches = count or self._batches
        sizes, lists = self._sizes()
        for path, end in sizes.items():
            start = self._start.get(path, 0)
            first = self._first.get(path, 0)
            if first < start:
                self._cleared.add(path)
            if end > min(start, first):
                is_left = 0 < start != self._initial.get(path) and path not in self._cleared
                self._grown[path] = Growth(start, first, end, is_left and start < first <= end)
                if path in lists and self._grown[path].is_carried:
                    self._means[path] = _means(lists[path], self._grown[path])

    def culprits(self, activity: str) -> list[str]:
        """Ends the phase, once its scores are logged. Returns the paths that spoiled one."""
        carried = [path for path, growth in self._grown.items() if growth.is_carried]
        logged = internals.latest_scores(self._run.trainer).values() if carried else ()
        # Whole numbers agree by chance too easily.
        scores = [score for score in map(as_number, logged) if score is not None and score % 1]
        found = [path for path in carried if self._spoils_a_score(path, scores, activity)]
        self._grown, self._first, self._start, self._batches = {}, {}, {}, 0
        return found

    def is_any_left(self) -> bool:
        return any(0 < size != self._initial.get(path) for path, size in self._start.items())

    def _sizes(self) -> tuple[dict[str, float], dict[str, list[Any]]]:
        sizes: dict[str, float] = {}
        lists: dict[str, list[Any]] = {}
        for path, value in kept_values(self._run):
            if type(value) is list:
                sizes[path], lists[path] = len(value), value
            elif is_of(value, _NUMBERS) and (number := as_number(value)) is not None:
                sizes[path] = number
        return sizes, lists

    def _spoils_a_score(self, path: str, scores: list[float], activity: str) -> bool:
        if is_meant_to_last(path):
            return False
        if path not in self._means:
            # In a short phase, an improving model's first batch outdoes the last total many times.
            may_excuse = path not in self._excused or self._batches <= _BATCHES_IN_A_SHORT_PHASE
            if may_excuse and self._is_cleared_with_its_divisor(path, scores):
                self._excused.add(path)
                return False
            return self._has_a_logged_quotient(path, list(self._quotients(path)), scores)
        means = self._means[path]
        length = self._grown[path].end
        if means is not None and self._has_a_logged_quotient(path, [means], scores):
            # Until it is full, a window of the latest values holds them all.
            return all(length > self._most(size, path) for size in (capacity, longest_window))
        # Training losses are often kept for a plot, so for them only the mean is evidence.
        return (
            (means is None or activity != "training")
            and self._is_read_whole(path, activity)
            and length > self._most(capacity, path)
        )

    def _has_a_logged_quotient(
        self, path: str, quotients: list[tuple[float, float]], scores: list[float]
    ) -> bool:
        """In a long run one fits by chance, so after misfits it takes a second fit."""
        fits = [(kept, right) for kept, right in quotients if _is_among(kept, scores)]
        is_trusted = self._misfits[path] <= _MOST_MISFITS
        if fits:
            self._misfits[path] = min(self._misfits[path], _MOST_MISFITS)
        elif quotients and scores:
            self._misfits[path] += 1
        return is_trusted and any(not math.isclose(*pair, rel_tol=1e-4) for pair in fits)

    def _is_cleared_with_its_divisor(self, path: str, scores: list[float]) -> bool:
        """A first batch that clears a total can outdo the sanity check, but its count can't."""
        return any(
            _is_among(self._grown[path].end / count.end, scores)
            for count in self._grown.values()
            if 0 < count.first <= count.start and count.end > 0
        )

    def _quotients(self, path: str) -> Iterator[tuple[float, float]]:
        """What a score would be if it were made from this total, and what it should be."""
        total = self._grown[path]
        added = total.end - total.start
        is_counter = self._batches > 1 and added == (total.first - total.start) * self._batches
        if is_counter or is_clock(path):
            return
        others = [
            other
            for name, other in self._grown.items()
            if name != path and other.end > 0 and not is_clock(name)
        ]
        # A count of rare events may stand still in the first batch.
        carried = [other for other in others if 0 < other.start <= other.first]
        fresh = [other.end for other in others if other not in carried]
        # After one batch, a latest score that has risen would pass for a sum of scores.
        if self._batches > 1:
            fresh.append(self._batches)
        as_kept = _ratios(total.end, fresh, [other.end for other in carried])
        own_parts = [other.end - other.start for other in carried]
        yield from zip(as_kept, _ratios(added, fresh, own_parts), strict=True)

    def _owner(self, path: str) -> tuple[Any, str]:
        """The module or callback, and the path from there."""
        prefix, owner = max(
            (pair for pair in owners(self._run) if path.startswith(pair[0])),
            key=lambda pair: len(pair[0]),
        )
        return owner, path.removeprefix(prefix)

    def _helper(self, path: str) -> Any:
        return dict(kept_values(self._run)).get(holder_and_attribute(path)[0])

    def _most(self, size: Callable[[Any, str, list[Any]], float], path: str) -> float:
        """A size that the code gives the owner's attribute, or the list inside a helper object."""
        owner, inner = self._owner(path)
        places = [(owner, first_attribute(inner))]
        if (helper := self._helper(path)) is not None:
            places.append((helper, holder_and_attribute(path)[1]))
        users = [owner for _, owner in owners(self._run)]
        return max(size(holder, attribute, users) for holder, attribute in places)

    def _is_read_whole(self, path: str, activity: str) -> bool:
        hook = _CLOSING_HOOKS.get(activity, "on_validation_epoch_end")
        return logs_and_reads_whole(*self._owner(path), hook, self._helper(path))


def _ratios(total: float, fresh: list[float], others: list[float]) -> list[float]:
    """Its means, and its precision, IoU, Dice and F1 with other counts that are carried too."""
    divisors = [*fresh, *others]
    # Among many totals, some formula would fit by chance.
    if len(others) <= _MOST_COUNTS:
        sums = [*others, *map(sum, combinations(others, 2))]
        divisors += [d for s in sums for d in (s, s / 2, s - total, s + total, (s + total) / 2)]
        divisors += [total + s / 2 for s in sums]
    return [total / divisor if divisor > 0 else math.nan for divisor in divisors]


def _means(kept: list[Any], growth: Growth) -> tuple[float, float] | None:
    items, leftovers = glance(kept, _LONGEST_LIST), int(growth.start)
    # It is too long, or another thread has changed it since it was measured.
    if len(items) != growth.end or as_number(items[0]) is None:
        return None
    numbers = [as_number(item) or 0.0 for item in items]
    return sum(numbers) / len(numbers), sum(numbers[leftovers:]) / (len(numbers) - leftovers)


def _is_among(value: float, scores: list[float]) -> bool:
    return any(math.isclose(value * unit, s, rel_tol=1e-5) for s in scores for unit in (1, 100))
