"""A small job with every source of randomness and state, and ways to stop it."""

import contextlib
import itertools
import math
import random
import signal
from dataclasses import dataclass, field
from functools import partial

import lightning.pytorch as pl
import numpy as np
import torch
from lightning.pytorch.callbacks import EarlyStopping
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import Dataset
from torchmetrics import MeanMetric
from torchmetrics.classification import MulticlassAUROC

from lit_guide import ClassificationModule, GuideDataModule
from lit_guide.callbacks import Checkpoint
from tests.helpers import blobs, quiet_trainer

# It cuts the rate at every step but the first, so a step that is lost or doubled shows.
PLATEAU = partial(lr_scheduler.ReduceLROnPlateau, patience=0, threshold=0.9, factor=0.7)


class Stop(Exception):
    pass


class Augmented(Dataset):
    def __init__(self, size):
        self.samples, self.read = blobs(size), []

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        self.read.append(index)
        inputs, label = self.samples[index]
        return inputs + 0.1 * (torch.randn(4) + np.random.randn() + random.random()), label


class Module(ClassificationModule):
    def __init__(self, **options):
        torch.manual_seed(0)
        network = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 3))
        super().__init__(network, 3, **{"lr": 0.05, "seed": 1, "guard": False, **options})
        self.register_buffer("average", torch.zeros(3))
        self.spread = MeanMetric()

    def configure_metrics(self):
        return {**super().configure_metrics(), "auroc": MulticlassAUROC(3)}

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return [batch[0] + 0.01 * torch.randn_like(batch[0]), batch[1]]

    def step(self, batch):
        output = super().step(batch)
        if self.training:
            self.log("largest", output.preds.max(), on_step=False, on_epoch=True, sync_dist=True)
            self.spread(output.preds.std())
            self.log("spread", self.spread, on_step=False, on_epoch=True)
        return output

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.average.lerp_(self.model[-1].bias.detach(), 0.5)


class History(pl.loggers.Logger):
    """The logged epoch scores, with the step that each was logged under."""

    name, version = "history", None

    def __init__(self):
        super().__init__()
        self.rows = {}

    def log_hyperparams(self, *args, **kwargs):
        pass

    def log_metrics(self, metrics, step=None):
        self.rows.update({(step, name): value for name, value in metrics.items()})


class AtBatch(pl.Callback):
    """Acts at a hook of the run's n-th batch, counted from 1."""

    def __init__(self, number, act, hook="on_train_batch_end"):
        self.number, self.act, self.hook = number, act, hook

    def _maybe(self, trainer, hook):
        if hook == self.hook and trainer.fit_loop.total_batch_idx + 1 == self.number:
            self.act(trainer)

    def on_train_batch_start(self, trainer, *args):
        self._maybe(trainer, "on_train_batch_start")

    def on_train_batch_end(self, trainer, *args):
        self._maybe(trainer, "on_train_batch_end")


class AtCall(pl.Callback):
    """Acts at any hook's n-th call, counted from 1."""

    def __init__(self, hook, number, act):
        calls = itertools.count(1)
        setattr(self, hook, lambda trainer, *_, **__: next(calls) == number and act(trainer))


def preempt(trainer):
    signal.raise_signal(signal.SIGTERM)


def crash(trainer):
    raise Stop


def ask_to_stop(trainer):
    trainer.should_stop = True


@dataclass
class Job:
    size: int = 22
    patience: int | None = None
    module: dict = field(default_factory=dict)
    data: dict = field(default_factory=dict)
    trainer: dict = field(default_factory=dict)
    kind: type = Module

    def build(self, folder, callbacks=(), every_n_steps=1, **options):
        stoppers = []
        if self.patience is not None:
            stoppers = [EarlyStopping("val_loss", min_delta=9, patience=self.patience)]
        options = {"max_epochs": 3, "logger": History(), **self.trainer, **options}
        trainer = quiet_trainer(
            callbacks=[*callbacks, *stoppers, Checkpoint(folder, every_n_steps=every_n_steps)],
            enable_checkpointing=True,
            default_root_dir=folder,
            **options,
        )
        data = {"train": Augmented(self.size), "val": blobs(7, seed=1), "batch_size": 4}
        data = {
            key: v() if key == "train" and callable(v) else v
            for key, v in (data | self.data).items()
        }
        return trainer, self.kind(**self.module), GuideDataModule(**data)

    def run(self, folder, callbacks=(), ckpt_path=None, **options):
        trainer, module, data = self.build(folder, callbacks, **options)
        with contextlib.suppress(Stop):
            trainer.fit(module, data, ckpt_path=ckpt_path)
        return trainer


def outcome(trainer):
    """Everything that must equal an unbroken run's."""
    return {
        "weights": trainer.lightning_module.state_dict(),
        "optimizers": [optimizer.state_dict() for optimizer in trainer.optimizers],
        "schedulers": [c.scheduler.state_dict() for c in trainer.lr_scheduler_configs],
        "scaler": trainer.precision_plugin.state_dict(),
        "best": trainer.checkpoint_callback.best_model_score,
        "step": trainer.global_step,
    }


def differences(ours, theirs, path=""):
    """The paths at which two nested values aren't bit-identical."""
    if isinstance(ours, dict) and isinstance(theirs, dict) and ours.keys() == theirs.keys():
        return [p for key in ours for p in differences(ours[key], theirs[key], f"{path}/{key}")]
    if isinstance(ours, list) and isinstance(theirs, list) and len(ours) == len(theirs):
        return differences(dict(enumerate(ours)), dict(enumerate(theirs)), path)
    if isinstance(ours, torch.Tensor) and isinstance(theirs, torch.Tensor):
        return [] if torch.equal(ours, theirs) else [path]
    return [] if type(ours) is type(theirs) and ours == theirs else [f"{path}: {ours} {theirs}"]


def assert_same_run(resumed, unbroken, stopped=None, but=()):
    found = differences(outcome(resumed), outcome(unbroken))
    assert [path for path in found if not path.startswith(but)] == []
    if stopped is None:
        logged = resumed.logger.rows
        first = min((step for step, _ in logged), default=math.inf)
        later = {key: value for key, value in unbroken.logger.rows.items() if key[0] > first}
        assert not (logged.items() - unbroken.logger.rows.items()) | (
            later.items() - logged.items()
        )
    else:
        assert stopped.logger.rows | resumed.logger.rows == unbroken.logger.rows
