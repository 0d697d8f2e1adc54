"""Which axis of a call's input holds the samples, going by the loader and its batch."""

from typing import Any

from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence
from torch.utils.data import DataLoader, default_collate

from lit_guide.callbacks._guard.attributes import held_by
from lit_guide.callbacks._guard.nests import is_dense, named_tensors, storage_of
from lit_guide.callbacks._support.searching import is_tensor
from lit_guide.callbacks.checks.data.structure import has_transfer_hook
from lit_guide.callbacks.checks.loss.calls import Call
from lit_guide.callbacks.checks.loss.sample_swap import Experiment


def readings(root: nn.Module, call: Call, batch: Any, loaders: Any) -> list[Experiment]:
    """An experiment for each axis that may hold the samples, the likeliest first.

    There is none if the input isn't a batch of separate samples, or if that is unclear.
    """
    loaders = _flatten(loaders)
    inputs = list(named_tensors((call.args, call.kwargs)).values())
    if not inputs or not all(map(is_dense, inputs)):
        return []
    if any(isinstance(argument, PackedSequence) for argument in call.args):
        return []
    fields = [field for field in named_tensors(batch).values() if is_dense(field) and field.ndim]
    sizes = {getattr(getattr(one, "batch_sampler", None), "batch_size", None) for one in loaders}
    is_stacked = len({len(field) for field in fields}) == 1 and stacks_samples(root, loaders)
    if is_stacked:
        sizes = {len(field) for field in fields}
    else:
        sizes &= {length for field in fields for length in field.shape[:2]}
    first = next((tensor for tensor in inputs if tensor.ndim > 1), inputs[0])
    # The last axis of floats holds features.
    leading = first.shape[: 2 if first.ndim > 2 or not first.is_floating_point() else 1]
    axis = next((a for a, length in enumerate(leading) if length in sizes and length > 1), None)
    if axis is None or _has_edges(call.module, inputs, first, size := first.shape[axis]):
        return []
    # Another input may be shared by all samples, and as long as the batch by chance.
    own = [t for t in inputs if t is first or any(_is_same(t, field) for field in fields)]
    swapped = frozenset(map(id, own))
    likeliest = Experiment(root, call, swapped, size, axis)
    is_field = any(_is_same(first, field) for field in fields)
    # A module that is called once for each sample has no batch axis.
    if not is_field and call.count == size:
        return []
    if first.ndim < 2 or (is_stacked and axis == 0 and (is_field or call.keeps_layout)):
        return [likeliest]
    # The length that matched may be that of time, beside a short last batch or several views.
    other = first.shape[1 - axis]
    is_rival = other == size or (axis == 1 and other % size == 0)
    if is_rival or (not is_stacked and other in _last_batch_sizes(loaders, size)):
        return [likeliest, Experiment(root, call, swapped, other, 1 - axis)]
    return [likeliest]


def stacks_samples(root: Any, loaders: Any) -> bool:
    """Whether batches arrive as torch stacked them, which is with the samples first."""
    return not has_transfer_hook(root) and all(map(_stacks, _flatten(loaders)))


def _stacks(loader: Any) -> bool:
    if type(loader) is DataLoader:
        return loader.collate_fn is default_collate
    # GuideDataModule's loaders say so themselves.
    return getattr(loader, "stacks_samples", False)


def _last_batch_sizes(loaders: list[Any], size: int) -> set[int]:
    # Ranks divide the samples, so the sampler knows better than the dataset.
    samplers = [getattr(loader, "sampler", None) for loader in loaders]
    return {len(one) % size for one in samplers if one is not None and hasattr(one, "__len__")}


def _flatten(loaders: Any) -> list[Any]:
    loaders = getattr(loaders, "flattened", loaders)
    if isinstance(loaders, dict):
        loaders = list(loaders.values())
    # A long list is a list of batches.
    if isinstance(loaders, list | tuple) and len(loaders) < 32:
        return [loader for part in loaders for loader in _flatten(part)]
    return [loaders]


def _is_same(tensor: Tensor, field: Tensor) -> bool:
    return storage_of(tensor) == storage_of(field) and tensor.stride() == field.stride()


def _has_edges(module: nn.Module, inputs: list[Tensor], features: Tensor, size: int) -> bool:
    """Whether an adjacency matrix or a list of edges ties the samples together."""
    # With time-first or batch-first sequences as long as the batch, a square is a mask.
    is_sequence = features.shape[:2] == (size, size) and (
        features.ndim > 2 or not features.is_floating_point()
    )
    for tensor in (*inputs, *held_by(module)):
        if not is_tensor(tensor) or tensor is features:
            continue
        if tensor.is_nested or nn.parameter.is_lazy(tensor):
            continue
        if not is_dense(tensor) or (tensor.shape == (size, size) and not is_sequence):
            return True
        is_index = not tensor.is_floating_point() and tensor.ndim == 2 and size > 2
        if is_index and 2 in tensor.shape and tensor.shape != (size, 2):
            return True
    return False
