"""Jobs that need two processes."""

import numpy as np
import torch
import torch.distributed as dist
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torchmetrics.classification import MulticlassAccuracy

from .pipelines import Job, Mapped, in_order, rows, shuffled


class TwoRanks(Job):
    def train_dataloader(self):
        return shuffled(rows(128))

    def callbacks(self):
        return []

    def trainer_options(self):
        return {"devices": 2, "strategy": "ddp_fork", "callbacks": self.callbacks()}


class SameNoiseOnEachRank(TwoRanks):
    """Each rank seeds its augmentation's generator with the same constant."""

    expected = "repeated-randomness"

    def train_dataloader(self):
        rng = np.random.RandomState(5)
        return shuffled(Mapped(rows(128), lambda x: x + 0.1 * torch.tensor(rng.randn(8)).float()))


class SharedDropoutMasks(TwoRanks):
    """Ranks start from one seed and so share dropout masks; the data is not augmented."""

    expected = None

    def build(self):
        return nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Dropout(0.3), nn.Linear(16, 3))


class NoDistributedSampler(TwoRanks):
    """Switches off Lightning's sampler and adds none, so each rank reads everything."""

    expected = "duplicate-samples"

    def train_dataloader(self):
        return shuffled(rows())

    def trainer_options(self):
        return {
            **super().trainer_options(),
            "use_distributed_sampler": False,
            "limit_val_batches": 0,
        }


class PaddedTestSet(TwoRanks):
    """Tests 11 samples on two ranks, so that one is counted twice."""

    expected = "dropped-eval-samples"

    def test_dataloader(self):
        return in_order(rows(11, seed=3))

    def run(self, trainer):
        trainer.test(self, verbose=False)


class HarmlessPadding(TwoRanks):
    """Pads 1 of 31 validation samples during fit, and 1 of 201 test samples."""

    expected = None

    def val_dataloader(self):
        return in_order(rows(31, seed=2))

    def test_dataloader(self):
        return in_order(rows(201, seed=3))

    def run(self, trainer):
        trainer.fit(self)
        trainer.test(self, verbose=False)


class LocalLoss(TwoRanks):
    """Checkpoints on a validation loss that is logged without sync_dist."""

    expected = "unsynced-monitor"

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch))

    def callbacks(self):
        return [ModelCheckpoint(monitor="val_loss")]


class CountsByHand(TwoRanks):
    def on_validation_epoch_start(self):
        self.hits = []

    def validation_step(self, batch, batch_idx):
        self.hits.append((self(batch[0]).argmax(1) == batch[1]).float())

    def callbacks(self):
        return [EarlyStopping("val_acc", mode="max")]


class LocalAccuracy(CountsByHand):
    """Stops early on an accuracy that each rank counts on its own shard."""

    expected = "unsynced-monitor"

    def on_validation_epoch_end(self):
        self.log("val_acc", torch.cat(self.hits).mean().item())


class EpochLoss(Callback):
    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        module.log_dict({"train_loss": outputs["loss"]}, on_step=False, on_epoch=True)


class LocalValueFromCallback(TwoRanks):
    """Checkpoints on a training loss that a callback logs for its own rank."""

    expected = "unsynced-monitor"

    def callbacks(self):
        return [EpochLoss(), ModelCheckpoint(monitor="train_loss", save_on_train_epoch_end=True)]


class GatheredByHand(CountsByHand):
    """Gathers the hits of all ranks itself, then logs without sync_dist."""

    expected = None

    def on_validation_epoch_end(self):
        self.log("val_acc", self.all_gather(torch.cat(self.hits)).mean())


class SyncedByTorchmetrics(TwoRanks):
    """Monitors the result of a metric that syncs itself in compute."""

    expected = None

    def setup(self, stage):
        self.accuracy = MulticlassAccuracy(3)

    def validation_step(self, batch, batch_idx):
        self.accuracy.update(self(batch[0]), batch[1])

    def on_validation_epoch_end(self):
        self.log("val_acc", self.accuracy.compute())
        self.accuracy.reset()

    def callbacks(self):
        return [ModelCheckpoint(monitor="val_acc", mode="max")]


class OnlyMonitorSynced(TwoRanks):
    """Syncs the monitored loss, and logs a local one that nothing monitors."""

    expected = None

    def callbacks(self):
        return [EpochLoss(), ModelCheckpoint(monitor="val_loss"), EarlyStopping("val_loss")]


class Prune(Callback):
    def __init__(self, broadcast):
        self.broadcast = broadcast

    @torch.no_grad()
    def on_train_epoch_start(self, trainer, module):
        weight = module.net[0].weight
        if trainer.current_epoch >= 1 and trainer.is_global_zero:
            weight.mul_(weight.abs() > weight.abs().median())
        if self.broadcast:
            dist.broadcast(weight, src=0)


class PrunedOnRankZero(TwoRanks):
    """From the second epoch, a callback prunes weights on rank 0 only."""

    expected = "ranks-out-of-sync"

    def callbacks(self):
        return [Prune(broadcast=False)]


class UnfrozenAfterWrapping(TwoRanks):
    """Unfreezes a layer that DDP saw frozen, so its gradients are never averaged."""

    expected = "ranks-out-of-sync"

    def setup(self, stage):
        self.net[0].requires_grad_(False)

    def on_train_epoch_start(self):
        if self.current_epoch == 1:
            self.net[0].requires_grad_(True)


class RateFromLocalLoss(TwoRanks):
    """Scales the learning rate by each rank's own loss, from the first step."""

    expected = "ranks-out-of-sync"

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.trainer.optimizers[0].param_groups[0]["lr"] = 0.01 * loss.item()
        return loss


class PrunedAndBroadcast(TwoRanks):
    """Prunes on rank 0 and sends the result to the other rank."""

    expected = None

    def callbacks(self):
        return [Prune(broadcast=True)]


class LocalStatistics(TwoRanks):
    """Accumulates gradients with plain BatchNorm: buffers differ by rank, parameters don't."""

    expected = None

    def build(self):
        first = nn.Linear(8, 16, bias=False)
        return nn.Sequential(first, nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 3))

    def trainer_options(self):
        return {**super().trainer_options(), "accumulate_grad_batches": 2}


class ShardedOptimizer(TwoRanks):
    """Shards the optimizer, so each rank updates some parameters and receives the rest."""

    expected = None

    def configure_optimizers(self):
        return ZeroRedundancyOptimizer(self.parameters(), torch.optim.Adam, lr=0.01)
