"""Jobs in which NaN or infinity appears."""

import torch
import torch.nn.functional as F
from lightning.pytorch import Callback
from lightning.pytorch.plugins import MixedPrecision
from torch import nn

from .models import SEQUENCE, Job, ManualJob, Recurrent, RegressionJob, Transformer, VaeJob


class DistanceToItself(Job):
    """A hand-written pairwise distance takes sqrt(0): the loss is finite, its gradient is not."""

    expected = "non-finite"
    shape = SEQUENCE

    def build(self):
        return Recurrent(4)

    def loss(self, x, y):
        z = self(x)
        distance = (z[:, None] - z[None]).pow(2).sum(-1).sqrt()
        return torch.where(y[:, None] == y[None], distance, F.relu(1 - distance)).mean()


class RootOfLogVariance(VaeJob, ManualJob):
    """A KL term that starts in the last epoch takes the square root of a log-variance."""

    expected = "non-finite"

    def loss(self, x, y):
        decoded, mean, log_var = self(x)
        loss = F.mse_loss(decoded, x)
        if self.current_epoch == 2:
            loss = loss + 0.05 * (mean**2 + (log_var.sqrt() - 1) ** 2).mean()
        return loss


class NormalizeGradients(Callback):
    def on_before_optimizer_step(self, trainer, module, optimizer):
        if trainer.current_epoch >= 1:
            for p in module.parameters():
                p.grad /= p.grad.norm(dim=-1, keepdim=True)


class CallbackDividesByZero(Job):
    """From the second epoch, a callback normalizes gradient rows, and unused rows are zero."""

    expected = "non-finite"

    def build(self):
        return nn.Sequential(nn.Embedding(100, 4), nn.Flatten(), nn.Linear(40, 3))

    def forward(self, x):
        return self.net((x.abs() * 10).long())

    def trainer_options(self):
        return {"callbacks": [NormalizeGradients()]}


class ScalerSkipsOverflow(Job):
    """A loss scale that starts too high overflows, and the scaler skips those steps."""

    expected = None

    def trainer_options(self):
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**22)
        return {"plugins": [MixedPrecision("16-mixed", "cpu", scaler)]}


class UserSkipsAndRepairs(RegressionJob):
    """Missing targets give NaN gradients, which a hook drops on even steps and repairs on odd."""

    expected = None

    def train_dataloader(self):
        loader = super().train_dataloader()
        loader.dataset.tensors[1][::50] = float("nan")
        return loader

    def on_before_optimizer_step(self, optimizer):
        if all(p.grad.isfinite().all() for p in self.parameters()):
            return
        if self.global_step % 2 == 0:
            optimizer.zero_grad()
        else:
            for p in self.parameters():
                p.grad.nan_to_num_(0.0, 0.0, 0.0)


class InfiniteMasks(Job):
    """A transformer has -inf in its causal mask and in the logit of a reserved class."""

    expected = None
    shape = SEQUENCE

    def __init__(self):
        super().__init__()
        self.register_buffer("causal", nn.Transformer.generate_square_subsequent_mask(6))
        self.register_buffer("reserved", torch.tensor([False, False, True]))

    def build(self):
        return Transformer()

    def target(self, x):
        return (x[:, 0, 0] > 0).long()

    def forward(self, x):
        return self.net(x, self.causal).masked_fill(self.reserved, float("-inf"))
