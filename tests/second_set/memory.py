"""Jobs for retained-graph, stray-tensor and device-mismatch ("meta" stands in for a GPU)."""

from collections import defaultdict, deque

import torch
import torch.nn.functional as F
from lightning.pytorch import Callback
from torch import nn

from .pipelines import Job, PictureJob, TextJob, mlp, table


class LossHistory(Job):
    """Appends every live loss to a list, to plot after the run."""

    expected = "retained-graph"

    def on_fit_start(self):
        self.history = []

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.history.append(loss)
        return loss


class Meter:
    def __init__(self):
        self.total, self.count = 0.0, 0

    def update(self, value, n):
        self.total += value * n
        self.count += n


class RunningTotal(TextJob):
    """Feeds the live loss to an average meter, whose sum chains all graphs together."""

    expected = "retained-graph"

    def on_fit_start(self):
        self.meters = {"loss": Meter()}

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.meters["loss"].update(loss, len(batch[0]))
        return loss


class ActivationRecorder(Callback):
    def __init__(self):
        self.seen = defaultdict(list)

    def on_train_epoch_start(self, trainer, module):
        if trainer.current_epoch == 1:
            module.net[0].register_forward_hook(self.record)

    def record(self, layer, inputs, output):
        if layer.training:
            self.seen["conv"].append({"activation": output})


class RecordedActivations(PictureJob):
    """From the second epoch, a callback's hook stores undetached activations."""

    expected = "retained-graph"

    def trainer_options(self):
        return {"callbacks": [ActivationRecorder()]}


class LastOutput(PictureJob):
    """Keeps only the latest logits, graph included."""

    expected = None

    def training_step(self, batch, batch_idx):
        logits = self(batch[0])
        self.last = {"logits": logits}
        return F.cross_entropy(logits, batch[1])


class RecentLosses(Job):
    """Keeps the last four live losses in a bounded queue."""

    expected = None

    def on_fit_start(self):
        self.recent = deque(maxlen=4)

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.recent.append(loss)
        return loss


class DetachedHistory(TextJob):
    """Collects detached losses and averages them at the end of each epoch."""

    expected = None

    def on_train_epoch_start(self):
        self.history = []

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.history.append(loss.detach())
        return loss

    def on_train_epoch_end(self):
        self.log("train_loss", torch.stack(self.history).mean())


class Positions(nn.Module):
    def __init__(self, device="cpu"):
        super().__init__()
        self.table = torch.sin(torch.arange(128.0, device=device)).view(16, 8)

    def forward(self, x):
        return x + self.table[: x.size(1)]


def encoder(positions):
    embed = nn.Sequential(nn.Embedding(50, 8), positions)
    return nn.Sequential(embed, nn.Flatten(), nn.Linear(80, 3))


class PlainPositionTable(TextJob):
    """A nested positional encoding keeps its table as a plain attribute."""

    expected = "stray-tensor"

    def build(self):
        return encoder(Positions())


class PlainClassWeights(PictureJob):
    """Class weights, a plain attribute, enter the loss after a warm-up epoch."""

    expected = "stray-tensor"

    def __init__(self):
        super().__init__()
        self.class_weights = torch.tensor([1.0, 2.0, 0.5])

    def loss(self, batch):
        weight = self.class_weights if self.current_epoch >= 1 else None
        return F.cross_entropy(self(batch[0]), batch[1], weight=weight)


class StatisticsInDict(Job):
    """Standardizes its input with tensors that it keeps in a dict."""

    expected = "stray-tensor"

    def __init__(self):
        super().__init__()
        x, _ = table()
        self.stats = {"mean": x.mean(0), "std": x.std(0)}

    def forward(self, x):
        return self.net((x - self.stats["mean"]) / self.stats["std"])


class ConstantsMovedAtUse(PictureJob):
    """Moves its plain constants to the input's device each time it uses them."""

    expected = None

    def __init__(self):
        super().__init__()
        self.mean, self.std = torch.full((1, 1, 1), 0.5), torch.full((1, 1, 1), 0.3)

    def forward(self, x):
        return self.net((x - self.mean.to(x.device)) / self.std.type_as(x))


class ScratchMask(TextJob):
    """Stores a mask on itself, computed anew from each batch before it is used."""

    expected = None

    def forward(self, x):
        self.mask = (x > 5).unsqueeze(-1).float()
        return self.net[2]((self.net[0](x) * self.mask).flatten(1))


class BufferAndBystander(Job):
    """Scales by a non-persistent buffer; its one plain tensor is only ever logged."""

    expected = None

    def __init__(self):
        super().__init__()
        self.register_buffer("scale", torch.linspace(0.5, 1.5, 8), persistent=False)
        self.class_counts = table()[1].bincount().float()

    def forward(self, x):
        return self.net(x * self.scale)

    def on_train_epoch_end(self):
        self.log("majority_share", float(self.class_counts.max() / self.class_counts.sum()))


class TableOnOtherDevice(TextJob):
    """A nested layer's position table was left on another device."""

    expected = "device-mismatch"

    def build(self):
        return encoder(Positions("meta"))


class LateWeightsOnOtherDevice(Job):
    """From the second epoch, the loss uses weights that a dict holds on another device."""

    expected = "device-mismatch"

    def __init__(self):
        super().__init__()
        self.extras = {"penalty": torch.ones(3, device="meta")}

    def training_step(self, batch, batch_idx):
        logits = self(batch[0])
        loss = F.cross_entropy(logits, batch[1])
        if self.current_epoch >= 1:
            loss = loss + (logits.square() * self.extras["penalty"]).mean()
        return loss


class PrototypeProbe(Callback):
    def __init__(self):
        self.prototype = torch.ones(3, device="meta")

    def on_validation_batch_end(self, trainer, module, outputs, batch, batch_idx):
        module.log("spread", (module(batch[0]) - self.prototype).abs().mean())


class CallbackOnOtherDevice(PictureJob):
    """A validation callback compares outputs with a tensor of its own on another device."""

    expected = "device-mismatch"

    def trainer_options(self):
        return {"callbacks": [PrototypeProbe()]}


class ShapeTemplate(Job):
    """Keeps a tensor on another device and reads only its shape."""

    expected = None

    def __init__(self):
        super().__init__()
        self.template = torch.empty(8, device="meta")

    def forward(self, x):
        return self.net(x.view(-1, *self.template.shape))


class MaterializedLater(Job):
    """Builds its layers on the meta device and materializes them before training."""

    expected = None

    def build(self):
        with torch.device("meta"):
            return mlp()

    def configure_model(self):
        if self.net[0].weight.is_meta:
            self.net.to_empty(device="cpu")
            self.net[0].reset_parameters()
            self.net[2].reset_parameters()


class HandledDeviceError(Job):
    """Catches the device error from a stale offset and falls back on a fresh one."""

    expected = None

    def forward(self, x):
        try:
            x = x + torch.full((8,), 0.1, device="meta")
        except RuntimeError:
            x = x + torch.full((8,), 0.1, device=x.device)
        return self.net(x)
