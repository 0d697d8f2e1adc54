"""Jobs for parameters that an optimizer misses, leaves unchanged or cannot see."""

import torch
import torch.nn.functional as F
from lightning.pytorch import Callback
from torch import nn
from torch.optim.lr_scheduler import LambdaLR

from .models import (
    IMAGE,
    SEQUENCE,
    GanJob,
    Job,
    ManualJob,
    Recurrent,
    RegressionJob,
    Transformer,
    VaeJob,
    cnn,
    mlp,
    two_parts,
)


class LossWeightLeftOut(RegressionJob):
    """A learned noise level belongs to the loss, and the optimizer gets only the network."""

    expected = "missing-from-optimizer"

    def __init__(self):
        super().__init__()
        self.log_var = nn.Parameter(torch.zeros(()))

    def loss(self, x, y):
        return super().loss(x, y) * (-self.log_var).exp() + self.log_var

    def configure_optimizers(self):
        return torch.optim.Adam(self.net.parameters(), lr=0.01)


class DecayGroupsMissLayers(ManualJob):
    """Weight-decay groups chosen by name miss an LSTM's weight_ih and weight_hh."""

    expected = "missing-from-optimizer"
    shape = SEQUENCE

    def build(self):
        return Recurrent()

    def configure_optimizers(self):
        decay = [p for name, p in self.named_parameters() if name.endswith("weight")]
        plain = [p for name, p in self.named_parameters() if "bias" in name]
        return torch.optim.AdamW([{"params": decay}, {"params": plain, "weight_decay": 0.0}])


class Unfreeze(Callback):
    def __init__(self, add_group):
        self.add_group = add_group

    def on_train_epoch_start(self, trainer, module):
        if trainer.current_epoch == 1:
            backbone = module.net.backbone.requires_grad_(True).train()
            if self.add_group:
                trainer.optimizers[0].add_param_group({"params": backbone.parameters()})


class FineTuningJob(Job):
    shape = IMAGE

    def build(self):
        return two_parts(cnn(outputs=12).requires_grad_(False).eval())

    def configure_optimizers(self):
        return torch.optim.Adam([p for p in self.parameters() if p.requires_grad], lr=0.01)


class UnfrozenButNotAdded(FineTuningJob):
    """A callback unfreezes the backbone in the second epoch without telling the optimizer."""

    expected = "missing-from-optimizer"

    def trainer_options(self):
        return {"callbacks": [Unfreeze(add_group=False)]}


class UnfrozenAndAdded(FineTuningJob):
    """A callback unfreezes the backbone in the second epoch and adds it as a new group."""

    expected = None

    def trainer_options(self):
        return {"callbacks": [Unfreeze(add_group=True)]}


class CentersUpdatedByHand(Job):
    """The centers of a center loss take a hand-written gradient step after each batch."""

    expected = None

    def __init__(self):
        super().__init__()
        self.centers = nn.Parameter(torch.randn(3, 12))

    def loss(self, x, y):
        features = self.net[:2](x)
        return F.cross_entropy(self.net[2](features), y) + F.mse_loss(features, self.centers[y])

    def on_train_batch_end(self, *args):
        self.centers.data -= 0.5 * self.centers.grad
        self.centers.grad = None

    def configure_optimizers(self):
        return torch.optim.Adam(self.net.parameters(), lr=0.01)


class PrivateSecondOptimizer(VaeJob, ManualJob):
    """A VAE's decoder has an optimizer of its own that Lightning is not told about."""

    expected = None

    def configure_optimizers(self):
        self.decoder_opt = torch.optim.SGD(self.net.decoder.parameters(), lr=0.05)
        return torch.optim.Adam(self.net.encoder.parameters(), lr=0.01)

    def training_step(self, batch, batch_idx):
        self.decoder_opt.zero_grad()
        super().training_step(batch, batch_idx)
        self.decoder_opt.step()


class GroupRateRoundsToZero(Job):
    """Floor division gives the transformer layer's group a learning rate of zero."""

    expected = "weights-not-updating"
    shape = SEQUENCE

    def build(self):
        return Transformer()

    def configure_optimizers(self):
        rate = 0.01
        slow = {"params": self.net.layer.parameters(), "lr": rate // 10}
        return torch.optim.Adam([slow, {"params": self.net.head.parameters()}], lr=rate)


class GeneratorNeverStepped(GanJob):
    """The generator's turn ends with a step of the critic's optimizer."""

    expected = "weights-not-updating"

    def training_step(self, batch, batch_idx):
        _generator_opt, critic_opt = self.optimizers()
        self.update(critic_opt, self.critic_loss(batch[0]))
        self.zero_grad()
        self.manual_backward(self.generator_loss(batch[0]))
        critic_opt.step()


class UpdatesLostToRounding(Job):
    """Weights held in bfloat16 are too coarse for steps of this size, so none ever moves."""

    expected = "weights-not-updating"

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-6)

    def trainer_options(self):
        return {"precision": "bf16-true"}


