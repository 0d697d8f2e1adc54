"""What a loader's attributes show, without reading a sample or advancing a sampler."""

from collections.abc import Hashable
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch.utils.data import (
    BatchSampler,
    ConcatDataset,
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    Subset,
    SubsetRandomSampler,
    TensorDataset,
    WeightedRandomSampler,
)

from lit_guide.callbacks._guard.nests import is_dense
from lit_guide.callbacks._support import internals
from lit_guide.callbacks._support.searching import copy_of_vars, glance, is_of, starts_with
from lit_guide.callbacks.checks.data.fingerprints import (
    Leaf,
    has_many_possible_values,
    leaf_of,
    tables_in,
)

_MOST_CLASSES = 32
_MOST_INDICES = 2**21
_MOST_STORED_VALUES = 2**21
_MOST_STORED_ROWS = 2**16


@dataclass(frozen=True)
class Part:
    """The samples that a loader takes from one innermost dataset."""

    dataset: Any
    indices: np.ndarray


def dataset_of(loader: Any) -> Any:
    return loader.dataset if isinstance(loader, DataLoader) else loader


def name_of(loader: Any) -> str:
    dataset = dataset_of(loader)
    while isinstance(dataset, Subset):
        dataset = dataset.dataset
    return type(dataset).__name__


def workers_of(loader: Any) -> int:
    return loader.num_workers if isinstance(loader, DataLoader) else 0


def is_stream(loader: Any) -> bool:
    return not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset)


def has_transfer_hook(module: Any) -> bool:
    """Whether the user's code runs on each batch between the loader and the step."""
    owners = [owner for owner in (module, module.trainer.datamodule) if owner is not None]
    names = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")
    hooks = (getattr(owner, name) for owner in owners for name in names)
    return not all(getattr(hook, "__module__", "").endswith("core.hooks") for hook in hooks)


def length(sized: Any) -> int | None:
    try:
        return len(sized)
    except (TypeError, NotImplementedError):
        return None


def sampler_of(loader: Any) -> Any:
    """What decides the order: the sampler, a batch sampler of the user's, or None for a stream."""
    if is_stream(loader):
        return None
    sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    return sampler.sampler if type(sampler) is BatchSampler else sampler


def is_in_order(sampler: Any) -> bool:
    kind = type(sampler)
    return kind is SequentialSampler or (kind is DistributedSampler and not sampler.shuffle)


def is_permutation(sampler: Any) -> bool:
    if type(sampler) is RandomSampler:
        return not sampler.replacement and len(sampler) == len(sampler.data_source)
    kind = type(sampler)
    return kind is SubsetRandomSampler or (kind is DistributedSampler and sampler.shuffle)


def parts_of(loader: Any) -> list[Part]:
    """Follows samplers, Subsets, concatenations and wrappers. Empty where they can't be told."""
    sampler = internals.users_sampler(sampler_of(loader))
    size = None if sampler is None else length(loader.dataset)
    if not size or size > _MOST_INDICES:
        return []
    chosen = sampler.indices if type(sampler) is SubsetRandomSampler else sampler
    if (indices := _as_indices(chosen)) is not None:
        return _follow(loader.dataset, indices)
    if type(sampler) is WeightedRandomSampler:
        return _follow(loader.dataset, sampler.weights.nonzero().flatten().cpu().numpy())
    is_whole = type(sampler) in (SequentialSampler, RandomSampler, DistributedSampler)
    return _follow(loader.dataset, np.arange(size)) if is_whole else []


def _as_indices(value: Any) -> np.ndarray | None:
    if isinstance(value, torch.Tensor):
        value = value.numpy(force=True)
    if not isinstance(value, list | tuple | range | np.ndarray) or not length(value):
        return None
    if len(value) > _MOST_INDICES or not starts_with(value, int | np.integer):
        return None
    indices = np.asarray(value)
    return indices.astype(np.int64, copy=False) if indices.dtype.kind in "iu" else None


