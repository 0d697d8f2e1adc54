"""Tiny models and correct base jobs, which the other files vary."""

import torch
import torch.nn.functional as F
from lightning.pytorch import LightningModule
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

VECTOR, SEQUENCE, IMAGE = (10,), (6, 10), (3, 8, 8)


def mlp(inputs=10, outputs=3, *middle):
    return nn.Sequential(nn.Linear(inputs, 12), nn.Tanh(), *middle, nn.Linear(12, outputs))


def cnn(norm=nn.BatchNorm2d, outputs=3):
    conv = nn.Conv2d(3, 4, 3, stride=2, padding=1, bias=False)
    return nn.Sequential(conv, norm(4), nn.ReLU(), nn.Flatten(), nn.Linear(64, outputs))


def two_parts(backbone, width=12):
    net = nn.Sequential()
    net.add_module("backbone", backbone)
    net.add_module("head", nn.Linear(width, 3))
    return net


def accuracy(model, loader):
    """A hand-written loop that leaves the mode and autograd to its caller."""
    hits = [model(x.to(model.device)).argmax(1) == y.to(model.device) for x, y in loader]
    return torch.cat(hits).float().mean().item()


class Recurrent(nn.Module):
    def __init__(self, outputs=3, **options):
        super().__init__()
        self.rnn = nn.LSTM(10, 12, batch_first=True, **options)
        self.head = nn.Linear(12, outputs)

    def forward(self, x):
        return self.head(self.rnn(x)[0].mean(1))


class Transformer(nn.Module):
    def __init__(self, dropout=0.0, batch_first=True):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(10, 2, 20, dropout, batch_first=batch_first)
        self.head = nn.Linear(10, 3)

    def forward(self, x, mask=None):
        return self.head(self.layer(x, mask).mean(1))


class Job(LightningModule):
    """A classifier that trains for 8 steps an epoch."""

    shape = VECTOR

    def __init__(self):
        super().__init__()
        self.net = self.build()

    def build(self):
        return mlp()

    def forward(self, x):
        return self.net(x)

    def target(self, x):
        return x.flatten(1)[:, :3].argmax(1)

    def loss(self, x, y):
        return F.cross_entropy(self(x), y)

    def training_step(self, batch, batch_idx):
        return self.loss(*batch)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(*batch))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)

    def dataset(self, size, seed, shape=None):
        generator = torch.Generator().manual_seed(seed)
        x = torch.randn(size, *(shape or self.shape), generator=generator)
        return TensorDataset(x, self.target(x))

    def train_dataloader(self):
        return DataLoader(self.dataset(128, seed=1), batch_size=16, shuffle=True)

    def val_dataloader(self):
        return DataLoader(self.dataset(48, seed=2), batch_size=16)

    def trainer_options(self):
        return {}

    def run(self, trainer):
        trainer.fit(self)


class ManualJob(Job):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def update(self, optimizer, loss):
        optimizer.zero_grad()
        self.manual_backward(loss)
        optimizer.step()

    def training_step(self, batch, batch_idx):
        self.update(self.optimizers(), self.loss(*batch))


class RegressionJob(Job):
    def build(self):
        return mlp(10, 1)

    def target(self, x):
        return x.flatten(1)[:, :3].sum(1)

    def loss(self, x, y):
        return F.mse_loss(self(x).squeeze(1), y)


class VaeJob(Job):
    def build(self):
        return nn.ModuleDict({"encoder": mlp(10, 8), "decoder": mlp(4, 10)})

    def forward(self, x):
        mean, log_var = self.net.encoder(x).chunk(2, dim=1)
        z = mean + torch.randn_like(mean) * (0.5 * log_var).exp()
        return self.net.decoder(z), mean, log_var

    def loss(self, x, y):
        decoded, mean, log_var = self(x)
        return F.mse_loss(decoded, x) + 0.05 * (mean**2 + log_var.exp() - 1 - log_var).mean()


class GanJob(ManualJob):
    def build(self):
        return nn.ModuleDict({"generator": mlp(4, 10), "critic": mlp(10, 1)})

    def forward(self, z):
        return self.net.generator(z)

    def sample(self, count):
        return self(torch.randn(count, 4, device=self.device))

    def generator_loss(self, x):
        return F.softplus(-self.net.critic(self.sample(len(x)))).mean()

    def critic_loss(self, x):
        real, fake = self.net.critic(x), self.net.critic(self.sample(len(x)).detach())
        return F.softplus(-real).mean() + F.softplus(fake).mean()

    def training_step(self, batch, batch_idx):
        generator_opt, critic_opt = self.optimizers()
        self.update(critic_opt, self.critic_loss(batch[0]))
        self.update(generator_opt, self.generator_loss(batch[0]))

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.critic_loss(batch[0]))

    def configure_optimizers(self):
        return [torch.optim.Adam(part.parameters(), lr=0.005) for part in self.net.values()]
