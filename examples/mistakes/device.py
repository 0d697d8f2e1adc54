"""Mistake: a plain tensor attribute stays on the CPU when the model moves to a GPU."""

import lightning.pytorch as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def points(count):
    inputs = torch.randn(count, 16)
    return TensorDataset(inputs, (inputs.sum(1) > 0).long())


class Classifier(pl.LightningModule):
    """Tells whether a point's coordinates add up to more than zero."""

    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 2))
        self.scale = torch.linspace(0.5, 2.0, 16)

    def loss(self, batch):
        inputs, labels = batch
        return nn.functional.cross_entropy(self.net(inputs * self.scale), labels)

    def training_step(self, batch):
        return self.loss(batch)

    def validation_step(self, batch):
        self.log("val_loss", self.loss(batch))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


if __name__ == "__main__":
    pl.seed_everything(0)
    train = DataLoader(points(20_000), batch_size=32, shuffle=True)
    held_out = DataLoader(points(2_000), batch_size=100)
    pl.Trainer(max_epochs=100).fit(Classifier(), train, held_out)
