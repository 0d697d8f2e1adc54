"""Jobs for repeated-randomness, augmented-eval and mutable-default."""

import random

import numpy as np
import torch
import torch.nn.functional as F
from lightning.pytorch import Callback
from torch import nn
from torch.utils.data import Dataset, default_collate, get_worker_info, random_split

from .pipelines import (
    Corrupted,
    Job,
    Mapped,
    NumpyNoise,
    PictureJob,
    TextJob,
    in_order,
    jitter,
    mlp,
    pictures,
    rows,
    sentences,
    shuffled,
    table,
)


class GeneratorCopiedToWorkers(Job):
    """A transform owns a NumPy generator, which each worker gets a copy of in each epoch."""

    expected = "repeated-randomness"

    def train_dataloader(self):
        return shuffled(Mapped(rows(), NumpyNoise()), num_workers=2)


class Reseed(Callback):
    def on_train_epoch_start(self, trainer, module):
        random.seed(42)
        np.random.seed(42)
        torch.manual_seed(42)


class ReseededEachEpoch(PictureJob):
    """A callback sets the same seed before every epoch, so the augmentation repeats."""

    expected = "repeated-randomness"

    def train_dataloader(self):
        return shuffled(Mapped(pictures(), jitter))

    def trainer_options(self):
        return {"callbacks": [Reseed()]}


class WorkersWithoutAugmentation(TextJob):
    """Gives all workers one seed, but the data draws no random numbers."""

    expected = None

    def train_dataloader(self):
        return shuffled(sentences(), num_workers=2, worker_init_fn=lambda _: np.random.seed(0))


def reseed_transform(worker_id):
    info = get_worker_info()
    info.dataset.transform.rng = np.random.default_rng(info.seed)


class GeneratorReseededPerWorker(Job):
    """A transform owns a NumPy generator, and each worker reseeds it from its own seed."""

    expected = None

    def train_dataloader(self):
        data = Mapped(rows(), NumpyNoise())
        return shuffled(data, num_workers=2, worker_init_fn=reseed_transform)


def random_crop(x):
    top, left = random.randrange(4), random.randrange(4)
    return x[:, top : top + 6, left : left + 6]


class SplitAfterTransform(PictureJob):
    """Splits a randomly cropped data set, so validation is cropped at random too."""

    expected = "augmented-eval"

    def setup(self, stage):
        self.parts = random_split(Mapped(pictures(96, size=9), random_crop), [64, 32])

    def train_dataloader(self):
        return shuffled(self.parts[0])

    def val_dataloader(self):
        return in_order(self.parts[1])


def drop_words(samples):
    x, y = default_collate(samples)
    return x.masked_fill(torch.rand(x.shape) < 0.2, 0), y


class SharedCollate(TextJob):
    """Validation reuses the collate function that drops words for training."""

    expected = "augmented-eval"

    def train_dataloader(self):
        return shuffled(sentences(), collate_fn=drop_words)

    def val_dataloader(self):
        return in_order(sentences(32, seed=2), collate_fn=drop_words)


class AugmentationSwitchedOnLater(Job):
    """Switches noise on in the second epoch, on the data set that both splits share."""

    expected = "augmented-eval"

    def setup(self, stage):
        self.data = Mapped(rows(96), torch.clone)
        self.parts = random_split(self.data, [64, 32])

    def on_train_epoch_start(self):
        if self.current_epoch == 1:
            self.data.transform = jitter

    def train_dataloader(self):
        return shuffled(self.parts[0])

    def val_dataloader(self):
        return in_order(self.parts[1])


def mask_tokens(tokens):
    hidden = torch.randperm(len(tokens)) < 3
    return tokens.masked_fill(hidden, 0), tokens.masked_fill(~hidden, -100)


