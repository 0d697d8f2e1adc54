"""A job that is far longer than a check, and a check of it in this process."""

from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import lightning.pytorch as pl
import torch
from torch import nn
from torch.utils.data import DataLoader

from lit_guide._checking.session import Session
from lit_guide.callbacks import GuardError
from tests.helpers import blobs, mlp


def long_job_of(namespace):
    class Long(namespace.LightningModule):
        """A sound job with 500 batches in an epoch."""

        def __init__(self):
            super().__init__()
            self.net, self.seen = mlp(dropout=0.2), []

        def loss(self, batch):
            return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

        def training_step(self, batch, batch_idx):
            self.seen.append((self.current_epoch, batch_idx))
            return self.loss(batch)

        def validation_step(self, batch, batch_idx):
            self.log("val_loss", self.loss(batch))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.05)

        def train_dataloader(self):
            return DataLoader(blobs(4000), batch_size=8, shuffle=True)

        def val_dataloader(self):
            return DataLoader(blobs(400, seed=1), batch_size=8)

    return Long


Long = long_job_of(pl)


@contextmanager
def session():
    with TemporaryDirectory() as scratch, Session(scratch) as opened:
        yield opened


def check(job, namespace=pl, **options):
    with session() as opened:
        with suppress(GuardError):
            namespace.Trainer(**{"accelerator": "cpu", "max_epochs": 100, **options}).fit(job)
        return opened.outcome()


def alarms(outcome):
    return [finding.rule for finding in outcome.findings if finding.severity != "hint"]


def contents(folder="."):
    """Every file's bytes and every folder."""
    return {path: path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}
