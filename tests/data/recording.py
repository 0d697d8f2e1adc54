"""Records what a real Trainer reads from a data module."""

import torch
from lightning.pytorch import LightningModule

from tests.helpers import quiet_trainer


class Recorder(LightningModule):
    """A plain module, to show that the data module needs no GuideModule."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.epochs = {}

    def training_step(self, batch):
        self.epochs.setdefault(self.current_epoch, []).extend(rows([batch]))
        return self.weight * torch.rand(())

    def validation_step(self, batch):
        pass

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


def rows(loader):
    return [row for batch in loader for row in zip(*(c.tolist() for c in batch), strict=True)]


def indices(loader):
    return [row[0] for row in rows(loader)]


def epochs_of(data, count=2, ckpt_path=None):
    recorder, trainer = Recorder(), quiet_trainer(max_epochs=count, limit_val_batches=0)
    trainer.fit(recorder, data, ckpt_path=ckpt_path)
    trainer.save_checkpoint("run.ckpt")
    return recorder.epochs
