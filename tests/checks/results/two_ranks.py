"""Jobs for two processes. As a script, it runs them all and writes down their findings."""

import json
from functools import partial
from pathlib import Path

import lightning.pytorch as pl
import torch
import torchmetrics as tm
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from torch import nn

from lit_guide.callbacks import Guard
from tests.checks.jobs import Job, run_job


class Twin(Job):
    """Makes its mistake only if it is faulty."""

    def __init__(self, faulty):
        super().__init__()
        self.faulty = faulty


class UnsyncedLoss(Twin):
    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch), sync_dist=not self.faulty)
        self.log("unmonitored", self.loss(batch))

    def trainer_options(self):
        return {"callbacks": [ModelCheckpoint(monitor="val_loss")]}


class UnsyncedMetric(Twin):
    def __init__(self, faulty):
        super().__init__(faulty)
        self.mean = tm.MeanMetric(sync_on_compute=not faulty)

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.mean.update(loss.detach())
        self.log("train_mean", self.mean, on_step=False, on_epoch=True)
        return loss

    def trainer_options(self):
        return {"callbacks": [EarlyStopping("train_mean")]}


class UnsyncedPlateau(Twin):
    def validation_step(self, batch, batch_idx):
        self.latest = self.loss(batch)

    def on_validation_epoch_end(self):
        self.log("by_hand", self.latest if self.faulty else self.all_gather(self.latest).mean())

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
        return {"optimizer": optimizer, "lr_scheduler": scheduler, "monitor": "by_hand"}


class Shrink(pl.Callback):
    def on_train_epoch_start(self, trainer, module):
        if trainer.current_epoch == 2 and (trainer.is_global_zero or not module.faulty):
            module.net[0].weight.data.mul_(0.99)


class EditedOnOneRank(Twin):
    def trainer_options(self):
        return {"callbacks": [Shrink()]}


class RateByRank(Twin):
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05 + 0.01 * self.global_rank * self.faulty)


class UnfrozenLate(Twin):
    def __init__(self, faulty):
        super().__init__(faulty)
        self.net[0].requires_grad_(not faulty)

    def on_train_epoch_start(self):
        if self.current_epoch == 1:
            self.net[0].requires_grad_(True)


class OwnToEachRank(Twin):
    """Running statistics differ, as does what DDP is told to ignore, and rank 0's final weights."""

    def __init__(self, faulty):
        super().__init__(faulty)
        self.net.insert(1, nn.BatchNorm1d(8))
        ignore = nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model
        ignore(self, [] if faulty else ["net.0.bias"])

    def on_train_epoch_start(self):
        self.net[0].bias.data += 0.1 * self.global_rank

    def on_train_end(self):
        self.net[0].weight.data += self.global_rank


UNSYNCED = {UnsyncedLoss: "val_loss", UnsyncedMetric: "train_mean", UnsyncedPlateau: "by_hand"}
APART = {
    EditedOnOneRank: "net.0.weight",
    RateByRank: "net.0.weight",
    UnfrozenLate: "net.0.weight",
    OwnToEachRank: "net.0.bias",
}


class Record(pl.Callback):
    def __init__(self, guard, name):
        self.guard, self.name = guard, name

    def teardown(self, trainer, module, stage):
        if trainer.is_global_zero:
            found = [[f.rule, f.where] for f in self.guard.findings if f.severity != "hint"]
            found += [[rule, "failed"] for rule in self.guard.failed_checks]
            Path(f"{self.name}.json").write_text(json.dumps(found))


if __name__ == "__main__":
    for job in (*UNSYNCED, *APART):
        for faulty in (True, False):
            guard = Guard(raise_on=None)
            record = Record(guard, f"{job.__name__}-{faulty}")
            run_job(partial(job, faulty), guard, record, devices=2, strategy="ddp_fork")