def _follow(dataset: Any, indices: np.ndarray, depth: int = 8) -> list[Part]:
    size = length(dataset)
    if not size or not depth or not len(indices) or indices.max() >= size:
        return []
    indices = indices % size
    if type(dataset) is ConcatDataset:
        ends = dataset.cumulative_sizes
        return [
            part
            for inner, start, end in zip(dataset.datasets, [0, *ends], ends, strict=False)
            for part in _follow(inner, indices[(start <= indices) & (indices < end)] - start)
        ]
    held = copy_of_vars(dataset)
    inner = [value for value in held.values() if is_of(value, Dataset)]
    if len(inner) == 1 or isinstance(dataset, Subset):
        source = held.get("dataset", inner[0] if inner else None)
        chosen = _as_indices(held.get("indices"))
        if chosen is not None and len(chosen) == size:
            return _follow(source, chosen[indices], depth - 1)
        if length(source) == size and not isinstance(dataset, Subset):
            return _follow(source, indices, depth - 1)
    return [Part(dataset, indices)]


def stored_arrays(dataset: Any) -> dict[str, Any]:
    """The arrays in memory that have one row per sample. A stream's length may be unknown."""
    held = copy_of_vars(dataset)
    if isinstance(dataset, TensorDataset):
        held = {f"tensors[{number}]": tensor for number, tensor in enumerate(dataset.tensors)}
    size = length(dataset)
    return {
        name: value
        for name, value in held.items()
        if type(value) in (torch.Tensor, np.ndarray) and value.ndim and size in (None, len(value))
    }


def stored_inputs(dataset: Any) -> Any:
    """The array that the inputs come from, if there is no doubt which."""
    tables = [array for array in stored_arrays(dataset).values() if array.ndim > 1]
    if len(tables) < 2 or type(dataset) is TensorDataset:
        return tables[0] if tables else None
    # Beside anything but masks, the widest table may be a calendar or a mesh that samples share.
    if not all(_is_a_picture(table) for table in tables):
        return None
    images = [table for table in tables if _levels(table) > _MOST_CLASSES]
    if len(images) != 1:
        return None
    fit = all(set(table.shape) <= {1, *images[0].shape} for table in tables)
    return images[0] if fit else None


def _can_be_sliced(table: Any) -> bool:
    return isinstance(table, np.ndarray) or is_dense(table)


def _is_a_picture(table: Any) -> bool:
    return _can_be_sliced(table) and sum(size > 1 for size in table.shape[1:]) > 1


def _levels(table: Any) -> int:
    first = next(tables_in(table[:4]), None)
    return len(np.unique(leaf_of(first[1]).values)) if first else 0


def stored_rows(dataset: Any, indices: np.ndarray | None = None) -> Leaf | None:
    """Fingerprints of the inputs as they are before any transform, unless there are too many."""
    table = stored_inputs(dataset)
    if table is None:
        return None
    rows = len(table if indices is None else indices)
    if rows > _MOST_STORED_ROWS or rows * np.prod(table.shape[1:]) > _MOST_STORED_VALUES:
        return None
    # Reading an array may copy it, so one row shows whether it can be read.
    if not _can_be_sliced(table) or not list(tables_in(table[:1])):
        return None
    return leaf_of(next(tables_in(table if indices is None else table[indices]))[1])


def rows_behind(loader: Any) -> Leaf | None:
    """The stored inputs of a dataset or stream, or of the TensorDataset that it holds."""
    dataset = dataset_of(loader)
    inner = [value for value in copy_of_vars(dataset).values() if is_of(value, TensorDataset)]
    return stored_rows(inner[0] if inner else dataset)


def source_of(dataset: Any) -> Hashable:
    """Equal for datasets that were built from the same files or array, whatever their transform."""
    size, held = len(dataset), copy_of_vars(dataset)
    places = np.arange(0, size, size // 12 + 1)
    # Equal file names may lie in different folders.
    settings = tuple(str(value) for value in held.values() if is_of(value, str | PurePath))
    rows = stored_rows(dataset, places)
    if rows is not None and has_many_possible_values(rows.values):
        return size, settings, rows.prints.tobytes()
    for value in held.values():
        if type(value) is list and len(value) == size:
            entries = glance(value[place] for place in places)
            names = [entry[0] if type(entry) is tuple and entry else entry for entry in entries]
            files = {str(name) for name in names if isinstance(name, str | PurePath)}
            if len(files) == len(places) and all("." in file for file in files):
                return size, settings, frozenset(files)
    return id(dataset)


def stored_digest(loader: Any) -> int | None:
    """Equal for loaders that take the same rows from equal arrays."""
    rows = [stored_rows(part.dataset, part.indices[:256]) for part in parts_of(loader)[:8]]
    known = tuple(tuple(leaf.prints.tolist()) for leaf in rows if leaf is not None)
    return hash(known) if known else None
