"""Batches that keep their samples in lists, as object detection does, read as if stacked."""

from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, default_collate

from lit_guide.callbacks.checks.data.fingerprints import (
    MOST_LEAVES,
    Leaf,
    items_of,
    leaf_of,
    tables_in,
)
from lit_guide.callbacks.checks.data.structure import length

_ARRAYS = (Tensor, np.ndarray)
_PLAIN = (*_ARRAYS, int, float, np.number, str, PurePath, list, tuple, Mapping, type(None))
_DEEPEST = 3
_MOST_ITEMS = 2 * MOST_LEAVES
_MOST_FIELDS = 4


def sample_lists(first_batch: Any, loader: Any) -> list[str]:
    """The paths of the lists that have an entry for each sample. Empty where that is in doubt."""
    lists, size = lists_of_batch_size(first_batch, loader), _full_size(loader)
    if not lists or ("batch" in lists and _may_be_fields(first_batch)):
        return []
    # Beside inputs that can't be read, such as PIL images, the targets would be taken for them.
    if any(_is_unreadable(entries[0]) for entries in lists.values()):
        return []
    # So they would after paths or texts, unless the batch holds an image.
    has_an_image = any(table.ndim > 2 for _, table in tables_in(first_batch))
    if not (has_an_image or _begins_with_an_array(first_batch)):
        return []
    # A list of views or time steps has the whole batch in each entry.
    paths = [path for path, entries in lists.items() if _rows_in(entries) not in ({size}, set())]
    # Beside a stacked input, a list of numbers may be its lengths, which would pass for labels.
    if is_inside(next(tables_in(first_batch), ("",))[0], paths):
        paths += [path for path, entries in lists.items() if _is_number(entries[0])]
    return paths


def lists_of_batch_size(first_batch: Any, loader: Any) -> dict[str, Any]:
    """Every list that could have an entry for each sample, by its path."""
    size = _full_size(loader)
    return dict(_lists_in(first_batch, "batch", size, _DEEPEST)) if size else {}


def leaves_around(batch: Any, lists: list[str], with_lists: bool = True) -> dict[str, Leaf]:
    """Like `leaves_of`. A list's leaves have the paths that they have in its first entry."""
    return dict(islice(_leaves(batch, "batch", lists, with_lists), MOST_LEAVES))


def is_inside(path: str, lists: list[str]) -> bool:
    return any(path == outer or path.startswith(f"{outer}[") for outer in lists)


def _full_size(loader: Any) -> int | None:
    """The size of the first batch, where a collate function of the user's makes it."""
    if not isinstance(loader, DataLoader) or loader.collate_fn is default_collate:
        return None
    size = getattr(loader.batch_sampler, "batch_size", None)
    return min(size, length(loader.dataset) or size) if isinstance(size, int) else None


def _lists_in(value: Any, path: str, size: int, depth: int) -> Iterator[tuple[str, Any]]:
    if _is_list_of(size, value):
        yield path, value
    elif depth and not isinstance(value, _ARRAYS):
        for key, item in islice(items_of(value), _MOST_ITEMS):
            yield from _lists_in(item, f"{path}[{key!r}]", size, depth - 1)


def _is_list_of(size: int, value: Any) -> bool:
    is_as_long = isinstance(value, list | tuple) and len(value) == size
    return is_as_long and len({_build(entry) for entry in value}) == 1


def _may_be_fields(batch: Any) -> bool:
    """In a small batch, a tuple of inputs and targets is as long as a list of the samples."""
    size = len(batch)
    return size <= _MOST_FIELDS and any(
        isinstance(entry, _ARRAYS) or _is_list_of(size, entry) or _rows_in(entry) == {size}
        for entry in batch
    )


def _is_unreadable(entry: Any) -> bool:
    parts = [part for _, part in islice(items_of(entry), _MOST_ITEMS)]
    return any(not (isinstance(one, _PLAIN) or _rows_in(one)) for one in (entry, *parts))


def _begins_with_an_array(value: Any) -> bool:
    for _ in range(_DEEPEST + 1):
        if not isinstance(value, _ARRAYS):
            _, value = next(items_of(value), (None, None))
    return isinstance(value, _ARRAYS)


def _rows_in(value: Any) -> set[int]:
    return {len(table) for _, table in tables_in(value)}


def _build(value: Any, depth: int = 1) -> Any:
    """What the samples of a dataset have in common, whatever their sizes."""
    if isinstance(value, _ARRAYS):
        return value.ndim, value.dtype
    parts = islice(items_of(value), MOST_LEAVES) if depth else ()
    return type(value), frozenset(_build(part, depth - 1) for _, part in parts)


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float | np.number) or (
        isinstance(value, Tensor) and not value.ndim
    )


def _leaves(
    value: Any, path: str, lists: list[str], with_lists: bool
) -> Iterator[tuple[str, Leaf]]:
    if path in lists and isinstance(value, list | tuple):
        if value and with_lists:
            yield from _stacked(value, path)
    elif any(is_inside(inner, [path]) for inner in lists) and not isinstance(value, _ARRAYS):
        for key, item in islice(items_of(value), _MOST_ITEMS):
            yield from _leaves(item, f"{path}[{key!r}]", lists, with_lists)
    else:
        yield from ((inner, leaf_of(table)) for inner, table in tables_in(value, path))


def _stacked(entries: Any, path: str) -> Iterator[tuple[str, Leaf]]:
    if all(map(_is_number, entries)):
        numbers = np.array([e.item() if isinstance(e, Tensor) else e for e in entries])
        yield from ((path, leaf_of(table)) for _, table in tables_in(numbers))
        return
    samples = [dict(islice(tables_in(entry, f"{path}[0]"), MOST_LEAVES)) for entry in entries]
    for inner, example in {p: table for sample in samples for p, table in sample.items()}.items():
        # An image may have no boxes.
        blank = torch.zeros((1,) * example.ndim, dtype=example.dtype, device="cpu")
        yield inner, _joined([leaf_of(sample.get(inner, blank)[None]) for sample in samples])


def _joined(rows: list[Leaf]) -> Leaf:
    """An axis on which they differ has the length 0, and values are cut to the shortest."""
    axes = zip(*(row.shape for row in rows), strict=False)
    shape = tuple(sizes[0] if len(set(sizes)) == 1 else 0 for sizes in axes)
    width = min(row.values.shape[1] for row in rows)
    values = np.concatenate([row.values[:, :width] for row in rows])
    return Leaf(shape, values, np.concatenate([row.prints for row in rows]))
