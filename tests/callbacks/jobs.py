"""Plain Lightning jobs for the callbacks to watch."""

from pathlib import Path

import lightning.pytorch as pl
import torch
from torch import nn
from torch.utils.data import DataLoader

from lit_guide.callbacks import Guard
from tests.helpers import blobs, mlp, quiet_trainer


def loader(size=16, batch_size=4, **options):
    """Four batches, unless told otherwise."""
    return DataLoader(blobs(size), batch_size=batch_size, **options)


class Steps:
    """A textbook module, to be mixed with the LightningModule of either namespace."""

    def __init__(self, net=None):
        super().__init__()
        self.net = mlp(dropout=0.5) if net is None else net
        self.lr = 0.1

    def forward(self, inputs):
        return self.net(inputs)

    def loss(self, batch):
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.log("train_loss", loss, on_step=False, on_epoch=True)
        return loss

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("val_loss", self.loss(batch))

    def test_step(self, batch, batch_idx):
        self.log("test_loss", self.loss(batch))

    def predict_step(self, batch, batch_idx):
        return self(batch[0])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=self.lr)


class Plain(Steps, pl.LightningModule):
    pass


class Scripted(Plain):
    """Logs the given scores, one per validation, so a test knows which is the best."""

    def __init__(self, *scores, name="val_loss"):
        super().__init__()
        self.scores, self.name = list(scores), name

    def on_validation_start(self):
        self.score = -99.0 if self.trainer.sanity_checking else float(self.scores.pop(0))

    def validation_step(self, batch, batch_idx):
        self.log(self.name, self.score, batch_size=1)


def score_by_hand(module, train_mode=False, grad=False):
    """An evaluation loop, which is sound unless told otherwise."""
    was_training = module.training
    module.train(train_mode)
    with torch.set_grad_enabled(grad):
        batches = ([part.to(module.device) for part in batch] for batch in loader(8))
        total = sum(module.loss(batch).item() for batch in batches)
    module.train(was_training)
    return total


def at(hook, action):
    """A callback that calls `action(module)` in one hook."""
    method = {hook: lambda self, trainer, module, *args, **kwargs: action(module)}
    return type("At", (pl.Callback,), method)()


def fit(module, *callbacks, validate=True, ckpt_path=None, **options):
    """Four batches an epoch, with checkpointing on if a callback needs it."""
    saves = any(isinstance(callback, pl.callbacks.Checkpoint) for callback in callbacks)
    options.setdefault("enable_checkpointing", saves)
    trainer = quiet_trainer(callbacks=list(callbacks), **options)
    trainer.fit(module, loader(), loader(8) if validate else None, ckpt_path=ckpt_path)
    return trainer


def seen_at(hook, read, module=None, **options):
    seen = []
    fit(module or Plain(), at(hook, lambda module: seen.append(read(module))), **options)
    return seen


def findings(module, *callbacks, **options):
    """What the two rules of EvalModeAssertion find in a fit, as (rule, severity, where)."""
    guard = Guard(select=["train-mode-in-eval", "grad-in-eval"])
    fit(module, *callbacks, guard, **options)
    return [(finding.rule, finding.severity, finding.where) for finding in guard.findings]


def saved_step(path):
    return torch.load(path, weights_only=True)["global_step"]


def checkpoint_files(folder="."):
    """The bytes of every checkpoint below a folder, by relative path."""
    return {p.relative_to(folder).as_posix(): p.read_bytes() for p in Path(folder).rglob("*.ckpt")}
