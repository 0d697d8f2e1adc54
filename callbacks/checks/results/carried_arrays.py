"""Arrays of counts, such as a confusion matrix, that go uncleared from evaluation to evaluation."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lit_guide.callbacks._guard.nests import is_dense
from lit_guide.callbacks._guard.run import Run
from lit_guide.callbacks._support import internals
from lit_guide.callbacks.checks.data.structure import dataset_of, length, parts_of
from lit_guide.callbacks.checks.memory.census import loaders_in
from lit_guide.callbacks.checks.results.monitors import as_number
from lit_guide.callbacks.checks.results.score_keepers import (
    holder_and_attribute,
    is_clock,
    is_meant_to_last,
    kept_values,
    owners,
)
from lit_guide.callbacks.checks.results.tallies import added_to, reaches_a_log

# A confusion matrix of a thousand classes fits.
_MOST_CELLS = 2**20
_COUNTING = (torch.int32, torch.int64, torch.float16, torch.bfloat16, torch.float32, torch.float64)


@dataclass
class _Counts:
    """A copy of an array, and the objects whose code may use it."""

    cells: np.ndarray
    users: list[Any]


class CarriedArrays:
    """Leaves training alone, which keeps counts on purpose, as of a codebook's use."""

    def __init__(self, run: Run) -> None:
        self._run = run
        # What an array holds when it is first seen, such as an epsilon, is no leftover.
        self._initial: dict[str, np.ndarray] = {}
        self._start: dict[str, _Counts] = {}
        self._carried: dict[str, _Counts] = {}
        self._carried_before: set[str] = set()
        self._batches = 0

    def before_batch(self, batch_idx: int) -> None:
        if not self._batches:
            self._start = self._find()
            for path, counts in self._start.items():
                self._initial.setdefault(path, counts.cells)
        elif batch_idx <= 1:
            # Each loader's first batch may clear it.
            self._start = {path: self._start[path] for path in self._grown()}
        self._batches += 1

    def after_batches(self) -> None:
        """Takes stock before the user's hook reads and clears anything."""
        grown = self._grown() if self._batches > 1 else {}
        self._carried = {path: now for path, now in grown.items() if self._mixes(path, now.cells)}

    def culprits(self) -> list[str]:
        """Ends the evaluation, once its scores are logged. Returns the paths that spoiled one."""
        # Once may be chance: a first batch that clears it can outdo the whole sanity check.
        found = [
            path
            for path, counts in self._carried.items()
            if path in self._carried_before and self._spoils_a_score(path, counts)
        ]
        self._carried_before = set(self._carried)
        self._start, self._carried, self._batches = {}, {}, 0
        return found

    def _find(self) -> dict[str, _Counts]:
        # Most jobs' code adds to no attribute, and then nothing is read from a device.
        kept, found = dict(kept_values(self._run)), {}
        roots = [owner for _, owner in owners(self._run)]
        for path, value in kept.items():
            if type(value) not in (Tensor, np.ndarray) or is_meant_to_last(path) or is_clock(path):
                continue
            helper_path, name = holder_and_attribute(path)
            users = [kept.get(helper_path), *roots]
            is_added_to = any(name in added_to(type(user)) for user in users)
            if is_added_to and (cells := _cells_of(value)) is not None:
                found[path] = _Counts(cells, users)
        return found

    def _grown(self) -> dict[str, _Counts]:
        """Those in which no cell has fallen since the evaluation began."""
        return {
            path: now
            for path, now in (self._find() if self._start else {}).items()
            if (old := self._start.get(path)) is not None
            and old.cells.shape == now.cells.shape == self._initial[path].shape
            and (now.cells >= old.cells).all()
        }

    def _mixes(self, path: str, now: np.ndarray) -> bool:
        """Whether a cell with leftovers grew, unlike in an array with a cell for each epoch."""
        start = self._start[path].cells
        return bool(((start > self._initial[path]) & (now > start)).any())

    def _spoils_a_score(self, path: str, counts: _Counts) -> bool:
        trainer = self._run.trainer
        loaders = loaders_in(getattr(trainer, f"{self._run.eval_split}_dataloaders"))
        # One with a row for each sample is a record, as of hard examples or an ensemble's votes.
        inner = (part.dataset for loader in loaders for part in parts_of(loader))
        is_record = len(counts.cells) in map(length, (*map(dataset_of, loaders), *inner))
        is_counter = counts.cells.sum() in map(as_number, internals.latest_scores(trainer).values())
        stage = "test" if self._run.eval_split == "test" else "validation"
        return not (is_record or is_counter) and reaches_a_log(path, counts.users, stage)


def _cells_of(array: Any) -> np.ndarray | None:
    """A copy, unless it can't hold counts."""
    if isinstance(array, Tensor) and not is_dense(array):
        return None
    if not 1 < math.prod(array.shape) <= _MOST_CELLS:
        return None
    if isinstance(array, Tensor):
        is_plain = array.dtype in _COUNTING and not (array.is_meta or array.requires_grad)
        return array.cpu().double().numpy().copy() if is_plain else None
    return array.astype(float) if array.dtype.kind in "iuf" else None
