"""Which samples go to which side of the split, to which rank, and in what order."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, distributed
from torch.utils.data import DistributedSampler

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


class EpochOrder(DistributedSampler):
    """Yields this rank's (epoch, position) keys, from an order that (seed, epoch) decides.

    It is a DistributedSampler so that Lightning doesn't wrap it in one and shuffle again. Unless
    `set_epoch` is called, as Lightning does, each pass is the next epoch.
    """

    def __init__(self, size: int, seed: int, weights: Tensor | None, trainer: Any) -> None:
        super().__init__(range(size), num_replicas=1, rank=0, seed=seed)  # type: ignore[arg-type]
        self._size = size
        self._cumulative_weights = None if weights is None else weights.cumsum(0)
        # A loader made outside a Trainer may be used in one whose processes haven't started yet.
        self._placement = None if trainer is None else placement(trainer)

    def __len__(self) -> int:
        _, ranks = self._placement or placement(None)
        return -(-self._size // ranks)

    def __iter__(self) -> Iterator[tuple[int, int]]:
        epoch, self.epoch = self.epoch, self.epoch + 1
        rank, ranks = self._placement or placement(None)
        # Ranks must take equally many steps, so the order wraps around to fill the last ones.
        places = (torch.arange(len(self)) * ranks + rank) % self._size
        for position in self._order(epoch)[places].numpy():
            yield epoch, int(position)

    def _order(self, epoch: int) -> Tensor:
        generator = keyed_generator(self.seed, "order", epoch)
        if self._cumulative_weights is None:
            return torch.randperm(self._size, generator=generator)
        # Not torch.multinomial, which stops at 2**24 samples.
        draws = torch.rand(self._size, generator=generator, dtype=torch.float64)
        total = self._cumulative_weights[-1]
        return torch.searchsorted(self._cumulative_weights, (1 - draws) * total)


class EvenBatches(DistributedSampler):
    """Yields this rank's evaluation batches, as lists of positions, without repeating a sample.

    Every rank gets equally many batches, or a collective call in a step would wait for ever.
    """

    def __init__(self, size: int, batch_size: int, rank: int, ranks: int) -> None:
        super().__init__(range(size), num_replicas=ranks, rank=rank, shuffle=False)  # type: ignore[arg-type]
        self._positions = range(rank, size, ranks)
        self._batch_size = batch_size
        self._batches = -(-self.num_samples // batch_size)

    @staticmethod
    def can_share(size: int, batch_size: int, ranks: int) -> bool:
        """Whether the rank with the fewest samples has one for each batch."""
        return size >= ranks and (batch_size > 1 or size % ranks == 0)

    def __len__(self) -> int:
        return self._batches

    def __iter__(self) -> Iterator[list[int]]:
        starts = [number * self._batch_size for number in range(self._batches)]
        # A rank that is one sample short of a last batch takes one from the batch before.
        starts[-1] = min(starts[-1], len(self._positions) - 1)
        for start, end in pairwise([*starts, len(self._positions)]):
            yield list(self._positions[start:end])
