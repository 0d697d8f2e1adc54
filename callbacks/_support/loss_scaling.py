"""Finding fp16's loss scaler, and who undoes its scaling."""

from typing import Any

from lightning.pytorch import Trainer
from torch.optim import Optimizer


def loss_scaler(trainer: Trainer) -> Any:
    """The Trainer's `GradScaler`, or None if its precision has none."""
    return getattr(trainer.precision_plugin, "scaler", None)


def unscales_itself(optimizer: Optimizer) -> bool:
    """Whether it takes scaled gradients, as a fused one does. Lightning then leaves them so."""
    return getattr(optimizer, "_step_supports_amp_scaling", False)
