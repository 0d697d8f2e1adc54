"""Samples that combine recurring parts, such as a drug with a protein or a user with an item."""

import math
from dataclasses import dataclass

import numpy as np

from lit_guide.callbacks.checks.data.batches import Pass
from lit_guide.callbacks.checks.data.fingerprints import Tally

# After a random split of pairs, a part recurs as often within training as across the split.
_RARER_WITHIN = 16
# A path or a split's name goes with one input. Strings that are inputs make more samples of a part.
_FEWEST_TEXTS_EACH = 1.25


@dataclass(frozen=True)
class Pairings:
    """The first samples of a training pass.

    Attributes:
        part: The path in the batch of the tensor that is compared with an evaluation's inputs.
        columns: The fingerprints of that tensor, of the others and of strings, by path.
        integers: The paths that hold one integer for each sample.
        coverage: These samples' share of those that the pass looked at.
    """

    part: str
    columns: dict[str, np.ndarray]
    integers: frozenset[str]
    coverage: float

    def whole_share(self, reading: Pass, share: float, parts: Tally) -> float:
        """Estimates the share of an evaluation's samples that training has with all their parts.

        Args:
            reading: The evaluation.
            share: The share of its samples whose part is among `parts`.
            parts: Training's parts, from more samples than `columns` holds.
        """
        counts = parts.counts()
        recurring = sum(count for count in counts.values() if count > 1)
        if _RARER_WITHIN * (recurring + 1) <= share * counts.total():
            return share
        columns = _columns(reading)
        others = [p for p in self.columns if p != self.part and not self._is_index(p, columns)]
        if not others:
            return share
        prints = set(self.columns[self.part].tolist())
        scored = columns[self.part].tolist() if self.part in columns else []
        if (known := sum(part in prints for part in scored)) > 1:
            paths = [self.part, *(path for path in others if path in columns)]
            seen = set(_rows(self.columns, paths))
            equal = sum(sample in seen for sample in _rows(columns, paths))
            # Both fall short: one where parts recur often, the other where the pass saw only some.
            estimate = max(share * equal / known, equal / len(scored) / self.coverage)
            return min(share, estimate) if equal > 1 else 0.0
        # Too few samples met across the split, so the repeats within training must tell.
        repeats = len(self.columns[self.part]) - len(prints)
        are_copies = _variety(self.columns, [self.part, *others]) == len(prints)
        is_augmented = prints.isdisjoint(counts)
        return share if are_copies and (repeats > 1 or is_augmented) else 0.0

    def _is_index(self, path: str, evaluation: dict[str, np.ndarray]) -> bool:
        """An index tells copies apart, but never goes with two different parts."""
        return path in self.integers and all(
            _variety(columns, [path]) == _variety(columns, [path, self.part])
            for columns in (self.columns, evaluation)
            if path in columns and self.part in columns
        )


def pairings_of(reading: Pass, part: str) -> Pairings | None:
    """None unless the tensor at the path `part` has a row for each sample."""
    columns = _columns(reading)
    if not (size := len(columns.get(part, ()))):
        return None
    fewest = _FEWEST_TEXTS_EACH * _variety(columns, [part])
    for path in reading.texts.keys() & columns.keys():
        if _variety(columns, [part, path]) < fewest:
            del columns[path]
    integers = frozenset(path for path in reading.forms if _is_one_integer(reading, path))
    return Pairings(part, columns, integers, size / max(size, sum(reading.sizes)))


def first_table(reading: Pass) -> str:
    """The path of the first tensor with several values for each sample."""
    tables = (path for path, forms in reading.forms.items() if any(shape for shape, _ in forms))
    return next(tables, reading.input)


def _columns(reading: Pass) -> dict[str, np.ndarray]:
    batches = reading.whole_batches
    size = len(reading.sequence(reading.input, batches))
    columns = {path: reading.sequence(path, batches) for path in reading.forms}
    columns |= {path: np.concatenate(prints[batches]) for path, prints in reading.texts.items()}
    return {path: prints for path, prints in columns.items() if len(prints) == size}


def _rows(columns: dict[str, np.ndarray], paths: list[str]) -> list[tuple[int, ...]]:
    return list(zip(*(columns[path].tolist() for path in paths), strict=True))


def _variety(columns: dict[str, np.ndarray], paths: list[str]) -> int:
    return len(set(_rows(columns, paths)))


def _is_one_integer(reading: Pass, path: str) -> bool:
    return all(math.prod(shape) == 1 and kind in "iu" for shape, kind in reading.forms[path])
