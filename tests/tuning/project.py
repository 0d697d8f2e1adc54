"""A user's classes, each with a fault that one technique brings out."""

import os
import signal
import time
from pathlib import Path

import lightning.pytorch as pl
import torch
from lightning.pytorch.cli import OptimizerCallable
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset

from lit_guide import GuideModule
from lit_guide._tuning.pacing import Pacer
from tests.command.project import Blobs, Net, PlainModule


class SlowBlobs(Blobs):
    def __getitem__(self, index):
        time.sleep(0.01)
        return super().__getitem__(index)


class FaultyInBf16(Net):
    def __init__(self, fault: str):
        super().__init__()
        self.fault, self.steps = fault, 0

    def forward(self, inputs):
        scores = super().forward(inputs)
        if not torch.is_autocast_enabled("cpu") or not self.training:
            return scores
        self.steps += 1
        Path("pid").write_text(str(os.getpid()))
        if self.fault == "late raise" and self.steps > 6:
            raise ValueError("[red]no[/bold] $x^$ bf16\rmodel: here\nsecond line")
        if self.fault == "segfault":
            # Some libraries, such as Open MPI, bring a handler that would let this pass.
            signal.signal(signal.SIGSEGV, signal.SIG_DFL)
            os.kill(os.getpid(), signal.SIGSEGV)
        if self.fault == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        if self.fault == "memory":
            torch.empty(2**50)
        if self.fault == "hang":
            time.sleep(600)
        if self.fault == "gradients":
            return scores + 0.5 * (scores - scores.detach())
        return scores * (8 if self.fault == "loss" else 1)


class Broken(Net):
    def forward(self, inputs):
        return {}["missing"]


class Images(Dataset):
    def __len__(self):
        return 21

    def __getitem__(self, index):
        return torch.randn(3, 8, 8), index % 3


class DropsEverywhere(nn.Module):
    """Each mask and draw would differ under channels_last, in bf16 or compiled."""

    def __init__(self, compiled_scale: float = 1.0):
        super().__init__()
        self.conv = nn.Sequential(nn.Conv2d(3, 8, 3), nn.Dropout(0.5))
        self.attention = nn.MultiheadAttention(8, 2, dropout=0.5, batch_first=True)
        self.head = nn.Linear(8, 3)
        self.compiled_scale = compiled_scale

    def forward(self, images):
        maps = nn.functional.dropout(self.conv(images), 0.5, self.training)
        tokens = (maps + torch.randn_like(maps)).flatten(2).transpose(1, 2)
        scores = self.head(self.attention(tokens, tokens, tokens)[0][:, 0])
        return scores * self.compiled_scale if torch.compiler.is_compiling() else scores


class HastyWhenFused(torch.optim.SGD):
    def __init__(self, params, lr: float = 0.1, fused: bool = False):
        super().__init__(params, lr=2 * lr if fused else lr)


class PlainWithOptimizer(PlainModule):
    def __init__(self, model: nn.Module, optimizer: OptimizerCallable):
        super().__init__(model)
        self.make_optimizer = optimizer

    def configure_optimizers(self):
        return self.make_optimizer(self.parameters())


class NoisyBlobs(Blobs):
    def __getitem__(self, index):
        inputs, label = super().__getitem__(index)
        return inputs + torch.randn(4), label


class PlainNoisyData(pl.LightningDataModule):
    def __init__(self, num_workers: int = 0):
        super().__init__()
        self.num_workers = num_workers

    def train_dataloader(self):
        return DataLoader(NoisyBlobs(400), batch_size=4, num_workers=self.num_workers)


class Sizes(pl.Callback):
    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        with open("sizes", "a") as file:
            print(len(batch[0]), file=file)


class OneOutput(Net):
    def forward(self, inputs):
        return super().forward(inputs)[:, 0]


class Stream(IterableDataset):
    def __iter__(self):
        return iter(Blobs())


class PlainStream(PlainNoisyData):
    def train_dataloader(self):
        return DataLoader(Stream(), batch_size=4, num_workers=self.num_workers)


class Closed(GuideModule):
    """It passes no options on."""

    def __init__(self):
        super().__init__()
        self.net = Net()

    def step(self, batch):
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])


class OwnDefault(Closed):
    """Its optimizer's arguments are in no config."""

    def __init__(self, optimizer: OptimizerCallable = lambda p: torch.optim.SGD(p, momentum=0.7)):
        GuideModule.__init__(self, optimizer=optimizer)
        self.net = Net()


class Metronome(pl.Callback):
    """Gives a trial a clock by which a step takes 0.1 s, shared among the loader's workers."""

    def on_train_start(self, trainer, pl_module):
        self.now = 0.0
        for pacer in trainer.callbacks:
            if isinstance(pacer, Pacer):
                pacer._now = lambda wait=True: self.now

    def on_train_batch_start(self, trainer, *_):
        self.now += 0.1 / max(1, trainer.train_dataloader.num_workers)
