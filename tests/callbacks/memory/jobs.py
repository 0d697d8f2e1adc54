"""Jobs whose memory is easy to work out by hand."""

import lightning.pytorch as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lit_guide.callbacks import MemoryReport
from tests.helpers import quiet_trainer, weights

MIB = 2**20
ROWS, IN, WIDE, OUT = 32, 64, 256, 16
WEIGHTS = 4 * (IN * WIDE + WIDE + WIDE * OUT + OUT)
# The first layer's input, the ReLU's output, which the last layer shares, and what is squared.
ACTIVATIONS = 4 * ROWS * (IN + WIDE + OUT)


def network():
    return nn.Sequential(nn.Linear(IN, WIDE), nn.ReLU(), nn.Linear(WIDE, OUT))


class Squares(pl.LightningModule):
    """Minimizes the square of its network's output."""

    def __init__(self, net=None):
        super().__init__()
        self.net = network() if net is None else net

    def forward(self, inputs):
        return self.net(inputs)

    def training_step(self, batch):
        return self(batch[0]).square().mean()

    def validation_step(self, batch):
        self(batch[0])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def rows(batches=4, size=ROWS, **options):
    return DataLoader(TensorDataset(torch.randn(batches * size, IN)), size, **options)


def report_of(build, data=rows, **options):
    """Also shows that the weights come out as they do without a report."""
    trained = []
    report = MemoryReport()
    for callbacks in ([report], []):
        torch.manual_seed(0)
        module = build()
        quiet_trainer(callbacks=callbacks, limit_val_batches=0, **options).fit(module, data())
        trained.append(weights(module))
    assert torch.equal(*trained)
    return report
