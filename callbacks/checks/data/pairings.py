"""Samples that combine recurring parts, such as a drug with a protein or a user with an item."""

import math
from dataclasses import dataclass

import numpy as np

from lit_guide.callbacks.checks.data.batches import Pass

# A few copies with conflicting labels don't make a set one of pairs.
_FEWEST_COMPANIONS = 1.25


@dataclass(frozen=True)
class Pairings:
    """The first samples of a training pass.

    Attributes:
        columns: The fingerprints of a recurring part and of its companions, by path in the batch.
        coverage: Their share of the samples that the pass looked at.
    """

    columns: dict[str, np.ndarray]
    coverage: float

    def share_of(self, reading: Pass) -> float:
        """Estimates the share of an evaluation's samples that training has with all their parts."""
        columns = _columns(reading)
        paths = [path for path in self.columns if path in columns]
        seen = set(_rows([self.columns[path] for path in paths]))
        scored = _rows([columns[path] for path in paths])
        equal = sum(sample in seen for sample in scored)
        return equal / len(scored) / self.coverage if equal > 1 else 0.0


def pairings_of(reading: Pass, part: str) -> Pairings | None:
    """None unless the tensor at the path `part` recurs beside different companions."""
    columns = _columns(reading)
    if (prints := columns.get(part)) is None or not len(prints):
        return None
    kinds = len(np.unique(prints))
    # In most sets the inputs hardly recur, so no companion can add enough variety.
    if len(prints) < _FEWEST_COMPANIONS * kinds:
        return None
    companions = {
        path: other
        for path, other in columns.items()
        if (pairs := _variety(prints, other)) >= _FEWEST_COMPANIONS * kinds
        # An index tells copies apart, but never goes with two different parts.
        and not (_is_one_integer(reading, path) and pairs == _variety(other))
    }
    coverage = len(prints) / max(len(prints), sum(reading.sizes))
    return Pairings({part: prints, **companions}, coverage) if companions else None


def first_table(reading: Pass) -> str:
    """The path of the first tensor with several values for each sample."""
    tables = (path for path, forms in reading.forms.items() if any(shape for shape, _ in forms))
    return next(tables, reading.input)


def _columns(reading: Pass) -> dict[str, np.ndarray]:
    size = len(reading.sequence(reading.input))
    columns = {path: reading.sequence(path) for path in reading.forms}
    return {path: prints for path, prints in columns.items() if len(prints) == size}


def _rows(columns: list[np.ndarray]) -> list[tuple[int, ...]]:
    return list(zip(*(column.tolist() for column in columns), strict=True))


def _variety(*columns: np.ndarray) -> int:
    return len(set(_rows(list(columns))))


def _is_one_integer(reading: Pass, path: str) -> bool:
    return all(math.prod(shape) == 1 and kind in "iu" for shape, kind in reading.forms[path])
