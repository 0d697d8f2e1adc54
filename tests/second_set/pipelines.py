"""Tiny data sets and a correct classifier for the jobs to start from."""

import numpy as np
import torch
import torch.nn.functional as F
from lightning.pytorch import LightningModule
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset, get_worker_info
from torchmetrics.classification import MulticlassAccuracy


def table(n=64, seed=1):
    """Rows of 8 features with one of 3 learnable labels; each seed gives other rows."""
    x = torch.randn(n, 8, generator=torch.Generator().manual_seed(seed))
    return x, x[:, :3].argmax(1)


def rows(n=64, seed=1):
    return TensorDataset(*table(n, seed))


def sorted_table(n=64):
    x, y = table(n)
    order = y.argsort()
    return x[order], y[order]


def pictures(n=64, seed=1, size=6):
    x = torch.rand(n, 1, size, size, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(x, x[:, 0, 2, :3].argmax(1))


def sentences(n=64, seed=1):
    x = torch.randint(1, 50, (n, 10), generator=torch.Generator().manual_seed(seed))
    return TensorDataset(x, x[:, 0] % 3)


def mlp(inputs=8, outputs=3):
    return nn.Sequential(nn.Linear(inputs, 16), nn.ReLU(), nn.Linear(16, outputs))


def convnet():
    return nn.Sequential(nn.Conv2d(1, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(64, 3))


def shuffled(data, **options):
    return DataLoader(data, batch_size=8, shuffle=True, **options)


def in_order(data, **options):
    return DataLoader(data, batch_size=8, **options)


def jitter(x):
    return x + 0.1 * torch.randn_like(x)


class Mapped(Dataset):
    """Applies a transform to the inputs of another data set."""

    def __init__(self, data, transform):
        self.data, self.transform = data, transform

    def __len__(self):
        return len(self.data)

    def __getitem__(self, index):
        x, y = self.data[index]
        return self.transform(x), y


class Stream(IterableDataset):
    """Yields rows in order, divided among the workers if `shard` is set."""

    def __init__(self, data, shard):
        self.data, self.shard = data, shard

    def __iter__(self):
        info = get_worker_info()
        start, step = (info.id, info.num_workers) if info and self.shard else (0, 1)
        for index in range(start, len(self.data), step):
            yield self.data[index]


class Job(LightningModule):
    """A classifier with nothing wrong with it."""

    def __init__(self):
        super().__init__()
        self.net = self.build()

    def build(self):
        return mlp()

    def forward(self, x):
        return self.net(x)

    def loss(self, batch):
        x, y = batch
        return F.cross_entropy(self(x), y)

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch), sync_dist=True)

    def test_step(self, batch, batch_idx):
        self.log("test_loss", self.loss(batch), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)

    def train_dataloader(self):
        return shuffled(rows())

    def val_dataloader(self):
        return in_order(rows(32, seed=2))

    def trainer_options(self):
        return {}

    def run(self, trainer):
        trainer.fit(self)


class PictureJob(Job):
    def build(self):
        return convnet()

    def train_dataloader(self):
        return shuffled(pictures())

    def val_dataloader(self):
        return in_order(pictures(32, seed=2))


class TextJob(Job):
    def build(self):
        return nn.Sequential(nn.Embedding(50, 8), nn.Flatten(), nn.Linear(80, 3))

    def train_dataloader(self):
        return shuffled(sentences())

    def val_dataloader(self):
        return in_order(sentences(32, seed=2))


class Scored(Job):
    def __init__(self):
        super().__init__()
        self.accuracy = MulticlassAccuracy(3, average="micro")

    def validation_step(self, batch, batch_idx):
        self.accuracy.update(self(batch[0]), batch[1])

    def on_validation_epoch_end(self):
        self.log("val_acc", self.accuracy.compute())
        self.accuracy.reset()


class TwoLoaders(Job):
    def val_dataloader(self):
        return [in_order(rows(24, seed=2)), in_order(rows(24, seed=3))]

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        metric = self.metric_for(dataloader_idx)
        metric.update(self(batch[0]), batch[1])
        if batch_idx == 2:
            self.log("val_acc", metric.compute())

    def on_validation_epoch_start(self):
        for metric in self.metrics:
            metric.reset()


class Corrupted(Dataset):
    def __init__(self, clean, corrupt):
        self.clean, self.corrupt = clean, corrupt

    def __len__(self):
        return len(self.clean)

    def __getitem__(self, index):
        return self.corrupt(self.clean[index])


class NumpyNoise:
    def __init__(self, seed=7):
        self.rng = np.random.default_rng(seed)

    def __call__(self, x):
        return x + torch.from_numpy(self.rng.normal(0, 0.1, tuple(x.shape))).float()
