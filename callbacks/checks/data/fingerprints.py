"""Turning a batch into one number per sample and tensor, the same in every process."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, is_dataclass
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

_MOST_COLUMNS = 1024
MOST_LEAVES = 12
_MOST_KEPT = 16384
_WEIGHTS = np.random.default_rng(0).integers(2**64, size=_MOST_COLUMNS + 1, dtype=np.uint64) | 1
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclass
class Leaf:
    """One tensor of a batch. Both arrays have a row per sample; `values` may view the batch."""

    shape: tuple[int, ...]
    values: np.ndarray
    prints: np.ndarray


class Tally:
    """Counts fingerprints. Once full it keeps the lowest, so all tallies keep the same samples."""

    def __init__(self) -> None:
        self._prints, self._counts = np.zeros(0, np.uint64), np.zeros(0, np.int32)
        self._highest = np.uint64(2**64 - 1)
        # Most tallies are never read, so counting waits until it must be done.
        self._waiting: list[np.ndarray] = []
        self._waiting_size = 0

    def add(self, prints: np.ndarray) -> None:
        self._waiting.append(prints)
        self._waiting_size += len(prints)
        if self._waiting_size > _MOST_KEPT:
            self._count()

    def counts(self, within: "Tally | None" = None) -> Counter[int]:
        """How often each fingerprint came. `within` leaves out those that it wouldn't have kept."""
        other = within or self
        self._count()
        other._count()
        kept = self._prints <= other._highest
        prints, counts = self._prints[kept].tolist(), self._counts[kept].tolist()
        return Counter(dict(zip(prints, counts, strict=True)))

    def _count(self) -> None:
        if not self._waiting:
            return
        weights = np.concatenate([self._counts, np.ones(self._waiting_size, np.int32)])
        everything = np.concatenate([self._prints, *self._waiting])
        prints, places = np.unique(everything, return_inverse=True)
        while np.count_nonzero(kept := prints <= self._highest) > _MOST_KEPT:
            self._highest //= np.uint64(2)
        self._prints = prints[kept]
        self._counts = np.bincount(places, weights)[kept].astype(np.int32)
        self._waiting, self._waiting_size = [], 0


def tables_in(batch: Any, path: str = "batch", depth: int = 4) -> Iterator[tuple[str, Tensor]]:
    """The dense tensors and numeric arrays that could have a row per sample, with their paths."""
    if isinstance(batch, np.ndarray):
        is_numeric = batch.dtype.kind in "biuf" and batch.dtype.isnative and batch.itemsize <= 8
        if is_numeric and batch.ndim and batch.size:
            yield path, torch.from_numpy(np.require(batch, requirements=["C", "W"]))
    elif isinstance(batch, Tensor):
        is_dense = batch.layout == torch.strided and not batch.is_nested
        if is_dense and not (batch.is_meta or batch.is_quantized) and batch.ndim and batch.numel():
            yield path, batch
    elif depth:
        for key, item in islice(items_of(batch), 2 * MOST_LEAVES):
            yield from tables_in(item, f"{path}[{key!r}]", depth - 1)


def texts_in(batch: Any, path: str = "batch", depth: int = 3) -> Iterator[tuple[str, np.ndarray]]:
    """A fingerprint for each entry of the lists of strings. These hold only in this process."""
    if isinstance(batch, list | tuple) and batch and all(isinstance(one, str) for one in batch):
        yield path, np.fromiter(map(hash, batch), np.int64).view(np.uint64)
    elif depth and not isinstance(batch, Tensor | np.ndarray):
        for key, item in islice(items_of(batch), 2 * MOST_LEAVES):
            yield from texts_in(item, f"{path}[{key!r}]", depth - 1)


