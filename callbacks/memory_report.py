"""Memory use, for the logger and in one closing line."""

from typing import Any

import psutil
import torch
from lightning.pytorch import LightningModule, Trainer
from typing_extensions import override

from lit_guide.callbacks._support import internals
from lit_guide.callbacks._support.namespaces import Callback
from lit_guide.callbacks._support.output import say

_MIB = 2**20


class MemoryReport(Callback):
    """Sends memory use to the Trainer's loggers, and prints it when a run ends.

    It samples every `log_every_n_steps` training steps, and at the end of each training epoch,
    validation, test and prediction. With several processes, the figures are those of rank 0.

    | key | where | what |
    | --- | --- | --- |
    | memory/process_mib | everywhere | resident memory of the training process |
    | memory/allocated_mib | CUDA, MPS | held by tensors |
    | memory/reserved_mib | CUDA | held by torch's allocator |
    | memory/peak_mib | CUDA | most held by tensors since torch's peak was last reset |
    """

    def __init__(self) -> None:
        self._first: dict[str, float] = {}
        self._latest: dict[str, float] = {}
        self._highest_process_mib = 0.0
        self._sampled_step = 0

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._first, self._latest = _measure(trainer.strategy.root_device), {}
        self._highest_process_mib = self._first["process"]
        self._sampled_step = trainer.global_step

    @override
    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        every = trainer.log_every_n_steps  # type: ignore[attr-defined]
        if every and trainer.global_step // every > self._sampled_step // every:
            self._sampled_step = trainer.global_step
            self._sample(trainer)

    @override
    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.sanity_checking:
            self._sample(trainer)

    @override
    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Lightning files an epoch's scores under its last step, which it has already counted.
        self._sample(trainer, steps_back=1)

    @override
    def on_test_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._sample(trainer)

    @override
    def on_predict_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._sample(trainer)

    @override
    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if not self._latest:
            return
        line = (
            f"Memory: process {self._latest['process']:,.0f} MiB "
            f"({self._first['process']:,.0f} at the start, "
            f"{self._highest_process_mib:,.0f} at most)"
        )
        on_device = [f"{k} {mib:,.0f} MiB" for k, mib in self._latest.items() if k != "process"]
        if on_device:
            line += f"; {trainer.strategy.root_device} {', '.join(on_device)}"
        say(trainer, line)

    def _sample(self, trainer: Trainer, steps_back: int = 0) -> None:
        self._latest = _measure(trainer.strategy.root_device)
        self._highest_process_mib = max(self._highest_process_mib, self._latest["process"])
        # Straight to the loggers: self.log would mix these into the run's scores.
        values = {f"memory/{name}_mib": mib for name, mib in self._latest.items()}
        for logger in trainer.loggers:
            logger.log_metrics(dict(values), step=internals.logging_step(trainer) - steps_back)


def _measure(device: torch.device) -> dict[str, float]:
    sizes_bytes = {"process": psutil.Process().memory_info().rss}
    if device.type == "cuda":
        sizes_bytes["allocated"] = torch.cuda.memory_allocated(device)
        sizes_bytes["reserved"] = torch.cuda.memory_reserved(device)
        sizes_bytes["peak"] = torch.cuda.max_memory_allocated(device)
    elif device.type == "mps":
        sizes_bytes["allocated"] = torch.mps.current_allocated_memory()
    return {name: size / _MIB for name, size in sizes_bytes.items()}
