"""Jobs whose evaluation changes state or builds a graph."""

import torch
import torch.nn.functional as F
from lightning.pytorch import Callback
from torch import nn
from torch.utils.data import DataLoader
from torchmetrics.classification import MulticlassAccuracy

from .models import IMAGE, SEQUENCE, Job, ManualJob, Recurrent, Transformer, VaeJob, accuracy, cnn


class RunningCenter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(10))

    def forward(self, x):
        centered = x - self.mean
        self.mean.lerp_(x.detach().mean((0, 1)), 0.1)
        return centered


class NormalizerLearnsFromValidation(Job):
    """A hand-written input normalizer updates its running mean in both modes."""

    expected = "state-changed-in-eval"
    shape = SEQUENCE

    def build(self):
        return nn.Sequential(RunningCenter(), Recurrent())


class HeadImprintedInValidation(ManualJob):
    """From the second epoch, validation pulls class weights towards its own features."""

    expected = "state-changed-in-eval"

    def validation_step(self, batch, batch_idx):
        super().validation_step(batch, batch_idx)
        if self.current_epoch >= 1:
            x, y = batch
            self.net[2].weight.data.index_add_(0, y, self.net[:2](x), alpha=0.01)


class Average(Callback):
    def __init__(self, clone):
        self.clone = clone

    def on_fit_start(self, trainer, module):
        self.average = [p.detach().clone() for p in module.parameters()]

    def on_train_batch_end(self, trainer, module, *args):
        for average, p in zip(self.average, module.parameters(), strict=False):
            average.lerp_(p.detach(), 0.1)

    def on_validation_start(self, trainer, module):
        self.backup = [p.data.clone() if self.clone else p.data for p in module.parameters()]
        for average, p in zip(self.average, module.parameters(), strict=False):
            p.data.copy_(average)

    def on_validation_end(self, trainer, module):
        for saved, p in zip(self.backup, module.parameters(), strict=False):
            p.data.copy_(saved)


class AverageNeverSwappedBack(Job):
    """An averaging callback keeps aliases as its backup, so validation overwrites the weights."""

    expected = "state-changed-in-eval"

    def trainer_options(self):
        return {"callbacks": [Average(clone=False)]}


class AverageSwappedBack(Job):
    """An averaging callback swaps its weights in for validation and back afterwards."""

    expected = None

    def trainer_options(self):
        return {"callbacks": [Average(clone=True)]}


class MetricStateInBuffers(Job):
    """Validation fills a torchmetrics metric and a confusion matrix held as a buffer."""

    expected = None

    def __init__(self):
        super().__init__()
        self.accuracy = MulticlassAccuracy(3)
        self.register_buffer("confusion", torch.zeros(3, 3))

    def on_validation_epoch_start(self):
        self.confusion.zero_()

    def validation_step(self, batch, batch_idx):
        x, y = batch
        guess = self(x).argmax(1)
        self.accuracy.update(guess, y)
        self.confusion += torch.bincount(3 * y + guess, minlength=9).view(3, 3)
        self.log("val_acc", self.accuracy)


class CachedPositions(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("table", torch.zeros(0, 10), persistent=False)

    def forward(self, x):
        length = x.shape[1]
        if length > len(self.table):
            self.table = torch.outer(torch.arange(length), 0.5 ** torch.arange(10)).sin().to(x)
        return x + self.table[:length]


class CacheGrowsInValidation(Job):
    """A cached position table grows when validation brings longer sequences."""

    expected = None
    shape = SEQUENCE

    def build(self):
        return nn.Sequential(CachedPositions(), Recurrent())

    def val_dataloader(self):
        return DataLoader(self.dataset(48, seed=2, shape=(9, 10)), batch_size=16)

    def trainer_options(self):
        return {"num_sanity_val_steps": 0}


class ScoreWithGraph(Callback):
    def on_train_epoch_end(self, trainer, module):
        module.eval()
        module.log("holdout_acc", accuracy(module, module.val_dataloader()))
        module.train()


class CallbackForgetsNoGrad(Job):
    """A callback scores a CNN in eval mode but without no_grad."""

    expected = "grad-in-eval"
    shape = IMAGE

    def build(self):
        return cnn()

    def trainer_options(self):
        return {"callbacks": [ScoreWithGraph()]}


class LeftoverEnableGrad(Job):
    """Validation enables autograd for a saliency map that is no longer computed."""

    expected = "grad-in-eval"
    shape = SEQUENCE

    def build(self):
        return Transformer()

    @torch.enable_grad()
    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(*batch).item())

    def trainer_options(self):
        return {"inference_mode": False}


class NoGradNeverEntered(ManualJob):
    """From the second epoch, a hook scores after calling no_grad() as a bare statement."""

    expected = "grad-in-eval"
    shape = SEQUENCE

    def build(self):
        return Recurrent()

    def on_train_epoch_end(self):
        if self.current_epoch >= 1:
            self.eval()
            torch.no_grad()
            batches = ([part.to(self.device) for part in b] for b in self.val_dataloader())
            self.log("holdout_loss", sum(self.loss(*b).item() for b in batches))
            self.train()


class ForcesFromEnergy(Job):
    """Forces are the gradient of a predicted energy, in validation too."""

    expected = None

    def build(self):
        return nn.Sequential(nn.Linear(10, 12), nn.SiLU(), nn.Linear(12, 1, bias=False))

    def target(self, x):
        return -x.sin()

    @torch.enable_grad()
    def loss(self, x, y):
        x = x.clone().requires_grad_()
        (slope,) = torch.autograd.grad(self(x).sum(), x, create_graph=self.training)
        return F.mse_loss(-slope, y)

    def trainer_options(self):
        return {"inference_mode": False}


class Saliency(Callback):
    def on_train_epoch_end(self, trainer, module):
        module.eval()
        for x, y in module.val_dataloader():
            x, y = x.to(module.device), y.to(module.device)
            module(x.requires_grad_()).gather(1, y[:, None]).sum().backward()
            self.maps = x.grad.abs().amax(1)
        module.zero_grad()
        module.train()


class SaliencyMaps(Job):
    """A callback backpropagates class scores to held-out images."""

    expected = None
    shape = IMAGE

    def build(self):
        return cnn()

    def trainer_options(self):
        return {"callbacks": [Saliency()]}


class LatentRefinement(VaeJob):
    """Validation refines each latent by gradient descent before scoring it."""

    expected = None

    def validation_step(self, batch, batch_idx):
        x = batch[0]
        z = self.net.encoder(x)[:, :4].clone().requires_grad_()
        optimizer = torch.optim.SGD([z], lr=0.1)
        with torch.enable_grad():
            for _ in range(3):
                optimizer.zero_grad()
                F.mse_loss(self.net.decoder(z), x, reduction="sum").backward(inputs=[z])
                optimizer.step()
        self.log("val_loss", F.mse_loss(self.net.decoder(z), x))

    def trainer_options(self):
        return {"inference_mode": False}
