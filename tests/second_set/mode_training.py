"""Jobs for modes and frozen layers in training."""

import copy

import torch
import torch.nn.functional as F
from lightning.pytorch import Callback
from torch import nn

from .models import (
    IMAGE,
    SEQUENCE,
    GanJob,
    Job,
    ManualJob,
    Recurrent,
    Transformer,
    accuracy,
    cnn,
    mlp,
    two_parts,
)


class PretrainedArrivesInEvalMode(Job):
    """A transformer is loaded in eval mode, as from_pretrained does, and fine-tuned that way."""

    expected = "eval-mode-in-train"
    shape = SEQUENCE

    def build(self):
        return Transformer(dropout=0.1).eval()


class ScoreAndStayInEval(Callback):
    @torch.no_grad()
    def on_train_epoch_end(self, trainer, module):
        module.log("holdout_acc", accuracy(module.eval(), module.val_dataloader()))


class CallbackNeverRestoresTrain(ManualJob):
    """A callback calls eval() after the first epoch, and nothing calls train() again."""

    expected = "eval-mode-in-train"
    shape = IMAGE

    def build(self):
        return nn.Sequential(cnn(outputs=12), nn.Dropout(0.2), nn.Linear(12, 3))

    def trainer_options(self):
        return {"callbacks": [ScoreAndStayInEval()]}


class UnfrozenButStillInEval(Job):
    """A stacked LSTM with dropout is unfrozen in the second epoch but stays in eval mode."""

    expected = "eval-mode-in-train"
    shape = SEQUENCE

    def build(self):
        return two_parts(Recurrent(12, num_layers=2, dropout=0.3).requires_grad_(False).eval())

    def on_train_epoch_start(self):
        if self.current_epoch == 1:
            self.net.backbone.requires_grad_(True)


class LinearProbe(Job):
    """A frozen backbone with dropout stays in eval mode under a trainable head."""

    expected = None

    def build(self):
        return two_parts(mlp(10, 12, nn.Dropout(0.3)).requires_grad_(False).eval())


class TeacherInEvalMode(Job):
    """A teacher with BatchNorm and dropout runs in eval mode during the student's steps."""

    expected = None

    def __init__(self):
        super().__init__()
        self.teacher = mlp(10, 3, nn.BatchNorm1d(12), nn.Dropout(0.3)).requires_grad_(False).eval()

    def loss(self, x, y):
        with torch.no_grad():
            soft = self.teacher(x).softmax(1)
        return F.cross_entropy(self(x), soft)

    def configure_optimizers(self):
        return torch.optim.Adam(self.net.parameters(), lr=0.01)


class NormLayersHeldInEval(Job):
    """Fine-tuning keeps only BatchNorm in eval mode, while dropout stays on."""

    expected = None
    shape = IMAGE

    def build(self):
        return nn.Sequential(cnn(outputs=12), nn.Dropout(0.2), nn.Linear(12, 3))

    def on_train_epoch_start(self):
        for layer in self.modules():
            if isinstance(layer, nn.BatchNorm2d):
                layer.eval()


class FrozenByRequiresGradOnly(Job):
    """A CNN backbone is frozen with requires_grad alone."""

    expected = "frozen-norm-updates"
    shape = IMAGE

    def build(self):
        return two_parts(cnn(outputs=12).requires_grad_(False))


class FreezeLater(Callback):
    def on_train_epoch_start(self, trainer, module):
        if trainer.current_epoch == 1:
            for p in module.net.backbone.parameters():
                p.requires_grad = False


class FrozenLaterByCallback(ManualJob):
    """A callback freezes a backbone in the second epoch and leaves its BatchNorm running."""

    expected = "frozen-norm-updates"

    def build(self):
        return two_parts(mlp(10, 12, nn.BatchNorm1d(12)))

    def trainer_options(self):
        return {"callbacks": [FreezeLater()]}


class TeacherWokenByTrain(Job):
    """A call to train() after each epoch also reaches a frozen teacher's BatchNorm."""

    expected = "frozen-norm-updates"
    shape = IMAGE

    def __init__(self):
        super().__init__()
        self.teachers = nn.ModuleList([cnn().requires_grad_(False).eval()])

    def build(self):
        return cnn()

    def loss(self, x, y):
        return F.cross_entropy(self(x), self.teachers[0](x).softmax(1))

    def on_train_epoch_end(self):
        self.eval()
        with torch.no_grad():
            self.log("holdout_acc", accuracy(self, self.val_dataloader()))
        self.train()


class FrozenAndKeptInEval(Job):
    """An overridden train() keeps a frozen backbone's BatchNorm in eval mode."""

    expected = None
    shape = IMAGE

    def build(self):
        return two_parts(cnn(outputs=12).requires_grad_(False))

    def train(self, mode=True):
        super().train(mode)
        self.net.backbone.eval()
        return self

    def on_train_epoch_start(self):
        self.train()


class MomentumEncoder(Job):
    """A momentum encoder follows the online one and keeps its own BatchNorm statistics."""

    expected = None

    def __init__(self):
        super().__init__()
        self.momentum = copy.deepcopy(self.net).requires_grad_(False)

    def build(self):
        return mlp(10, 6, nn.BatchNorm1d(12))

    def loss(self, x, y):
        with torch.no_grad():
            key = self.momentum(x + 0.3 * torch.randn_like(x) if self.training else x)
        return 1 - F.cosine_similarity(self(x), key).mean()

    @torch.no_grad()
    def on_train_batch_end(self, *args):
        for slow, fast in zip(self.momentum.parameters(), self.net.parameters(), strict=False):
            slow.lerp_(fast, 0.05)


class ToggledGan(GanJob):
    """toggle_optimizer freezes each half of a GAN with BatchNorm during the other's turn."""

    expected = None

    def build(self):
        generator, critic = mlp(4, 10, nn.BatchNorm1d(12)), mlp(10, 1, nn.BatchNorm1d(12))
        return nn.ModuleDict({"generator": generator, "critic": critic})

    def training_step(self, batch, batch_idx):
        for optimizer, loss in zip(
            self.optimizers(), [self.generator_loss, self.critic_loss], strict=False
        ):
            self.toggle_optimizer(optimizer)
            self.update(optimizer, loss(batch[0]))
            self.untoggle_optimizer(optimizer)
