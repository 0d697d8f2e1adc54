"""Jobs for duplicate-samples, split-leak, unshuffled-train and dropped-eval-samples."""

import random

import torch
from torch.utils.data import (
    ConcatDataset,
    DataLoader,
    IterableDataset,
    Sampler,
    Subset,
    TensorDataset,
    WeightedRandomSampler,
    random_split,
)

from .pipelines import (
    Job,
    Mapped,
    PictureJob,
    Stream,
    TextJob,
    in_order,
    pictures,
    rows,
    sentences,
    shuffled,
    sorted_table,
    table,
)


class UnshardedStream(TextJob):
    """Two workers each read the whole stream."""

    expected = "duplicate-samples"

    def train_dataloader(self):
        return in_order(Stream(sentences(32), shard=False), num_workers=2)


class ShuffleBuffer(IterableDataset):
    def __init__(self, source):
        self.source = source

    def __iter__(self):
        buffer = list(self.source)
        random.shuffle(buffer)
        for x, y in buffer:
            yield {"features": x, "label": y}


class WorkersAddedLater(Job):
    """From the second epoch, two workers each shuffle and deliver the whole wrapped stream."""

    expected = "duplicate-samples"

    def training_step(self, batch, batch_idx):
        return self.loss((batch["features"], batch["label"]))

    def train_dataloader(self):
        workers = 2 if self.current_epoch >= 1 else 0
        return in_order(ShuffleBuffer(Stream(rows(48), shard=False)), num_workers=workers)

    def trainer_options(self):
        return {"reload_dataloaders_every_n_epochs": 1}


class ShardedStream(TextJob):
    """Two workers each read their half of the stream."""

    expected = None

    def train_dataloader(self):
        return in_order(Stream(sentences(), shard=True), num_workers=2)


class WithReplacement(Job):
    """Balances sorted classes by drawing with replacement, through two workers."""

    expected = None

    def train_dataloader(self):
        x, y = sorted_table(24)
        sampler = WeightedRandomSampler(1 / y.bincount()[y], 64)
        return in_order(TensorDataset(x, y), sampler=sampler, num_workers=2)


class RepeatedRows(Job):
    """Shards a stream in which some records naturally occur many times."""

    expected = None

    def train_dataloader(self):
        picks = random.Random(3).choices(range(40), [1 / (i + 1) for i in range(40)], k=64)
        return in_order(Stream(Subset(rows(40), picks), shard=True), num_workers=2)


class SplitTwice(PictureJob):
    """Each loader makes its own random split of the same pictures."""

    expected = "split-leak"

    def trainer_options(self):
        # After a sanity check Lightning rewinds the generator, and the two splits would agree.
        return {"num_sanity_val_steps": 0}

    def train_dataloader(self):
        return shuffled(random_split(pictures(96), [64, 32])[0])

    def val_dataloader(self):
        return in_order(random_split(pictures(96), [64, 32])[1])


class OversampledBeforeSplit(TextJob):
    """Copies rows before splitting, so that copies land on both sides."""

    expected = "split-leak"

    def setup(self, stage):
        x, y = sentences(48).tensors
        self.parts = random_split(TensorDataset(x.repeat(2, 1), y.repeat(2)), [64, 32])

    def train_dataloader(self):
        return shuffled(self.parts[0])

    def val_dataloader(self):
        return in_order(self.parts[1])


class ValidationJoinsTraining(Job):
    """From the second epoch, trains on extra data that is the validation set."""

    expected = "split-leak"

    def train_dataloader(self):
        extra = [rows(32, seed=2)] if self.current_epoch >= 1 else []
        return shuffled(ConcatDataset([rows(), *extra]))

    def trainer_options(self):
        return {"reload_dataloaders_every_n_epochs": 1}


def switches(n, seed):
    x = (table(n, seed)[0] > 0).float()
    x[:, 3:] = 0
    return TensorDataset(x, x.sum(1).long() % 3)


