"""A job with a known slow place. `Slow.at` names it, and each such place calls `spend`."""

import time

import lightning.pytorch as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from tests.command.project import Blobs, Net


class Slow:
    """Where the job is slow, and how it spends its time there."""

    at = frozenset()
    seconds = 0.02
    wait = staticmethod(time.sleep)


def spend(place, factor=1):
    if place in Slow.at:
        Slow.wait(factor * Slow.seconds)


class Brake(torch.autograd.Function):
    @staticmethod
    def forward(ctx, values):
        return values.clone()

    @staticmethod
    def backward(ctx, gradient):
        spend("backward")
        return gradient


class Middle(nn.Module):
    def forward(self, values):
        spend("forward")
        return Brake.apply(values)


class Network(nn.Module):
    def __init__(self, name: str = "middle"):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 8))
        self.body.add_module(name, Middle())
        self.head = nn.Linear(8, 3)

    def forward(self, inputs):
        return self.head(self.body(inputs))


class Stepper(torch.optim.SGD):
    def step(self, closure=None):
        loss = closure() if closure else None
        spend("optimizer")
        with torch.no_grad():
            for weight in self.param_groups[0]["params"]:
                weight -= 0.01 * weight.grad
        return loss


class Plotter(pl.Callback):
    def on_train_batch_end(self, trainer, *_):
        spend("callback")
        if trainer.global_step % 5 == 0:
            spend("callback now and then", factor=5)
        if trainer.global_step == 25:
            spend("callback once", factor=50)

    def on_train_epoch_end(self, trainer, module):
        spend("epoch end", factor=20)


def collate(samples):
    spend("loader")
    return torch.utils.data.default_collate(samples)


class Stream(IterableDataset):
    """It can be read only once."""

    def __init__(self, size):
        self.samples = (Blobs()[index % 40] for index in range(size))

    def __iter__(self):
        return self.samples


class Data(pl.LightningDataModule):
    def __init__(self, batches: int = 5, workers: int = 0, is_stream: bool = False):
        super().__init__()
        self.samples = (Stream if is_stream else Blobs)(8 * batches)
        self.workers = workers

    def train_dataloader(self):
        return DataLoader(self.samples, 8, collate_fn=collate, num_workers=self.workers)

    def val_dataloader(self):
        return DataLoader(Blobs(8), 8)

    def on_after_batch_transfer(self, batch, dataloader_idx):
        spend("transfer")
        return batch


class Automatic(pl.LightningModule):
    def __init__(self, name: str = "middle"):
        super().__init__()
        self.net = Network(name)

    def loss(self, batch):
        spend("step")
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def training_step(self, batch):
        return self.loss(batch)

    def on_train_batch_start(self, batch, batch_idx):
        spend("hook")

    def validation_step(self, batch):
        spend("validation", factor=10)
        self.log("val_loss", self.net.head(torch.ones(8)).sinh().sum())

    def configure_optimizers(self):
        return Stepper(self.parameters())


class Manual(Automatic):
    def __init__(self, style: str = "lightning"):
        super().__init__()
        self.automatic_optimization, self.style = False, style

    def training_step(self, batch):
        optimizer = self.optimizers(use_pl_optimizer=self.style != "bare")

        def closure():
            optimizer.zero_grad()
            loss = self.loss(batch)
            loss.backward() if self.style == "bare" else self.manual_backward(loss)
            return loss

        if self.style == "closure":
            optimizer.step(closure)
        else:
            closure()
            optimizer.step()


class FetchesItself(Automatic):
    def training_step(self, dataloader_iter):
        return self.loss(next(dataloader_iter)[0])

    def validation_step(self, dataloader_iter):
        next(dataloader_iter)


class OneCycle(Automatic):
    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters())
        steps = self.trainer.estimated_stepping_batches
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=steps)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class TableByEpoch(Automatic):
    def training_step(self, batch):
        return self.loss(batch) * [1.0][self.current_epoch]


class Exporting(Automatic):
    def on_train_end(self):
        torch.save(self.state_dict(), "precious.pt")


class StopsItself(Exporting):
    def on_train_epoch_end(self):
        self.trainer.should_stop = True


class Broken(Automatic):
    def training_step(self, batch):
        return self.loss(batch) * (1 / (2 - self.global_step))


class CompiledBody(Automatic):
    def __init__(self):
        super().__init__()
        self.net.body = torch.compile(nn.Sequential(nn.Linear(4, 8), nn.Tanh()), backend="eager")


class CompiledInPlace(Automatic):
    def __init__(self):
        super().__init__()
        self.net = Net()
        self.net.compile(backend="eager")

    def validation_step(self, batch):
        pass


class Evaluator(pl.Callback):
    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        module.loss(batch).backward()


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Linear(1, 64), nn.Linear(64, 3)
        layer = nn.TransformerEncoderLayer(64, 4, 1024, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 3)

    def forward(self, inputs):
        return self.head(self.encoder(self.embed(inputs.repeat(1, 8)[..., None])).mean(1))
