"""Jobs for train mode and dropout during evaluation."""

import torch
import torch.nn.functional as F
from lightning.pytorch import Callback
from torch import nn
from torch.utils.data import DataLoader

from .models import IMAGE, SEQUENCE, GanJob, Job, ManualJob, Recurrent, VaeJob, accuracy, cnn, mlp


class ScoreInCurrentMode(Callback):
    @torch.no_grad()
    def on_train_epoch_end(self, trainer, module):
        module.log("holdout_acc", accuracy(module, module.val_dataloader()))


class CallbackForgetsEval(Job):
    """A callback scores a model with dropout and never calls eval()."""

    expected = "train-mode-in-eval"

    def build(self):
        return mlp(10, 3, nn.Dropout(0.3))

    def trainer_options(self):
        return {"callbacks": [ScoreInCurrentMode()]}


class HelperRestoresTrainMode(ManualJob):
    """A preview helper ends with train(), so a stacked LSTM validates with dropout."""

    expected = "train-mode-in-eval"
    shape = SEQUENCE

    def build(self):
        return Recurrent(num_layers=2, dropout=0.4)

    def preview(self, x):
        self.net.eval()
        self.examples = self(x).argmax(1).tolist()
        self.net.train()

    def validation_step(self, batch, batch_idx):
        if batch_idx == 0:
            self.preview(batch[0])
        super().validation_step(batch, batch_idx)


class FinalTestInTrainMode(Job):
    """An emptied hook leaves a CNN's BatchNorm in train mode during the final test."""

    expected = "train-mode-in-eval"
    shape = IMAGE

    def build(self):
        return cnn()

    def on_test_model_eval(self):
        pass

    def test_step(self, batch, batch_idx):
        self.log("test_loss", self.loss(*batch))

    def run(self, trainer):
        trainer.fit(self)
        trainer.test(self, DataLoader(self.dataset(48, seed=3), batch_size=16), verbose=False)


class ModeCannotMatter(Job):
    """A callback scores in train mode, with p=0 and a norm without running statistics."""

    expected = None
    shape = IMAGE

    def build(self):
        return nn.Sequential(nn.Dropout2d(0.0), cnn(nn.InstanceNorm2d))

    def trainer_options(self):
        return {"callbacks": [ScoreInCurrentMode()]}


class MonteCarloDropout(Job):
    """Validation switches dropout on and averages eight samples for each batch."""

    expected = None

    def build(self):
        return mlp(10, 3, nn.Dropout(0.3))

    def validation_step(self, batch, batch_idx):
        x, y = batch
        self.net[2].train()
        probabilities = torch.stack([self(x).softmax(1) for _ in range(8)]).mean(0)
        self.net[2].eval()
        self.log("val_loss", F.nll_loss(probabilities.log(), y))


class RecalibratedBatchNorm(Job):
    """BatchNorm statistics are estimated afresh from training data after each epoch."""

    expected = None
    shape = IMAGE

    def build(self):
        return cnn()

    def on_train_epoch_end(self):
        torch.optim.swa_utils.update_bn(self.train_dataloader(), self.net, self.device)


class FunctionalDropout(Job):
    """F.dropout is called without its training argument."""

    expected = "random-in-eval"

    def forward(self, x):
        return self.net[2](F.dropout(self.net[:2](x), 0.3))


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(10, 30, bias=False)

    def forward(self, x):
        q, k, v = self.qkv(x).unsqueeze(1).chunk(3, dim=-1)
        return x + F.scaled_dot_product_attention(q, k, v, dropout_p=0.2).squeeze(1)


class AttentionDropoutAlwaysOn(Job):
    """A nested attention block passes dropout_p whatever its mode."""

    expected = "random-in-eval"
    shape = SEQUENCE

    def build(self):
        return nn.Sequential(nn.Sequential(Attention()), nn.Flatten(), nn.Linear(60, 3))


class DropPath(nn.Module):
    def __init__(self):
        super().__init__()
        self.branch, self.rate = mlp(10, 10), 0.0

    def forward(self, x):
        out = self.branch(x)
        if self.rate > 0:
            keep = x.new_empty(len(x), 1).bernoulli_(1 - self.rate)
            out = out * keep / (1 - self.rate)
        return x + out


class ScheduledDropPath(ManualJob):
    """Hand-written stochastic depth ignores the mode, and starts in the second epoch."""

    expected = "random-in-eval"

    def build(self):
        return nn.Sequential(DropPath(), nn.Linear(10, 3))

    def on_train_epoch_start(self):
        self.net[0].rate = 0.2 * self.current_epoch


class VaeSamplesLatents(VaeJob):
    """A VAE samples its latent in validation, while its input dropout follows the mode."""

    expected = None

    def forward(self, x):
        return super().forward(F.dropout(x, 0.1, self.training))


class GanSamplesNoise(GanJob):
    """A generator adds noise to its hidden layer in both modes, as StyleGAN does."""

    expected = None

    def forward(self, z):
        hidden = self.net.generator[:2](z)
        return self.net.generator[2](hidden + 0.1 * torch.randn_like(hidden))


class DiffusionDrawsTimesteps(Job):
    """A diffusion model draws noise levels and noise in validation."""

    expected = None

    def build(self):
        return mlp(11, 10, nn.Dropout(0.1))

    def loss(self, x, y):
        level, noise = torch.rand(len(x), 1, device=x.device), torch.randn_like(x)
        noisy = (1 - level).sqrt() * x + level.sqrt() * noise
        return F.mse_loss(self(torch.cat([noisy, level], 1)), noise)
