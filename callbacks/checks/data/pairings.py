"""Samples that combine recurring parts, such as a drug with a protein or a user with an item."""

import numpy as np

from lit_guide.callbacks.checks.data.batches import Pass

# Each tensor's fingerprints, in the order of the samples, by its path in the batch.
Columns = dict[str, np.ndarray]


def pairings_of(reading: Pass) -> Columns | None:
    """The pass's samples, if an input recurs in them beside different companions."""
    columns = {
        path: prints
        for path, prints in _columns(reading).items()
        if not _numbers_the_samples(reading, path, prints)
    }
    tables = [path for path in columns if "mask" not in path and _shapes(reading, path) != {()}]
    if len(columns) < 2 or not tables:
        return None
    samples = _rows(columns, list(columns))
    # The stored rows that are compared come from the first table, which may not be the widest.
    parts = min(len(np.unique(columns[p])) for p in tables if p in (tables[0], reading.input))
    return columns if len(set(samples)) - parts >= max(2, len(samples) / 200) else None


def whole_share(training: Columns, reading: Pass) -> float:
    """The share of the pass's samples that training has with all their parts."""
    columns = _columns(reading)
    paths = [path for path in training if path in columns]
    seen, scored = set(_rows(training, paths)), _rows(columns, paths)
    return sum(sample in seen for sample in scored) / len(scored) if scored else 0.0


def _columns(reading: Pass) -> Columns:
    size = len(reading.sequence(reading.input))
    columns = {path: reading.sequence(path) for path in reading.forms}
    return {path: prints for path, prints in columns.items() if len(prints) == size}


def _rows(columns: Columns, paths: list[str]) -> list[tuple[int, ...]]:
    return list(zip(*(columns[path].tolist() for path in paths), strict=True))


def _shapes(reading: Pass, path: str) -> set[tuple[int, ...]]:
    return {shape for shape, _ in reading.forms[path]}


def _numbers_the_samples(reading: Pass, path: str, prints: np.ndarray) -> bool:
    """An index tells copies apart, but is no part of them."""
    return reading.forms[path] == {((), "i")} and len(np.unique(prints)) == len(prints)
