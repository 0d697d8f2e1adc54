"""Jobs that the tests of several gradient rules start from."""

import lightning.pytorch as pl
import torch
from torch import nn

from tests.checks.jobs import Job
from tests.helpers import mlp


class Manual(Job):
    """Sound manual optimization. `update` is the part to vary."""

    def __init__(self, net=None):
        super().__init__(net)
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.update(self.optimizers(), batch, batch_idx)

    def update(self, optimizer, batch, batch_idx):
        optimizer.zero_grad()
        self.manual_backward(self.loss(batch))
        optimizer.step()


class Gan(Manual):
    """The generator's pass leaves gradients on the critic, on top of those it has just used."""

    def __init__(self):
        super().__init__(mlp(outputs=4))
        self.critic = mlp(outputs=1, seed=1)

    def configure_optimizers(self):
        return [torch.optim.Adam(part.parameters(), lr=0.01) for part in (self.net, self.critic)]

    def update(self, optimizers, batch, batch_idx):
        fake = self.net(torch.randn(8, 4, device=self.device))
        self.clear_critic(optimizers[1])
        self.manual_backward((self.critic(fake.detach()) - self.critic(batch[0])).tanh().mean())
        optimizers[1].step()
        optimizers[0].zero_grad()
        self.manual_backward(-self.critic(fake).tanh().mean())
        self.step_generator(optimizers[0], batch_idx)

    def clear_critic(self, optimizer):
        optimizer.zero_grad(set_to_none=False)

    def step_generator(self, optimizer, batch_idx):
        optimizer.step()


class SparseAndComplex(Job):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(4, 3, sparse=True)
        self.phase = nn.Parameter(torch.ones(3, dtype=torch.cfloat))
        self.lazy = nn.LazyLinear(3)

    def forward(self, inputs):
        return self.lazy(self.net(inputs)) * self.phase.abs() + self.table(inputs.argmax(1))


class Wrapper(torch.optim.Optimizer):
    def __init__(self, inner):
        super().__init__(inner.param_groups, inner.defaults)
        self.inner = inner

    def step(self, closure=None):
        return self.inner.step(closure)


def fp16(job, scale=1024.0):
    """The job under a loss scaler, which each run gets anew."""

    class Scaled(job):
        def trainer_options(self):
            scaler = torch.amp.GradScaler("cpu", init_scale=scale)
            plugin = pl.plugins.MixedPrecision("16-mixed", "cpu", scaler)
            return {**super().trainer_options(), "plugins": plugin}

    return Scaled


def varied(job, **methods):
    return type(job.__name__, (job,), methods)


def fused_adam(job):
    return torch.optim.Adam(job.parameters(), lr=0.01, fused=True)