def items_of(batch: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(batch, list | tuple):
        return enumerate(batch)
    if isinstance(batch, Mapping):
        return iter(batch.items())
    if is_dataclass(batch):
        return ((name, getattr(batch, name, None)) for name in batch.__dataclass_fields__)
    return iter(getattr(batch, "__dict__", {}).items())


def leaves_of(batch: Any) -> dict[str, Leaf]:
    return {path: leaf_of(tensor) for path, tensor in islice(tables_in(batch), MOST_LEAVES)}


def leaf_of(tensor: Tensor) -> Leaf:
    """A weighted sum of each row's bits, which padding with zeros leaves as it is."""
    rows, size = tensor, tensor.shape[0]
    if rows.is_complex():
        rows = torch.view_as_real(rows.detach().resolve_conj())
    whole = None
    if rows.numel() > size * _MOST_COLUMNS:
        rows = rows.detach().reshape(size, -1)
        # An integer sum is exact in any order, and tells sparse rows apart between the columns.
        bits = rows.contiguous().view(_INTEGERS[rows.element_size()])
        whole = bits.sum(1, dtype=bits.dtype).cpu().numpy().astype(np.uint64) * _WEIGHTS[-1]
        rows = rows[:, :: (rows.shape[1] // _MOST_COLUMNS + 1) | 1]
    if rows.dtype != torch.float32 and rows.is_floating_point():
        rows = rows.detach().float()
    values = rows.numpy(force=not rows.is_cpu or rows.requires_grad).reshape(size, -1)
    words = values.view(np.uint32) if values.dtype.kind == "f" else values
    prints = words.astype(np.uint64).dot(_WEIGHTS[: words.shape[1]])
    return Leaf(tuple(tensor.shape[1:]), values, prints if whole is None else prints + whole)


def input_path(leaves: dict[str, Leaf]) -> str:
    """The widest tensor that differs between samples is taken for the input."""

    def rank(path: str) -> tuple[bool, bool, int, bool]:
        leaf = leaves[path]
        width = leaf.values.shape[1]
        varies = len(leaf.prints) == 1 or len(set(leaf.prints.tolist())) > 1
        return varies and width > 1, "mask" not in path, width, leaf.values.dtype.kind == "f"

    return max(leaves, key=rank)


def is_continuous(rows: np.ndarray) -> bool:
    return rows.dtype.kind == "f" and bool((rows != rows.round()).any())


def has_many_possible_values(rows: np.ndarray) -> bool:
    """Whether two samples like these would almost never be equal by chance."""
    rows = np.stack(list({row.tobytes(): row for row in rows[:32]}.values()))
    pairs = len(rows) * (len(rows) - 1)
    if len(rows) < 4:
        return False
    agreement = ((rows[:, None] == rows[None]).sum((0, 1)) - len(rows)) / pairs
    rarest = 2.0**-24 if is_continuous(rows) else 1 / pairs
    return bool(-np.log2(np.maximum(agreement, rarest)).sum() >= 32)


def is_formulaic(rows: np.ndarray) -> bool:
    """Whether different rows share their pieces, as counts, cycles and templates do."""
    distinct = np.unique(rows[:32, :128].astype(np.float64), axis=0)
    steps = np.diff(distinct, axis=1)
    if steps.shape[1] < 3:
        return True
    pieces = np.lib.stride_tricks.sliding_window_view(steps, 3, axis=1).reshape(-1, 3)
    pieces = pieces[pieces.any(axis=1)]
    return len(np.unique(pieces, axis=0)) <= 0.9 * len(pieces)


def is_irregular(prints: np.ndarray) -> bool:
    """Whether a sequence is too erratic to recur by chance, unlike a count, a cycle or runs."""
    steps = np.diff(prints[:128])
    if np.count_nonzero(steps) < 12 or max(Counter(steps.tolist()).values()) > 0.75 * len(steps):
        return False
    return not any((steps[p:] == steps[:-p]).all() for p in range(1, len(steps) * 2 // 3))


def begin_alike(first: np.ndarray, second: np.ndarray) -> bool:
    """Whether two sequences agree as far as both go, and not by chance."""
    size = min(len(first), len(second))
    return np.array_equal(first[:size], second[:size]) and is_irregular(first[:size])
