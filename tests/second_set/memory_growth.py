"""Jobs for memory-growth. Each runs 100 steps, as growth takes time to tell from warm-up."""

from collections import OrderedDict, deque

import numpy as np
import torch
from lightning.pytorch import Callback
from torchmetrics import CatMetric

from .pipelines import Job, rows, shuffled

MIB_OF_FLOATS = 2**18


class LongJob(Job):
    def train_dataloader(self):
        return shuffled(rows(200))

    def trainer_options(self):
        return {"max_epochs": 4}

    def features(self, batch):
        """A fresh MiB, without a graph."""
        return batch[0].flatten().repeat(MIB_OF_FLOATS // batch[0].numel())


class Notebook:
    def __init__(self):
        self.pages = {}


class FeaturesByStep(LongJob):
    """A helper object files a detached MiB under every step's number."""

    expected = "memory-growth"

    def on_fit_start(self):
        self.notebook = Notebook()

    def training_step(self, batch, batch_idx):
        self.notebook.pages[self.global_step] = {"features": self.features(batch)}
        return self.loss(batch)


class Frames(Callback):
    def __init__(self):
        self.video = np.zeros((0, 512, 512), dtype=np.float32)

    def on_train_batch_end(self, trainer, module, *_):
        frame = np.full((1, 512, 512), trainer.global_step, dtype=np.float32)
        self.video = np.concatenate([self.video, frame])


class GrowingVideo(LongJob):
    """A callback joins a frame to one ever longer NumPy array."""

    expected = "memory-growth"

    def trainer_options(self):
        return {"max_epochs": 4, "callbacks": [Frames()]}


class MetricNeverReset(LongJob):
    """A metric that keeps all its inputs is fed on every step, and never reset."""

    expected = "memory-growth"

    def __init__(self):
        super().__init__()
        self.seen = torch.nn.ModuleDict({"features": CatMetric()})

    def training_step(self, batch, batch_idx):
        self.seen["features"].update(self.features(batch))
        return self.loss(batch)


class ReplayQueue(LongJob):
    """A bounded queue fills during the first 70 steps."""

    expected = None

    def on_fit_start(self):
        self.replay = deque(maxlen=70)

    def training_step(self, batch, batch_idx):
        self.replay.append(self.features(batch))
        return self.loss(batch)


class EvictingCache(LongJob):
    """A hand-written cache drops its oldest entry once it has forty."""

    expected = None

    def on_fit_start(self):
        self.cache = OrderedDict()

    def training_step(self, batch, batch_idx):
        self.cache[self.global_step] = self.features(batch)
        if len(self.cache) > 40:
            self.cache.popitem(last=False)
        return self.loss(batch)


class ClearedEachEpoch(LongJob):
    """Collects features over one long epoch, for a summary at its end, and then lets them go."""

    expected = None

    def train_dataloader(self):
        return shuffled(rows(800))

    def trainer_options(self):
        return {"max_epochs": 1}

    def on_fit_start(self):
        self.collected = []

    def training_step(self, batch, batch_idx):
        self.collected.append(self.features(batch))
        return self.loss(batch)

    def on_train_epoch_end(self):
        self.log("feature_mean", sum(part.mean() for part in self.collected) / len(self.collected))
        self.collected.clear()
