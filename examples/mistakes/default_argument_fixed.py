"""Fixed: each dataset has a list of its own."""

import lightning.pytorch as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset


def add_noise(inputs):
    return inputs + 0.1 * torch.randn_like(inputs)


class Points(Dataset):
    """Random points, with noise added on request."""

    def __init__(self, count, augment, transforms=()):
        self.inputs = torch.randn(count, 16)
        self.labels = (self.inputs.sum(1) > 0).long()
        self.transforms = list(transforms)
        if augment:
            self.transforms.append(add_noise)

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        inputs = self.inputs[index]
        for transform in self.transforms:
            inputs = transform(inputs)
        return inputs, self.labels[index]


class Classifier(pl.LightningModule):
    """Tells whether a point's coordinates add up to more than zero."""

    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 2))

    def loss(self, batch):
        inputs, labels = batch
        return nn.functional.cross_entropy(self.net(inputs), labels)

    def training_step(self, batch):
        return self.loss(batch)

    def validation_step(self, batch):
        self.log("val_loss", self.loss(batch))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


if __name__ == "__main__":
    pl.seed_everything(0)
    train = DataLoader(Points(20_000, augment=True), batch_size=32, shuffle=True)
    held_out = DataLoader(Points(2_000, augment=False), batch_size=100)
    pl.Trainer(max_epochs=100).fit(Classifier(), train, held_out)
