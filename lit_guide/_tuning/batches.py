"""Gives a trial the batches that make it comparable, and that make it compile all it will need."""

import math
import pickle
from contextlib import suppress
from typing import Any

from lightning.pytorch import Callback, LightningModule
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor
from typing_extensions import override

from lit_guide._tuning.facts import training_loaders


class BatchSwap(Callback):
    """Replaces the first batch with the job's own, and cuts another as short as an epoch's last.

    Attributes:
        first: The first batch, pickled. It is None for a batch that can't be.
    """

    def __init__(self, first: bytes | None) -> None:
        self.first = first
        self._is_first = True
        self.shortens_next = False

    @override
    def on_train_start(self, trainer: Any, pl_module: LightningModule) -> None:
        transfer = trainer.strategy.batch_to_device

        def swap_and_transfer(batch: Any, *args: Any, **kwargs: Any) -> Any:
            if trainer.training and self._is_first:
                self._is_first, batch = False, self._first(batch)
            elif trainer.training and self.shortens_next:
                self.shortens_next, batch = False, _like_the_last(batch, trainer)
            return transfer(batch, *args, **kwargs)

        trainer.strategy.batch_to_device = swap_and_transfer

    def _first(self, batch: Any) -> Any:
        # A loader of the user's own may augment differently once it has workers.
        if self.first is not None:
            return pickle.loads(self.first)
        with suppress(Exception):
            # A slice would take its whole dataset along.
            self.first = pickle.dumps(apply_to_collection(batch, Tensor, Tensor.clone))
        return batch


def _like_the_last(batch: Any, trainer: Any) -> Any:
    """A new shape makes compiled code compile again, which a short trial would never see."""
    leaves: list[Any] = []
    containers = (list, tuple, dict)
    apply_to_collection(batch, object, leaves.append, wrong_dtype=containers)
    sizes = {len(leaf) if isinstance(leaf, Tensor) and leaf.ndim else 0 for leaf in leaves}
    loaders = training_loaders(trainer)
    if len(sizes) != 1 or 0 in sizes or len(loaders) != 1:
        return batch
    try:
        (size,), samples = sizes, len(loaders[0].dataset)  # type: ignore[arg-type]
    except (TypeError, NotImplementedError):
        return batch
    if samples % size == 0 or math.ceil(samples / size) != trainer.num_training_batches:
        return batch
    return apply_to_collection(batch, Tensor, lambda tensor: tensor[: samples % size].clone())
