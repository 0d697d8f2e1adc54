"""Clips true gradients, also where Lightning refuses to."""

from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.strategies import FSDPStrategy, ModelParallelStrategy
from torch import Tensor, nn
from torch.optim import Optimizer

from lit_guide._practices.accumulation import can_weight
from lit_guide.callbacks._support import gradient_norm
from lit_guide.callbacks._support.errors import InputError
from lit_guide.callbacks._support.loss_scaling import loss_scaler, unscales_itself
from lit_guide.callbacks._support.output import say


def clipping_obstacle(trainer: Trainer, module: LightningModule) -> str | None:
    """What stands in the way of clipping, as far as can be seen before the first step."""
    if not module.automatic_optimization:
        return "manual optimization"
    by_norm = trainer.gradient_clip_algorithm != "value"
    if by_norm and isinstance(trainer.strategy, FSDPStrategy | ModelParallelStrategy):
        return "sharded parameters"
    embeddings = (m for m in module.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag))
    if any(layer.sparse and layer.weight.requires_grad for layer in embeddings):
        return "sparse gradients"
    return None


def unscale_for_fused(trainer: Trainer, optimizer: Optimizer) -> None:
    """Unscales where Lightning leaves that to the optimizer, so that hooks see true gradients."""
    scaler = loss_scaler(trainer)
    if scaler is None or not unscales_itself(optimizer):
        return
    if any(p.grad is not None for group in optimizer.param_groups for p in group["params"]):
        scaler.unscale_(optimizer)


class Clipping:
    """Stands in for Lightning's clipping, which raises on fused optimizers in mixed precision."""

    def __init__(self) -> None:
        self.is_default = True

    def applies(self, module: LightningModule) -> bool:
        return can_weight(module.trainer, module)

    def clip(
        self,
        module: LightningModule,
        optimizer: Optimizer,
        limit: float | None,
        algorithm: str | None,
    ) -> None:
        trainer = module.trainer
        limit = trainer.gradient_clip_val if limit is None else limit
        if not limit:
            return
        groups = optimizer.param_groups
        parameters = [p for group in groups for p in group["params"] if p.grad is not None]
        if any(parameter.grad.is_sparse for parameter in parameters):
            if not self.is_default:
                raise InputError(
                    f"Clipping at {limit} can't apply to sparse gradients. Leave it out."
                )
            trainer.gradient_clip_val = None
            say(trainer, "clip_norm is off: the default can't apply to sparse gradients.")
        elif parameters and (algorithm or trainer.gradient_clip_algorithm) == "value":
            torch.nn.utils.clip_grad_value_(parameters, limit)
        elif parameters:
            gradient_norm.announce(optimizer, _clip_by_norm(parameters, limit))


@torch.no_grad()
def _clip_by_norm(parameters: list[Any], limit: float) -> Tensor:
    """Returns the norm before clipping. The result equals that of torch's `clip_grad_norm_`."""
    gradients = [parameter.grad for parameter in parameters]
    if not all(type(g) is Tensor and g.is_cpu and g.dtype is torch.float32 for g in gradients):
        norm = torch.nn.utils.get_total_norm(gradients)
        torch.nn.utils.clip_grads_with_norm_(parameters, limit, norm)
        return norm
    # The usual case on a CPU needs no grouping by device and type, which takes as long as the sums.
    norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients)))
    # Reading the norm waits for nothing here, and saves multiplying by one.
    if not norm.item() < 0.99 * limit - 1e-6:
        torch._foreach_mul_(gradients, (float(limit) / (norm + 1e-6)).clamp_(max=1.0))
    return norm
