"""What a running job shows about itself, which its config can't."""

import math
import os
import platform
from dataclasses import dataclass
from typing import Any

import psutil
import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.callbacks import Timer
from lightning_utilities.core.apply_func import apply_to_collection
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from lit_guide.callbacks._support import internals
from lit_guide.data import GuideDataModule
from lit_guide.module import GuideModule


@dataclass(frozen=True)
class Facts:
    """Decides which techniques apply, and how long the job is."""

    device: str = "cpu"
    hardware: str = ""
    cores: int = 1
    gpus: int = 0
    has_fast_bf16: bool = True
    precision: str = "32-true"
    has_precision_plugin: bool = False
    wants_full_precision: bool = False
    matmul_precision: str = "highest"
    is_guide_module: bool = True
    has_image_weights: bool = False
    optimizer: str = "AdamW"
    builds_default_optimizer: bool = True
    is_fused: bool = False
    workers: int = 0
    has_unshared_stream: bool = False
    is_pinned: bool = False
    cudnn_benchmark: bool = False
    # Training batches on one device. None where a stream doesn't tell its length.
    steps: float | None = None
    is_bound_by_steps: bool = False
    max_seconds: float = math.inf

    def job_steps(self, step_seconds: float, devices: int) -> float | None:
        """How many batches each device trains on, unless something stops the job early."""
        in_time = self.max_seconds / step_seconds
        if self.steps is None:
            return None if in_time == math.inf else in_time
        return min(in_time, self.steps if self.is_bound_by_steps else self.steps / devices)


def gather_facts(trainer: Any, module: LightningModule) -> Facts:
    """Call it when training starts."""
    device, loaders = trainer.strategy.root_device, training_loaders(trainer)
    state = module._guide if isinstance(module, GuideModule) else None
    on_cuda = device.type == "cuda"
    threads = torch.get_num_threads()
    steps, is_bound_by_steps = _length(trainer)
    timers = [callback for callback in trainer.callbacks if isinstance(callback, Timer)]
    return Facts(
        device=device.type,
        hardware=f"{_device_name(device)}, {threads} thread{'s' * (threads > 1)}",
        cores=len(os.sched_getaffinity(0)) if psutil.LINUX else psutil.cpu_count() or 1,
        gpus=torch.cuda.device_count() if on_cuda else 0,
        has_fast_bf16=not on_cuda or torch.cuda.is_bf16_supported(including_emulation=False),
        precision=trainer.precision,
        has_precision_plugin=state is None and internals.was_given_precision_plugin(trainer),
        wants_full_precision=state is not None and state.automatic_precision == "32-true",
        matmul_precision=torch.get_float32_matmul_precision(),
        is_guide_module=state is not None,
        has_image_weights=any(
            not nn.parameter.is_lazy(p) and p.ndim == 4 for p in module.parameters()
        )
        or any(isinstance(layer, nn.Conv2d) for layer in module.modules()),
        optimizer=" and ".join(dict.fromkeys(type(o).__name__ for o in trainer.optimizers)),
        builds_default_optimizer=state is not None
        and state.built_optimizer
        and state.options.optimizer is None,
        is_fused=all(group.get("fused") for o in trainer.optimizers for group in o.param_groups),
        workers=max((loader.num_workers for loader in loaders), default=0),
        has_unshared_stream=not isinstance(trainer.datamodule, GuideDataModule)
        and any(isinstance(loader.dataset, IterableDataset) for loader in loaders),
        is_pinned=all(loader.pin_memory for loader in loaders),
        cudnn_benchmark=torch.backends.cudnn.benchmark,
        steps=steps,
        is_bound_by_steps=is_bound_by_steps,
        max_seconds=min((timer.time_remaining() or math.inf for timer in timers), default=math.inf),
    )


def training_loaders(trainer: Any) -> list[DataLoader]:
    found: list[DataLoader] = []
    apply_to_collection(trainer.train_dataloader, DataLoader, found.append)
    return found


def _length(trainer: Any) -> tuple[float | None, bool]:
    by_steps = by_epochs = math.inf
    if trainer.max_steps != -1:
        by_steps = trainer.max_steps * trainer.accumulate_grad_batches
    if trainer.max_epochs != -1:
        if trainer.num_training_batches == by_steps == math.inf:
            return None, False
        by_epochs = trainer.max_epochs * trainer.num_training_batches
    return min(by_steps, by_epochs), by_steps <= by_epochs


def _device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    name = platform.processor() or platform.machine()
    if psutil.LINUX:
        with open("/proc/cpuinfo") as lines:
            named = (line.partition(":")[2] for line in lines if line.startswith("model name"))
            name = next(named, name).strip()
    return name if device.type == "cpu" else f"{device.type} of {name}"
