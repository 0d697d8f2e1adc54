"""Writes `lit-guide predict`'s results to a file."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import fsspec
import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import BasePredictionWriter
from torch import Tensor, distributed
from typing_extensions import override

from lit_guide._command.record import RunRecord
from lit_guide.callbacks._support.errors import InputError
from lit_guide.callbacks._support.output import say


class PredictionFile(BasePredictionWriter):
    """Saves one row per sample, in dataset order. With several loaders, a list of such."""

    def __init__(self, path: str | None, record: RunRecord) -> None:
        super().__init__(write_interval="epoch")
        self._path = path and os.path.expanduser(path)
        self._record = record

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        # Now, so that a bad path doesn't cost the predictions.
        if self._path is None or "://" in self._path:
            return
        folder = os.path.dirname(os.path.abspath(self._path))
        try:
            os.makedirs(folder, exist_ok=True)
        except OSError as error:
            raise InputError(f"--out {self._path}: {error}. Choose another path.") from None
        if os.path.isdir(self._path) or not os.access(folder, os.W_OK):
            raise InputError(
                f"--out {self._path} can't be written. Name a file in a writable folder."
            )
        if self._path.endswith(".ckpt") and os.path.exists(self._path):
            raise InputError(
                f"--out {self._path} would overwrite a checkpoint. Choose another path."
            )

    @override
    def write_on_epoch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        predictions: Sequence[Any],
        batch_indices: Sequence[Any],
    ) -> None:
        per_loader = predictions if len(batch_indices) > 1 else [predictions]
        results = [
            _gathered(batches, indices) if trainer.world_size > 1 else _joined(list(batches))
            for batches, indices in zip(per_loader, batch_indices, strict=True)
        ]
        if not trainer.is_global_zero:
            return
        path = self._path or os.path.join(self._record.folder(trainer), "predictions.pt")
        with fsspec.open(path, "wb") as file:
            torch.save(results if len(results) > 1 else results[0], file)
        say(trainer, f"Saved {path}")


def _joined(batches: list[Any]) -> Any:
    """Concatenates tensors and lists, field by field. What doesn't join stays a list of batches."""
    first = batches[0] if batches else None
    if isinstance(first, Mapping):
        return {key: _joined([batch[key] for batch in batches]) for key in first}
    if isinstance(first, tuple):
        return tuple(_joined(list(field)) for field in zip(*batches, strict=True))
    if isinstance(first, list) and not any(isinstance(item, Tensor) for item in first):
        return [item for batch in batches for item in batch]
    if isinstance(first, Tensor) and first.ndim > 0:
        if all(batch.shape[1:] == first.shape[1:] for batch in batches):
            return torch.cat(batches)
        # Padded to different lengths: one tensor per sample.
        return [row.clone() for batch in batches for row in batch]
    return batches


def _gathered(batches: Sequence[Any], indices: Sequence[Sequence[int]]) -> Any:
    shares: list[Any] = [None] * distributed.get_world_size()
    distributed.all_gather_object(shares, (list(batches), list(indices)))
    joined = _joined([batch for share, _ in shares for batch in share])
    places = [index for _, share in shares for batch in share for index in batch]
    return _reordered(joined, sorted(range(len(places)), key=places.__getitem__))


def _reordered(joined: Any, order: list[int]) -> Any:
    """Predictions whose samples aren't known, as from a stream, stay in the order of the ranks."""
    if isinstance(joined, dict):
        return {key: _reordered(field, order) for key, field in joined.items()}
    if isinstance(joined, tuple):
        return tuple(_reordered(field, order) for field in joined)
    if len(joined) != len(order):
        return joined
    return joined[order] if isinstance(joined, Tensor) else [joined[place] for place in order]
