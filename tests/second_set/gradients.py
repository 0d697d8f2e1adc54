"""Jobs for gradients that are stale or absent."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from .models import (
    IMAGE,
    SEQUENCE,
    GanJob,
    Job,
    ManualJob,
    Recurrent,
    Transformer,
    cnn,
    mlp,
    two_parts,
)


class AccumulatesForever(ManualJob):
    """Manual accumulation steps every second batch and never clears the gradients."""

    expected = "stale-gradients"
    shape = SEQUENCE

    def build(self):
        return Recurrent()

    def training_step(self, batch, batch_idx):
        self.manual_backward(self.loss(*batch) / 2)
        if batch_idx % 2:
            self.optimizers().step()


class GanClearsWrongOptimizer(GanJob):
    """The generator's turn clears the critic's gradients instead of its own."""

    expected = "stale-gradients"

    def training_step(self, batch, batch_idx):
        generator_opt, critic_opt = self.optimizers()
        self.update(critic_opt, self.critic_loss(batch[0]))
        critic_opt.zero_grad()
        self.manual_backward(self.generator_loss(batch[0]))
        generator_opt.step()


class ClearsOnlyTheHead(Job):
    """A zero_grad hook written for the head misses a backbone unfrozen in the second epoch."""

    expected = "stale-gradients"

    def build(self):
        return two_parts(mlp(10, 12).requires_grad_(False))

    def on_train_epoch_start(self):
        self.net.backbone.requires_grad_(self.current_epoch >= 1)

    def optimizer_zero_grad(self, epoch, batch_idx, optimizer):
        self.net.head.zero_grad()


class ClippingWrapper(torch.optim.Optimizer):
    def __init__(self, inner):
        super().__init__(inner.param_groups, inner.defaults)
        self.inner = inner

    def step(self, closure):
        loss = closure()
        for group in self.param_groups:
            nn.utils.clip_grad_norm_(group["params"], 1.0)
        self.inner.step()
        return loss


class WrappedAccumulation(ManualJob):
    """A wrapped optimizer accumulates two batches, and gradients are zeroed by hand."""

    expected = None

    def training_step(self, batch, batch_idx):
        self.manual_backward(self.loss(*batch) / 2)
        if batch_idx % 2:
            self.optimizers().step()
            for p in self.parameters():
                p.grad.data.zero_()

    def configure_optimizers(self):
        return ClippingWrapper(super().configure_optimizers())


class ClosureSetsGradients(ManualJob):
    """L-BFGS calls a closure several times a step, which assigns every gradient by hand."""

    expected = None

    def training_step(self, batch, batch_idx):
        def closure():
            loss, parameters = self.loss(*batch), list(self.parameters())
            for p, grad in zip(parameters, torch.autograd.grad(loss, parameters), strict=False):
                p.grad = grad.contiguous()
            return loss

        self.optimizers().step(closure=closure)

    def configure_optimizers(self):
        return torch.optim.LBFGS(self.parameters(), lr=0.05, max_iter=3)


class SharedAndDecayed(ManualJob):
    """Two optimizers share a layer and one backward, then gradients are decayed as momentum."""

    expected = None

    def training_step(self, batch, batch_idx):
        self.manual_backward(self.loss(*batch))
        for optimizer in self.optimizers():
            optimizer.step()
        for p in self.parameters():
            p.grad.mul_(0.5)

    def configure_optimizers(self):
        return [torch.optim.SGD(part.parameters(), lr=0.02) for part in (self.net, self.net[2])]


class FeaturesThroughNumpy(Job):
    """A trainable CNN's features pass through NumPy on their way to the head."""

    expected = "no-gradient"
    shape = IMAGE

    def build(self):
        return two_parts(cnn(outputs=12))

    def forward(self, x):
        features = self.net.backbone(x).detach().cpu().numpy().clip(-3, 3)
        return self.net.head(torch.from_numpy(features).to(x))


class HardRouter(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate = nn.Linear(10, 2)
        self.experts = nn.ModuleList([mlp(), mlp()])

    def forward(self, x):
        choice = F.one_hot(self.gate(x).argmax(1), 2)
        return (torch.stack([expert(x) for expert in self.experts], 1) * choice[..., None]).sum(1)


class GateBehindArgmax(ManualJob):
    """A nested mixture of experts uses its gate only through argmax."""

    expected = "no-gradient"

    def build(self):
        return nn.Sequential(nn.LayerNorm(10), HardRouter())


class ReentrantCheckpoint(Job):
    """Reentrant checkpointing of the first block, whose input needs no gradient, cuts it off."""

    expected = "no-gradient"
    shape = SEQUENCE

    def build(self):
        return Transformer()

    def forward(self, x):
        return self.net.head(checkpoint(self.net.layer, x, use_reentrant=True).mean(1))


class OccasionalHead(Job):
    """An auxiliary head is trained on every tenth step only."""

    expected = None

    def __init__(self):
        super().__init__()
        self.auxiliary = nn.Linear(12, 10)

    def training_step(self, batch, batch_idx):
        x, y = batch
        loss = self.loss(x, y)
        if self.global_step % 10 == 9:
            loss = loss + F.mse_loss(self.auxiliary(self.net[:2](x)), x)
        return loss


class ZeroInitializedAdapter(Job):
    """A low-rank adapter starts at zero, so its first factor begins with a zero gradient."""

    expected = None

    def __init__(self):
        super().__init__()
        self.net.requires_grad_(False)
        self.down = nn.Parameter(0.1 * torch.randn(10, 2))
        self.up = nn.Parameter(torch.zeros(2, 3))

    def forward(self, x):
        return self.net(x) + x @ self.down @ self.up


class UnusedPretrainedHead(Job):
    """A transformer's original head is kept but never called."""

    expected = None
    shape = SEQUENCE

    def build(self):
        return two_parts(Transformer(), width=10)

    def forward(self, x):
        return self.net.head(self.net.backbone.layer(x)[:, 0])
