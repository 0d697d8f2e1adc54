"""A user's classes, for the configs to name."""

import lightning.pytorch as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from lit_guide import GuideDataModule, GuideModule
from tests.helpers import blobs, weights


class Net(nn.Module):
    def __init__(self, width: int = 8, dropout: float = 0.0):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(4, width), nn.Tanh(), nn.Dropout(dropout), nn.Linear(width, 3)
        )

    def forward(self, inputs):
        return self.layers(inputs)


class OtherNet(Net):
    pass


class Blobs(Dataset):
    def __init__(self, size: int = 40, classes: int = 3, seed: int = 0):
        self.inputs, self.labels = blobs(size, classes=classes, seed=seed).tensors

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return self.inputs[index], self.labels[index]


class OtherBlobs(Blobs):
    pass


class Jitter:
    def __init__(self, scale: float = 0.1):
        self.scale = scale

    def __call__(self, inputs):
        return inputs + self.scale * torch.randn_like(inputs)


class Scale:
    def __init__(self, factor: float):
        self.factor = factor

    def __call__(self, inputs):
        return inputs * self.factor


def doubled(inputs):
    return 2 * inputs


def collate_doubled(samples):
    inputs, labels = torch.utils.data.default_collate(samples)
    return 2 * inputs, labels


def smoothed_loss(scores, labels):
    return nn.functional.cross_entropy(scores, labels, label_smoothing=0.3)


class Module(GuideModule):
    def __init__(self, model: nn.Module, gain: float = 1.0, **options):
        super().__init__(**options)
        self.model, self.gain = model, gain

    def forward(self, inputs):
        return self.gain * self.model(inputs)

    def step(self, batch):
        return nn.functional.cross_entropy(self(batch[0]), batch[1])


class SavingModule(Module):
    def __init__(self, model: nn.Module, gain: float = 1.0, **options):
        super().__init__(model, gain, **options)
        self.save_hyperparameters()


class IgnoringModule(Module):
    def __init__(self, model: nn.Module, gain: float = 1.0, **options):
        super().__init__(model, gain, **options)
        self.save_hyperparameters(ignore=["model"])


class NoScalar(Module):
    def step(self, batch):
        return self(batch[0])


class PlainModule(pl.LightningModule):
    def __init__(self, model: nn.Module, gain: float = 1.0):
        super().__init__()
        self.model, self.gain = model, gain

    def forward(self, inputs):
        return self.gain * self.model(inputs)

    def training_step(self, batch):
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch):
        self.log("val_loss", self.training_step(batch))

    def test_step(self, batch):
        self.log("test_loss", self.training_step(batch))

    def predict_step(self, batch):
        return self(batch[0])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


class SilentModule(PlainModule):
    def validation_step(self, batch):
        self.log("score", 1.0)


class PlainData(pl.LightningDataModule):
    def train_dataloader(self):
        return DataLoader(Blobs(), batch_size=8)

    val_dataloader = test_dataloader = predict_dataloader = train_dataloader


class OtherData(GuideDataModule):
    pass


class Spy(pl.Callback):
    """Shows the test the command's Trainer, and the weights that it started from."""

    def on_train_start(self, trainer, pl_module):
        Spy.trainer, Spy.first_weights = trainer, weights(pl_module)

    def on_test_start(self, trainer, pl_module):
        Spy.trainer = trainer