class FewPossibleInputs(Job):
    """Has only eight possible inputs, so that independent splits share them all."""

    expected = None

    def train_dataloader(self):
        return shuffled(switches(64, seed=1))

    def val_dataloader(self):
        return in_order(switches(32, seed=2))


class OverfitOnPurpose(Job):
    """Uses overfit_batches to validate on the batches that it trains on."""

    expected = None

    def val_dataloader(self):
        return in_order(rows())

    def trainer_options(self):
        return {"overfit_batches": 4}


class DisjointViews(PictureJob):
    """Takes both splits from one data set object, with disjoint indices."""

    expected = None

    def setup(self, stage):
        self.data = pictures(96)

    def train_dataloader(self):
        return shuffled(Subset(self.data, range(64)))

    def val_dataloader(self):
        return in_order(Subset(Subset(self.data, range(64, 96)), range(32)))


class SortedByLabel(Job):
    """Reads a table that is sorted by label, without shuffling."""

    expected = "unshuffled-train"

    def train_dataloader(self):
        return in_order(TensorDataset(*sorted_table()))


class FolderPerClass(PictureJob):
    """Concatenates one list of dict samples per class and never shuffles."""

    expected = "unshuffled-train"

    def training_step(self, batch, batch_idx):
        return self.loss((batch["image"], batch["label"]))

    def train_dataloader(self):
        folders = [[{"image": x, "label": c} for x, y in pictures() if y == c] for c in range(3)]
        return in_order(ConcatDataset(folders))


class StratifiedIndices(TextJob):
    """Picks training indices class by class and reads the wrapped subset in that order."""

    expected = "unshuffled-train"

    def train_dataloader(self):
        data = sentences(120)
        picks = [i for c in range(3) for i in (data.tensors[1] == c).nonzero()[:21, 0].tolist()]
        return in_order(Mapped(Subset(data, picks), torch.clone))


class StreamInArrivalOrder(Job):
    """Streams records as they arrived, which is one class after another."""

    expected = None

    def train_dataloader(self):
        return in_order(Stream(TensorDataset(*sorted_table()), shard=True))


class RandomBatches(Sampler):
    def __len__(self):
        return 8

    def __iter__(self):
        return iter(torch.randperm(64).view(8, 8).tolist())


class CustomBatchSampler(Job):
    """Reads sorted data through a batch sampler that does its own shuffling."""

    expected = None

    def train_dataloader(self):
        return DataLoader(TensorDataset(*sorted_table()), batch_sampler=RandomBatches())


class ShuffledOnDisk(PictureJob):
    """Never shuffles, but its labels are well mixed already."""

    expected = None

    def train_dataloader(self):
        return in_order(pictures())


class ValidationDropsLast(Job):
    """Validates with drop_last, which loses 6 of 30 samples."""

    expected = "dropped-eval-samples"

    def val_dataloader(self):
        return in_order(rows(30, seed=2), drop_last=True)


class ResampledTestSet(TextJob):
    """Tests through a class-balancing sampler, which repeats some samples and misses others."""

    expected = "dropped-eval-samples"

    def test_dataloader(self):
        data = sentences(32, seed=3)
        y = data.tensors[1]
        return in_order(data, sampler=WeightedRandomSampler(1 / y.bincount()[y], len(y)))

    def run(self, trainer):
        trainer.fit(self)
        trainer.test(self, verbose=False)


class LimitedValidation(PictureJob):
    """Validates on two batches only, as its Trainer was told to."""

    expected = None

    def trainer_options(self):
        return {"limit_val_batches": 2}


class NothingToDrop(Job):
    """Drops the last training batch; validation has drop_last too, but divides evenly."""

    expected = None

    def train_dataloader(self):
        return shuffled(rows(69), drop_last=True)

    def val_dataloader(self):
        return in_order(rows(32, seed=2), drop_last=True)
