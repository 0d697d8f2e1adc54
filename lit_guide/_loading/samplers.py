"""Shares samples among ranks without repeating one.

Each is a DistributedSampler, so that Lightning doesn't wrap it in one and pad or shuffle again.
Ranks must run equally many batches, or a collective call would wait for ever. A rank that has run
out gets a filler batch, which GuideModule does not count. The sampler's `filler` is its number.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DistributedSampler

from lit_guide._loading.order import epoch_order, placement
from lit_guide._practices.accumulation import can_weight


def filler_of(loader: Any) -> int | None:
    """The number of the loader's batch that only keeps this rank in step, if there is one."""
    # For prediction, Lightning moves the sampler into a batch sampler.
    sampler = getattr(getattr(loader, "batch_sampler", None) or loader, "sampler", None)
    return sampler.filler if isinstance(sampler, EpochOrder | EvenBatches | BatchTurns) else None


class EpochOrder(DistributedSampler):
    """Yields this rank's (epoch, position) keys, from an order that (seed, epoch) decides.

    The ranks' batches of one step are together the batch that one process would get with their
    sizes added up. Unless `set_epoch` is called, as Lightning does, each pass is the next epoch.
    """

    def __init__(
        self,
        size: int,
        seed: int,
        weights: Tensor | None,
        batch_size: int,
        drop_last: bool,
        trainer: Any,
    ) -> None:
        super().__init__(range(size), num_replicas=1, rank=0, seed=seed)  # type: ignore[arg-type]
        self.size, self.batch_size, self.drop_last = size, batch_size, drop_last
        # The next pass leaves out this many of its first batches.
        self.skipped_batches = 0
        self._cumulative_weights = None if weights is None else weights.cumsum(0)
        # A loader made outside a Trainer may be used in one whose processes haven't started yet.
        self._placement = None if trainer is None else placement(trainer)
        module = getattr(trainer, "lightning_module", None)
        self._may_fill = hasattr(module, "_guide") and can_weight(trainer, module)  # type: ignore[arg-type]

    @property
    def ranks(self) -> int:
        return (self._placement or placement(None))[1]

    @property
    def filler(self) -> int | None:
        whole_steps, _, is_filler = self._last_batch()
        return whole_steps if is_filler else None

    def __len__(self) -> int:
        whole_steps, places, _ = self._last_batch()
        return whole_steps * self.batch_size + len(places)

    def __iter__(self) -> Iterator[tuple[int, int]]:
        epoch, self.epoch = self.epoch, self.epoch + 1
        skipped, self.skipped_batches = self.skipped_batches * self.batch_size, 0
        # In pieces, because a list of all positions would cost 36 bytes a sample.
        for piece in self._positions(epoch)[skipped:].split(4096):
            for position in piece.tolist():
                yield epoch, position

    def _positions(self, epoch: int) -> Tensor:
        rank, ranks = self._placement or placement(None)
        whole_steps, last, _ = self._last_batch()
        order = epoch_order(self.size, self.seed, epoch, self._cumulative_weights)
        whole = order[: whole_steps * self.batch_size * ranks][rank::ranks]
        positions = torch.cat([whole, order[[place % self.size for place in last]]])
        return positions.int() if self.size < 2**31 else positions

    def _last_batch(self) -> tuple[int, range, bool]:
        """The number of whole steps, this rank's places after them, and whether those only fill."""
        rank, ranks = self._placement or placement(None)
        whole_steps, rest = divmod(self.size, self.batch_size * ranks)
        start = self.size - rest
        if self.drop_last or not rest:
            return whole_steps, range(0), False
        if not self._may_fill:
            # Nothing would weigh the ranks' losses, so the order wraps around to even them out.
            return whole_steps, range(start + rank, self.size + -rest % ranks, ranks), False
        # BatchNorm can't train on one sample, so a few samples go to fewer ranks.
        takers = max(min(ranks, rest // 2), -(-rest // self.batch_size))
        if rank < takers:
            return whole_steps, range(start + rank, self.size, takers), False
        return whole_steps, range(min(2, self.batch_size)), True


class EvenBatches(DistributedSampler):
    """Yields this rank's validation or test batches, as lists of positions."""

    def __init__(self, size: int, batch_size: int, rank: int, ranks: int) -> None:
        super().__init__(range(size), num_replicas=ranks, rank=rank, shuffle=False)  # type: ignore[arg-type]
        self._positions = range(rank, size, ranks)
        self._batch_size = batch_size
        self._batches = -(-self.num_samples // batch_size)
        self.any_rank_fills = size // ranks < self._batches
        self.filler = self._batches - 1 if len(self._positions) < self._batches else None

    def __len__(self) -> int:
        return self._batches

    def __iter__(self) -> Iterator[list[int]]:
        size = len(self._positions)
        # A rank that is one sample short of a last batch takes one from the batch before.
        real = range(min(self._batches, size))
        starts = [min(number * self._batch_size, size - 1) for number in real]
        for start, end in pairwise([*starts, size]):
            yield list(self._positions[start:end])
        if self.filler is not None:
            yield [0]


class BatchTurns(DistributedSampler):
    """Yields the positions of every n-th batch to predict, so batches are as on one process.

    Prediction makes no collective call per batch, so only a rank with no batch at all is filled.
    """

    def __init__(self, size: int, batch_size: int, rank: int, ranks: int) -> None:
        super().__init__(range(size), num_replicas=ranks, rank=rank, shuffle=False)  # type: ignore[arg-type]
        starts = range(rank * batch_size, size, ranks * batch_size)
        self._batches = [range(start, min(start + batch_size, size)) for start in starts]
        self.filler = None if starts else 0

    def __len__(self) -> int:
        return sum(map(len, self._batches)) or 1

    def __iter__(self) -> Iterator[int]:
        return (position for batch in self._batches or [range(1)] for position in batch)