class MaskedLanguageModel(Job):
    """Masks other tokens on every read, and the target changes with the mask."""

    expected = None

    def build(self):
        return nn.Sequential(nn.Embedding(50, 8), nn.Linear(8, 50))

    def loss(self, batch):
        return F.cross_entropy(self(batch[0]).flatten(0, 1), batch[1].flatten())

    def train_dataloader(self):
        return shuffled(Corrupted(sentences().tensors[0], mask_tokens))

    def val_dataloader(self):
        return in_order(Corrupted(sentences(32, seed=2).tensors[0], mask_tokens))


class Denoiser(Job):
    """Adds fresh noise on every read; the target is the clean input."""

    expected = None

    def build(self):
        return mlp(outputs=8)

    def loss(self, batch):
        return F.mse_loss(self(batch[0]), batch[1])

    def train_dataloader(self):
        return shuffled(Corrupted(table()[0], lambda x: (jitter(x), x)))

    def val_dataloader(self):
        return in_order(Corrupted(table(32, seed=2)[0], lambda x: (jitter(x), x)))


class FixedNoise(Mapped):
    def __getitem__(self, index):
        x, y = self.data[index]
        return self.transform(index)(x), y


class FixedCorruption(Job):
    """Validates, in shuffled order, on noise that is seeded by the sample's index."""

    expected = None

    def train_dataloader(self):
        return shuffled(Mapped(rows(), jitter))

    def val_dataloader(self):
        return shuffled(FixedNoise(rows(32, seed=2), NumpyNoise))


class Preprocessed(Dataset):
    def __init__(self, data, options={}):  # noqa: B006
        self.data, self.options = data, options

    def __len__(self):
        return len(self.data)

    def __getitem__(self, index):
        x, y = self.data[index]
        return x * self.options.get("gain", 1.0), y


class SharedDatasetOptions(Job):
    """Sets an option on the training set, which validation shares through the default."""

    expected = "mutable-default"

    def setup(self, stage):
        self.parts = Preprocessed(rows()), Preprocessed(rows(32, seed=2))
        self.parts[0].options["gain"] = 2.0

    def train_dataloader(self):
        return shuffled(self.parts[0])

    def val_dataloader(self):
        return in_order(self.parts[1])


class Chain:
    def __init__(self, steps=[]):  # noqa: B006
        self.steps = steps

    def __call__(self, x):
        for step in self.steps:
            x = step(x)
        return x


class AppendedTransform(PictureJob):
    """Appends a step to the default list of a transform that sits inside a data set."""

    expected = "mutable-default"

    def train_dataloader(self):
        chain = Chain()
        if torch.tanh not in chain.steps:
            chain.steps.append(torch.tanh)
        return shuffled(Mapped(pictures(), chain))


class Block(nn.Linear):
    def __init__(self, inputs, outputs, stats={}):  # noqa: B006
        super().__init__(inputs, outputs)
        self.stats = stats

    def forward(self, x):
        self.stats["calls"] = self.stats.get("calls", 0) + 1
        return super().forward(x)


class SharedLayerStatistics(Job):
    """Two nested layers count their calls in one default dict."""

    expected = "mutable-default"

    def build(self):
        return nn.Sequential(nn.Sequential(Block(8, 16), nn.ReLU()), Block(16, 3))


class CopiedDefault(Job):
    """Copies its default list before adding to it."""

    expected = None

    def __init__(self, widths=[8, 16]):  # noqa: B006
        super().__init__()
        self.widths = list(widths)
        self.widths.append(3)


class DefaultOnlyRead(Job):
    """Holds its default list and only reads it."""

    expected = None

    def __init__(self, betas=[0.9, 0.99]):  # noqa: B006
        super().__init__()
        self.betas = betas

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01, betas=tuple(self.betas))


class DefaultOverridden(Job):
    """Passes one dict of its own to two layers, so their default stays unused."""

    expected = None

    def build(self):
        stats = {}
        return nn.Sequential(Block(8, 16, stats), nn.ReLU(), Block(16, 3, stats))
