"""Turns batches of predictions into one row per sample."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor


def join_in_order(batches: Sequence[Any], indices: Sequence[Sequence[int]]) -> Any:
    """Joins the batches field by field, and sorts the rows by their samples' indices.

    Args:
        batches: What `predict_step` returned.
        indices: Each batch's samples. Empty for a stream, whose rows stay as they came.
    """
    places = [index for batch in indices for index in batch]
    sizes = [len(batch) for batch in indices] if places else None
    joined = _joined(list(batches), sizes)
    order = sorted(range(len(places)), key=places.__getitem__)
    return joined if order == list(range(len(places))) else _reordered(joined, order)


def _joined(batches: list[Any], sizes: list[int] | None) -> Any:
    """What doesn't join stays a list of batches."""
    first = batches[0] if batches else None
    if isinstance(first, np.ndarray) and first.dtype.kind in "biufc":
        # As tensors, because `torch.load` refuses arrays.
        return _joined([torch.tensor(batch.copy()) for batch in batches], sizes)
    if isinstance(first, Mapping):
        return {key: _joined([batch[key] for batch in batches], sizes) for key in first}
    if isinstance(first, tuple | list):
        if _holds_fields(batches, sizes):
            return tuple(_joined(list(field), sizes) for field in zip(*batches, strict=True))
        return [item for batch in batches for item in batch]
    if isinstance(first, Tensor) and first.ndim > 0:
        if all(batch.shape[1:] == first.shape[1:] for batch in batches):
            return torch.cat(batches)
        # Padded to different lengths: one tensor per sample.
        return [row.clone() for batch in batches for row in batch]
    return batches


def _holds_fields(batches: list[Any], sizes: list[int] | None) -> bool:
    """Whether the items are fields, as in (names, scores), or samples, as in ("a", "b")."""
    if len({len(batch) for batch in batches}) > 1:
        return False
    if sizes is None:
        return isinstance(batches[0], tuple) and any(_length(item) for item in batches[0])
    return any(
        len(batch) != size or all(_length(item) == size for item in batch)
        for batch, size in zip(batches, sizes, strict=True)
    )


def _length(item: Any) -> int | None:
    has_rows = isinstance(item, tuple | list) or getattr(item, "ndim", 0) > 0
    return len(item) if has_rows else None


def _reordered(joined: Any, order: list[int]) -> Any:
    if isinstance(joined, dict):
        return {key: _reordered(field, order) for key, field in joined.items()}
    if isinstance(joined, tuple):
        return tuple(_reordered(field, order) for field in joined)
    if len(joined) != len(order):
        return joined
    return joined[order] if isinstance(joined, Tensor) else [joined[place] for place in order]
