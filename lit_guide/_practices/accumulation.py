"""Weights each batch's gradient by its count, over a window of batches and over ranks."""

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy
from torch import Tensor

from lit_guide.callbacks._support import internals


def holds_whole_gradients(trainer: Trainer) -> bool:
    """Whether each process has every gradient in `.grad`, which sharded strategies don't."""
    strategy = trainer.strategy
    plain = isinstance(strategy, SingleDeviceStrategy | DDPStrategy)
    return (
        plain and not strategy.handles_gradient_accumulation and strategy.root_device.type != "xla"
    )


def can_weight(trainer: Trainer, module: LightningModule) -> bool:
    return module.automatic_optimization and holds_whole_gradients(trainer)


class Accumulation:
    """Makes a window's gradient that of the mean loss over everything in it.

    Lightning divides each loss by the window's nominal length, whatever its batches hold. Here
    `.grad` always equals the sum of count * gradient so far, over a unit. While the window is
    open, the unit is its length times its largest count, so no batch weighs more than it would in
    Lightning and fp16 doesn't overflow. For the last backward pass the unit becomes the true
    total, so every hook after it sees the true gradient. Equal batches are never rescaled.
    """

    def __init__(self) -> None:
        self.count: float | None = None
        self.reset()

    def reset(self) -> None:
        self._total = self._largest = self._unit = 0.0

    @property
    def window(self) -> tuple[float, float, float]:
        """What a checkpoint needs, beside the gradients, to go on inside a window."""
        return self._total, self._largest, self._unit

    @window.setter
    def window(self, window: tuple[float, float, float]) -> None:
        self._total, self._largest, self._unit = window

    def weigh(self, trainer: Trainer, loss: Tensor) -> None:
        """Scales the backward pass that is about to run, and the gradients before it."""
        count, self.count = self.count or 0.0, None
        length = trainer.accumulate_grad_batches
        self._total += count
        self._largest = max(self._largest, count)
        if internals.is_accumulating(trainer):
            unit = self._change_unit(trainer, length * self._largest)
        else:
            unit = self.close(trainer)
        weight = length * count / unit if unit else 0.0
        if weight != 1 and loss.requires_grad:
            loss.register_hook(lambda gradient: gradient * weight)

    def close(self, trainer: Trainer) -> float:
        """Ends the window, and returns its mean count per rank."""
        total = self._total
        if trainer.world_size > 1:
            # DDP averages gradients over the ranks, so the unit is the ranks' mean count.
            local = torch.tensor(total, device=trainer.strategy.root_device)
            total = float(trainer.strategy.reduce(local, reduce_op="sum")) / trainer.world_size
        unit = self._change_unit(trainer, total)
        self.reset()
        return unit

    def close_if_open(self, trainer: Trainer) -> None:
        """For a window whose last `training_step` returned None, and so ran no backward pass."""
        if self._total and trainer.world_size == 1:
            self.close(trainer)

    def _change_unit(self, trainer: Trainer, unit: float) -> float:
        if self._unit and unit != self._unit:
            for parameter in trainer.lightning_module.parameters():
                if parameter.grad is not None:
                    parameter.grad.detach().mul_(self._unit / unit)
        self._unit = unit
        return unit
