"""Datasets and jobs that the data rules' tests share."""

from functools import partial

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

from tests.checks.jobs import Job
from tests.helpers import blobs


def loader(dataset, **options):
    return DataLoader(dataset, **{"batch_size": 8, **options})


def shuffled(dataset, **options):
    return loader(dataset, shuffle=True, **options)


def job(train=None, val=None, base=Job, **options):
    """Builds jobs whose loaders come from these functions."""

    class Loading(base):
        def train_dataloader(self):
            return train() if train else super().train_dataloader()

        def val_dataloader(self):
            return val() if val else super().val_dataloader()

        def trainer_options(self):
            return {**super().trainer_options(), **options}

    return Loading


def rules_of(findings):
    return {finding.rule for finding in findings}


class Noisy(Dataset):
    """Adds noise from torch's global generator."""

    def __init__(self, size=64, seed=0):
        self.inputs, self.labels = blobs(size, seed=seed).tensors

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return self.inputs[index] + 0.1 * self.noise(index), self.labels[index]

    def noise(self, index):
        return torch.randn(4)


class OwnGenerator(Noisy):
    def __init__(self, make=np.random.RandomState):
        super().__init__()
        self.rng = make(0)

    def noise(self, index):
        return torch.tensor(self.rng.normal(size=4), dtype=torch.float32)


class Stream(IterableDataset):
    def __init__(self, data, sharded=False, shuffles=False):
        self.data, self.sharded, self.shuffles = data, sharded, shuffles

    def __iter__(self):
        worker = get_worker_info()
        indices = list(range(len(self.data)))
        if self.sharded and worker:
            indices = indices[worker.id :: worker.num_workers]
        for place in torch.randperm(len(indices)) if self.shuffles else range(len(indices)):
            yield self.data[indices[place]]


class Nested(Job):
    def loss(self, batch):
        return super().loss((batch["inputs"]["x"], batch["label"]))


def _nest(samples):
    inputs, labels = torch.utils.data.default_collate(samples)
    return {"label": labels, "inputs": {"x": inputs}, "names": ["sample"] * len(labels)}


nested = partial(loader, collate_fn=_nest)


class OnlyTests(Job):
    def test_step(self, batch, batch_idx):
        self.loss(batch)

    def run(self, trainer):
        trainer.test(self, self.val_dataloader(), verbose=False)
