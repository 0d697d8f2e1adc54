"""Which samples go to which side of the split, and in what order."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, distributed

from lit_guide.callbacks._support.errors import InputError
from lit_guide.seeding import keyed_generator


def split_indices(size: int, val_fraction: float, split_seed: int) -> tuple[Any, Any]:
    """Returns the indices for training and for validation, each in ascending order."""
    if size < 2:
        raise InputError(
            "The training dataset has one sample, which can't be split for validation. "
            "Pass val=, or val_fraction=0."
        )
    held_out = min(max(round(size * val_fraction), 1), size - 1)
    order = torch.randperm(size, generator=torch.Generator().manual_seed(split_seed))
    # Arrays, because every forked worker would end up with its own copy of a list.
    return order[held_out:].sort().values.numpy(), order[:held_out].sort().values.numpy()


def checked_weights(weights: Any) -> Tensor:
    try:
        values = torch.as_tensor(weights, dtype=torch.float64, device="cpu")
    except (TypeError, ValueError, RuntimeError):
        values = torch.empty(())
    if values.ndim != 1 or not (values.isfinite() & (values >= 0)).all() or not values.any():
        raise InputError(
            "sample_weights is not valid. Give one finite number of at least 0 per training "
            "sample, and not only zeros."
        )
    return values


def weights_of(weights: Tensor | None, size: int, indices: Sequence[int]) -> Tensor | None:
    """The weights of the samples that the split left for training."""
    if weights is None:
        return None
    if len(weights) != size:
        raise InputError(
            f"sample_weights has {len(weights)} values, and the training dataset {size} samples. "
            "Give one per sample, counted before the validation split."
        )
    return checked_weights(weights[torch.as_tensor(indices)])


def placement(trainer: Any) -> tuple[int, int]:
    """Returns this process's rank and the number of processes that share the data."""
    if trainer is not None:
        shared = trainer.distributed_sampler_kwargs or {}
        return shared.get("rank", 0), shared.get("num_replicas", 1)
    if distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return 0, 1


def epoch_order(size: int, seed: int, epoch: int, cumulative_weights: Tensor | None) -> Tensor:
    """The positions of an epoch's samples, for all ranks together."""
    generator = keyed_generator(seed, "order", epoch)
    if cumulative_weights is None:
        return torch.randperm(size, generator=generator)
    # Not torch.multinomial, which stops at 2**24 samples.
    draws = torch.rand(size, generator=generator, dtype=torch.float64)
    return torch.searchsorted(cumulative_weights, (1 - draws) * cumulative_weights[-1])
