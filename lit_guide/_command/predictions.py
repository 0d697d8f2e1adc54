"""Writes `lit-guide predict`'s results to a file."""

import os
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import BasePredictionWriter
from typing_extensions import override

from lit_guide._command.joining import join_in_order
from lit_guide._command.record import RunRecord
from lit_guide._practices.distribution import drop_filler_predictions
from lit_guide.callbacks._support import ranks
from lit_guide.callbacks._support.errors import InputError
from lit_guide.callbacks._support.output import say
from lit_guide.callbacks._support.writing import write_whole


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
        drop_filler_predictions(trainer)
        per_loader = predictions if len(batch_indices) > 1 else [predictions]
        results = [
            _from_all_ranks(batches, indices)
            for batches, indices in zip(per_loader, batch_indices, strict=True)
        ]
        if not trainer.is_global_zero:
            return
        path = self._path or os.path.join(self._record.folder(trainer), "predictions.pt")
        write_whole(path, partial(torch.save, results if len(results) > 1 else results[0]))
        say(trainer, f"Saved {path}")


def _from_all_ranks(batches: Sequence[Any], indices: Sequence[Any]) -> Any:
    shares = ranks.gather((list(batches), list(indices)))
    return join_in_order(
        [batch for share, _ in shares for batch in share],
        [batch for _, share in shares for batch in share],
    )