class WarmUpByEpoch(Job):
    """A warm-up by epoch leaves the learning rate at zero for the whole first epoch."""

    expected = None

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [LambdaLR(optimizer, lambda epoch: min(1.0, epoch / 2))]


class DelayedWarmUpByHand(Job):
    """A hook holds the LSTM's rate at zero for five steps and then ramps it up."""

    expected = None
    shape = SEQUENCE

    def build(self):
        return Recurrent()

    def on_train_batch_start(self, batch, batch_idx):
        ramp = min(1.0, max(0, self.global_step - 4) / 10)
        self.trainer.optimizers[0].param_groups[0]["lr"] = 0.01 * ramp

    def configure_optimizers(self):
        return torch.optim.Adam([{"params": part.parameters()} for part in self.net.children()])


class CriticTrainsMoreOften(GanJob):
    """The generator gets gradients on every batch but has its turn only on every fifth."""

    expected = None

    def training_step(self, batch, batch_idx):
        generator_opt, critic_opt = self.optimizers()
        real, fake = self.net.critic(batch[0]), self.net.critic(self.sample(16))
        self.update(critic_opt, F.softplus(-real).mean() + F.softplus(fake).mean())
        if batch_idx % 5 == 4:
            self.update(generator_opt, self.generator_loss(batch[0]))


class LayersInPlainList(Job):
    """Residual blocks are kept in a Python list."""

    expected = "unregistered-module"

    def __init__(self):
        super().__init__()
        self.blocks = [mlp(10, 10) for _ in range(2)]

    def forward(self, x):
        for block in self.blocks:
            x = x + block(x)
        return self.net(x)


class Refiner(nn.Module):
    def __init__(self):
        super().__init__()
        self.stages = {"fine": (nn.Conv2d(3, 3, 3, padding=1), nn.Tanh())}
        self.enabled = False

    def forward(self, x):
        conv, activation = self.stages["fine"]
        return x + activation(conv(x)) if self.enabled else x


class LateStageInPlainDict(ManualJob):
    """A nested block keeps a convolution in a dict and uses it from the second epoch."""

    expected = "unregistered-module"
    shape = IMAGE

    def build(self):
        return nn.Sequential(Refiner(), cnn())

    def on_train_epoch_start(self):
        self.net[0].enabled = self.current_epoch >= 1


class LayerBuiltInForward(Job):
    """A projection is constructed afresh in every forward pass."""

    expected = "unregistered-module"
    shape = SEQUENCE

    def build(self):
        return Recurrent(12)

    def forward(self, x):
        features = self.net(x)
        return nn.Linear(features.shape[1], 3).to(x.device)(features)


class HiddenTeacher(Job):
    """A frozen teacher is hidden in a list to keep it out of checkpoints."""

    expected = None

    def __init__(self):
        super().__init__()
        self.hidden = [mlp(10, 3, nn.Dropout(0.2)).requires_grad_(False).eval()]

    def on_fit_start(self):
        self.hidden[0].to(self.device)

    def loss(self, x, y):
        return F.cross_entropy(self(x), self.hidden[0](x).softmax(1))


class HiddenPerceptualLoss(VaeJob):
    """Gradients flow through a frozen feature network that bypasses registration."""

    expected = None

    def setup(self, stage):
        object.__setattr__(self, "features", mlp(10, 6).requires_grad_(False).eval())

    def loss(self, x, y):
        decoded, mean, log_var = self(x)
        features = self.features.to(x.device)
        divergence = (mean**2 + log_var.exp() - 1 - log_var).mean()
        return F.l1_loss(features(decoded), features(x)) + 0.05 * divergence


class ListOfRegisteredLayers(Job):
    """A plain list only orders layers that are registered elsewhere."""

    expected = None

    def __init__(self):
        super().__init__()
        self.order = list(self.net)

    def forward(self, x):
        for layer in self.order:
            x = layer(x)
        return x
