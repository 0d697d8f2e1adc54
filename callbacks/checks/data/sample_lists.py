"""Batches that keep their samples in lists, as object detection does, read as if stacked."""

from collections.abc import Iterator
from itertools import islice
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
_DEEPEST = 3


def sample_lists(first_batch: Any, loader: Any) -> dict[str, int]:
    """The paths of the lists that have an entry for each sample, with their lengths."""
    if not isinstance(loader, DataLoader) or loader.collate_fn is default_collate:
        return {}
    size = getattr(loader.batch_sampler, "batch_size", None)
    if not isinstance(size, int):
        return {}
    size = min(size, length(loader.dataset) or size)
    return dict.fromkeys(_lists_in(first_batch, "batch", size, _DEEPEST), size)


def leaves_around(batch: Any, lists: dict[str, int]) -> dict[str, Leaf]:
    """Like `leaves_of`. A list's leaves have the paths that they have in its first entry."""
    return dict(islice(_leaves(batch, "batch", lists), MOST_LEAVES))


def _lists_in(value: Any, path: str, size: int, depth: int) -> Iterator[str]:
    # Queries and their several documents each are two fields, though only one has `size` rows.
    if _lists_samples(value, size) and not (
        depth == _DEEPEST and any(_rows_in(entry) == {size} for entry in value)
    ):
        yield path
    elif depth and not isinstance(value, _ARRAYS):
        for key, item in islice(items_of(value), MOST_LEAVES):
            yield from _lists_in(item, f"{path}[{key!r}]", size, depth - 1)


def _lists_samples(value: Any, size: int) -> bool:
    if not isinstance(value, list | tuple) or len(value) != size:
        return False
    # With two samples in a batch, the pair of its inputs and targets is as long as they are.
    if len({_build(entry) for entry in value}) > 1 or _lists_samples(value[0], size):
        return False
    # So may be a list of views or time steps, each of which holds the whole batch.
    rows = _rows_in(value)
    return rows != {size} and bool(rows or _is_number(value[0]))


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


def _leaves(value: Any, path: str, lists: dict[str, int]) -> Iterator[tuple[str, Leaf]]:
    if path in lists and isinstance(value, list | tuple) and value:
        yield from _stacked(value, path)
    elif any(inner.startswith(f"{path}[") for inner in lists) and not isinstance(value, _ARRAYS):
        for key, item in islice(items_of(value), MOST_LEAVES):
            yield from _leaves(item, f"{path}[{key!r}]", lists)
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
