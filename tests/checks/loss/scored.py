"""A job that is given its network, its loss formula and its data."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from tests.checks.jobs import Job


def labelled(size, shape, seed):
    generator = torch.Generator().manual_seed(seed)
    inputs = torch.randn(size, *shape, generator=generator)
    return TensorDataset(inputs, torch.randint(3, (size,), generator=generator))


class Scored(Job):
    """`formula` gets the network's output and the labels."""

    def __init__(self, formula=nn.functional.cross_entropy, net=None, shape=(4,), collate=None):
        super().__init__(net)
        self.formula, self.shape, self.collate = formula, shape, collate

    def loss(self, batch):
        return self.formula(self(batch[0]), batch[1])

    def train_dataloader(self):
        return DataLoader(labelled(64, self.shape, 0), 8, shuffle=True, collate_fn=self.collate)

    def val_dataloader(self):
        return DataLoader(labelled(16, self.shape, 1), 8, collate_fn=self.collate)
