"""What the module's tests share: a one-line fit, a spy, and the plain PyTorch oracle."""

import re

import torch
from lightning.pytorch import Callback
from torch.nn import functional
from torch.utils.data import DataLoader

from lit_guide import ClassificationModule
from tests.helpers import blobs, mlp, quiet_trainer


def classifier(network=None, **options):
    return ClassificationModule(mlp() if network is None else network, 3, **options)


def loader(size=40, batch_size=8, seed=0):
    return DataLoader(blobs(size, seed=seed), batch_size=batch_size)


def fit(module, train=None, val=None, **trainer_options):
    trainer = quiet_trainer(**trainer_options)
    trainer.fit(module, loader() if train is None else train, val)
    return trainer


def table_row(output, name):
    """The start-up table's (value, source) for one setting."""
    (line,) = [line for line in output.splitlines() if line.startswith(f"{name}  ")]
    return tuple(re.split(r"\s{2,}", line)[1:])


class AtEachStep(Callback):
    """Records what `read(trainer, module)` returns just before each optimizer step."""

    def __init__(self, read):
        self.read = read
        self.seen = []

    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.seen.append(self.read(trainer, module))


def rates():
    return AtEachStep(lambda trainer, _: trainer.optimizers[0].param_groups[0]["lr"])


def gradient(module):
    return torch.cat([p.grad.flatten() for p in module.parameters() if p.grad is not None])


def plain_loop(
    network, batches, optimizer, *, epochs=1, window=1, clip=None, each_step=None, each_epoch=None
):
    """Trains on each window of batches as if it were one batch."""
    batches = list(batches)
    for _ in range(epochs):
        for start in range(0, len(batches), window):
            inputs, labels = map(torch.cat, zip(*batches[start : start + window], strict=True))
            optimizer.zero_grad()
            logits = network(inputs)
            functional.cross_entropy(logits.flatten(0, -2), labels.flatten()).backward()
            if clip:
                torch.nn.utils.clip_grad_norm_(network.parameters(), clip)
            optimizer.step()
            if each_step:
                each_step.step()
        if each_epoch:
            each_epoch.step()
    return network
