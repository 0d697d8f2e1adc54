"""Fingerprints of a loader's inputs as they lie in memory, which is before any augmentation."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import TensorDataset

from lit_guide.callbacks._guard.nests import is_dense
from lit_guide.callbacks._support.searching import copy_of_vars, glance, is_of
from lit_guide.callbacks.checks.data import structure
from lit_guide.callbacks.checks.data.batches import Pass
from lit_guide.callbacks.checks.data.fingerprints import Leaf, items_of, leaf_of, tables_in

_MOST_PARTS = 8
_MOST_BYTES = 2**29
_MOST_ROWS = 2**16
_VALUES_AT_ONCE = 2**20
_SPECIMEN_ROWS = 32
_NUMBERS = (int, float, np.number)


class Originals(NamedTuple):
    """A fingerprint for each sample, and some values of the first."""

    prints: np.ndarray
    specimen: np.ndarray


def originals_of(reading: Pass) -> Originals | None:
    prints, rows = [], list[np.ndarray]()
    for leaf in _leaves(reading):
        prints.append(leaf.prints)
        if not rows or len(rows[0]) == leaf.values.shape[1]:
            rows += list(leaf.values[: _SPECIMEN_ROWS - len(rows)].copy())
    return Originals(np.concatenate(prints), np.stack(rows)) if rows else None


def _leaves(reading: Pass) -> Iterator[Leaf]:
    parts = structure.parts_of(reading.loader)[:_MOST_PARTS]
    samples = sum(len(part.indices) for part in parts)
    for part in parts:
        if (small := structure.stored_rows(part.dataset, part.indices)) is not None:
            yield small
        # Loaders may be made anew in every epoch, and a long read is only worth it once.
        elif reading.number == 0 and samples <= _MOST_ROWS:
            yield from _in_pieces(part, reading, _MOST_BYTES // samples)


def _in_pieces(part: structure.Part, reading: Pass, most_bytes_each: int) -> Iterator[Leaf]:
    """Reads a large array, or a list."""
    store = _only_store(part.dataset)
    first = None if store is None else _input_in(store[part.indices[0]])
    if first is None or not 0 < first.nbytes <= most_bytes_each:
        return
    # Splits may share a series or a scene, if each is handed another piece of it.
    width = math.prod(first.shape)
    if {math.prod(shape) for shape, _ in reading.forms.get(reading.input, ())} != {width}:
        return
    step = max(1, _VALUES_AT_ONCE // width)
    for start in range(0, len(part.indices), step):
        indices = part.indices[start : start + step]
        rows = _stacked(store, indices, first) if type(store) is list else store[indices]
        yield from (leaf_of(table) for _, table in tables_in(rows))


def _only_store(dataset: Any) -> Any:
    """What holds the inputs, unless they could also come from something else, such as files."""
    if type(dataset) is list:
        return dataset
    size = len(dataset)
    held = dataset.tensors if isinstance(dataset, TensorDataset) else copy_of_vars(dataset).values()
    columns = [value for value in held if _may_be_a_column(value, size)]
    stores = [column for column in columns if not _holds_numbers(column)]
    # A second column of numbers may be an input too, such as the id of a question.
    if len(stores) != 1 or len(columns) > 2:
        return None
    (store,) = stores
    return store if (type(store) is list or _is_an_array(store)) and len(store) == size else None


def _may_be_a_column(value: Any, size: int) -> bool:
    if is_of(value, (np.ndarray, Tensor)):
        return bool(value.ndim) and len(value) >= size
    if type(value) in (list, tuple, dict, range):
        return len(value) >= size
    # Another dataset, a data frame or an open file, whose length may take work to find.
    return hasattr(type(value), "__getitem__") and not (is_of(value, str) or callable(value))


def _holds_numbers(column: Any) -> bool:
    is_readable = type(column) in (list, tuple, range) or _is_an_array(column)
    return is_readable and all(map(_is_a_number, glance(column[:1])))


def _input_in(entry: Any) -> Any:
    """The array that the entry is, or that it holds beside a label at most."""
    is_record = type(entry) in (tuple, list, dict) and len(entry) <= 2
    fields = [field for _, field in glance(items_of(entry))] if is_record else [entry]
    inputs = [field for field in fields if not _is_a_number(field)]
    return inputs[0] if len(inputs) == 1 and _is_an_array(inputs[0]) else None


def _stacked(entries: list[Any], indices: np.ndarray, first: Any) -> Any:
    """The inputs at these places that are like the first."""
    found = map(_input_in, glance(entries[index] for index in indices.tolist()))
    rows = [row for row in found if row is not None and _form(row) == _form(first)]
    if not rows:
        return None
    with torch.no_grad():
        return torch.stack(rows) if isinstance(first, Tensor) else np.stack(rows)


def _form(array: Any) -> tuple[Any, ...]:
    return type(array), array.shape, array.dtype, getattr(array, "device", None)


def _is_an_array(value: Any) -> bool:
    return type(value) is np.ndarray or (type(value) is Tensor and is_dense(value))


def _is_a_number(value: Any) -> bool:
    return is_of(value, _NUMBERS) or (_is_an_array(value) and math.prod(value.shape) == 1)
