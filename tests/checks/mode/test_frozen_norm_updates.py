"""The rule frozen-norm-updates: each fault beside its sound twin, and what must stay quiet."""

import copy

import pytest
import torch
from lightning.pytorch.callbacks import BackboneFinetuning
from torch import nn
from torch.nn import functional as F

from tests.callbacks.jobs import at
from tests.checks.jobs import Job, assert_named, assert_sound
from tests.checks.mode.pieces import Gan, around, with_callbacks

RULE = "frozen-norm-updates"
pytestmark = pytest.mark.filterwarnings("ignore:Found .* in eval mode")


class Probe(Job):
    def __init__(self, **norm_options):
        super().__init__(nn.Linear(8, 3))
        self.backbone = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8, **norm_options))

    def forward(self, inputs):
        return self.net(self.backbone(inputs))


def frozen(training=True, **norm_options):
    job = Probe(**norm_options)
    job.backbone.requires_grad_(False).train(training)
    return job


@pytest.mark.parametrize("affine", [True, False])
def test_a_backbone_frozen_by_its_weights_only(affine):
    assert_named(RULE, lambda: frozen(affine=affine), where="backbone.1", max_epochs=1)
    assert_sound(lambda: frozen(training=False, affine=affine))


def test_a_backbone_frozen_by_no_grad():
    class Detaches(Probe):
        def forward(self, inputs):
            with torch.no_grad():
                features = self.backbone(inputs)
            return self.net(features)

    assert "no_grad()" in assert_named(RULE, Detaches, where="backbone.1").fix


def test_a_detached_generator_is_not_called_frozen():
    class Detaches(Gan):
        def turn(self, index, learner, other, batch):
            optimizer = self.optimizers()[index]
            optimizer.zero_grad()
            fake = self.net(batch[0]).detach()
            self.manual_backward((self.critic(fake) - index).square().mean())
            optimizer.step()

    finding = assert_named(RULE, Detaches, where="no gradient reaches")
    assert "detach()" in finding.fix
    assert "detach()" not in assert_named(RULE, frozen).fix


def test_a_backbone_left_out_of_the_optimizer():
    class LeavesOut(Probe):
        def configure_optimizers(self):
            return torch.optim.SGD(self.net.parameters(), lr=0.05)

    assert "add them to an optimizer" in assert_named(RULE, LeavesOut, where="backbone.1").fix
    assert "optimizer" not in assert_named(RULE, frozen).fix


def test_a_call_of_train_that_wakes_the_backbone():
    def build(part):
        wake = at("on_train_epoch_end", lambda module: module.get_submodule(part).train())
        return lambda: with_callbacks(frozen(training=False), wake)

    assert assert_named(RULE, build("")).step >= 8
    assert_sound(build("net"))


@pytest.mark.parametrize("epoch", [0, 2])
def test_a_backbone_that_is_frozen_for_one_epoch(epoch):
    def build(switches_mode):
        def freeze(module):
            learns = module.current_epoch != epoch
            module.backbone.requires_grad_(learns).train(learns or not switches_mode)

        return lambda: with_callbacks(Probe(), at("on_train_epoch_start", freeze))

    assert_named(RULE, build(switches_mode=False))
    assert_sound(build(switches_mode=True))


class Momentum(Job):
    def __init__(self, every=1):
        super().__init__(around(nn.BatchNorm1d(8), nn.BatchNorm1d(8, affine=False)))
        self.target, self.every = copy.deepcopy(self.net).requires_grad_(False), every

    def training_step(self, batch, batch_idx):
        return self.loss(batch) + F.mse_loss(self(batch[0]), self.target(batch[0]))

    @torch.no_grad()
    def on_train_batch_end(self, outputs, batch, batch_idx):
        if (batch_idx + 1) % self.every == 0:
            for old, new in zip(self.target.parameters(), self.net.parameters(), strict=True):
                old.lerp_(new, 0.001)


@pytest.mark.parametrize("every", [1, 8])
def test_a_momentum_encoder_is_a_hint(every):
    assert RULE in {finding.rule for finding in assert_sound(lambda: Momentum(every))}


@pytest.mark.parametrize("batches", [1, 3, 4])
def test_a_momentum_update_in_the_step_is_a_hint_wherever_epochs_end(batches):
    class UpdatesFirst(Momentum):
        def training_step(self, batch, batch_idx):
            super().on_train_batch_end(None, batch, batch_idx)
            return super().training_step(batch, batch_idx)

        def on_train_batch_end(self, outputs, batch, batch_idx):
            pass

    hints = assert_sound(UpdatesFirst, max_epochs=10, limit_train_batches=batches)
    assert RULE in {hint.rule for hint in hints}


@pytest.mark.parametrize("steps", [13, 24])
def test_a_target_that_is_refreshed_in_each_epochs_first_step_is_a_hint(steps):
    class Refreshes(Momentum):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            if batch_idx == 0:
                self.target.load_state_dict(self.previous)

        def on_train_epoch_start(self):
            self.previous = copy.deepcopy(self.net.state_dict())

    assert RULE in {hint.rule for hint in assert_sound(Refreshes, max_steps=steps)}


@pytest.mark.parametrize("every", [3, 5, 7])
@pytest.mark.parametrize("steps", [13, 22, 45])
def test_a_periodic_target_is_a_hint_wherever_the_run_ends(every, steps):
    hints = assert_sound(lambda: Momentum(every), max_epochs=9, max_steps=steps)
    assert RULE in {hint.rule for hint in hints}


def test_a_backbone_whose_weights_are_set_once_is_a_hint():
    def load(module):
        if module.global_step == 4:
            nn.init.constant_(module.backbone[1].weight, 0.5)

    def build():
        return with_callbacks(frozen(), at("on_train_batch_end", load))

    assert_named(RULE, build, severity="hint", where="backbone.1")


def test_a_target_that_is_refreshed_every_few_epochs_is_a_hint():
    class Refreshes(Momentum):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            if self.current_epoch % 5 == 0 and self.trainer.is_last_batch:
                self.target.load_state_dict(self.net.state_dict())

    assert RULE in {hint.rule for hint in assert_sound(Refreshes, max_epochs=10)}


def test_a_momentum_encoder_does_not_hide_a_backbone_that_is_frozen_for_a_while():
    class Both(Momentum):
        def __init__(self):
            super().__init__()
            self.backbone = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))

        def forward(self, inputs):
            return self.net(self.backbone(inputs))

        def on_train_epoch_start(self):
            self.backbone.requires_grad_(self.current_epoch not in (1, 2))

    assert_named(RULE, Both, where="backbone.1", max_epochs=6)


def finetunes(train_bn):
    class Finetunes(Probe):
        def configure_optimizers(self):
            return torch.optim.SGD([p for p in self.parameters() if p.requires_grad], lr=0.05)

    return with_callbacks(Finetunes(), BackboneFinetuning(9, train_bn=train_bn))


@pytest.mark.parametrize(
    "build",
    [
        lambda: frozen(track_running_stats=False),
        lambda: finetunes(train_bn=True),
        lambda: finetunes(train_bn=False),
        lambda: Job(around(torch.jit.script(nn.BatchNorm1d(8)))),
        Gan,
        lambda: Gan(critic_steps=5),
    ],
)
@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
def test_layers_that_learn_or_keep_no_statistics_stay_quiet(build):
    assert RULE not in {finding.rule for finding in assert_sound(build)}
