"""The rule eval-mode-in-train: each fault beside its sound twin, and what must stay quiet."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.callbacks.jobs import at
from tests.checks.jobs import Job, assert_named, assert_sound
from tests.checks.mode.pieces import Apply, Gan, around, with_callbacks

RULE = "eval-mode-in-train"
pytestmark = pytest.mark.filterwarnings("ignore:Found .* in eval mode")


class DropPath(nn.Module):
    def __init__(self):
        super().__init__()
        self.drop_prob = 0.1

    def forward(self, inputs):
        if not self.training:
            return inputs
        kept = torch.rand(len(inputs), 1, device=inputs.device) > self.drop_prob
        return inputs * kept / (1 - self.drop_prob)


def attention():
    block = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    return nn.Sequential(nn.Unflatten(1, (2, 4)), block, nn.Flatten())


LAYERS = {
    "dropout": nn.Dropout,
    "nested": lambda: nn.Sequential(nn.Sequential(nn.ReLU(), nn.Dropout())),
    "functional": lambda: Apply(lambda x, training: F.dropout(x, 0.2, training)),
    "hand-made": DropPath,
    "attention": attention,
    "batch norm": lambda: nn.BatchNorm1d(8),
}


@pytest.mark.parametrize("layer", LAYERS)
def test_a_model_that_arrives_in_eval_mode(layer):
    assert_named(RULE, lambda: Job(around(LAYERS[layer]()).eval()), where="net.1", max_epochs=1)


def test_the_same_layers_in_train_mode_are_sound():
    assert_sound(lambda: Job(around(*(layer() for layer in LAYERS.values()))))


def test_a_callback_that_never_switches_back():
    def build(restores):
        def score(module):
            module.train(restores or module.current_epoch < 1)

        return lambda: with_callbacks(Job(), at("on_train_epoch_end", score))

    assert assert_named(RULE, build(restores=False), where="net.2").step == 16
    assert_sound(build(restores=True))


def test_a_backbone_that_is_unfrozen_but_not_woken():
    def build(wakes):
        def unfreeze(module):
            if module.current_epoch == 1:
                module.net[0].requires_grad_(True).train(wakes)

        backbone = around(nn.Dropout()).requires_grad_(False).eval()
        job = Job(nn.Sequential(backbone, nn.Linear(3, 3)))
        return with_callbacks(job, at("on_train_epoch_start", unfreeze))

    assert_named(RULE, lambda: build(wakes=False), where="net.0.1")
    assert_sound(lambda: build(wakes=True))


class LabelsItself(Job):
    def __init__(self, wakes_in_time):
        super().__init__()
        self.wakes_in_time = wakes_in_time

    def training_step(self, batch, batch_idx):
        self.eval()
        labels = self(batch[0]).argmax(1)
        self.train(self.wakes_in_time)
        loss = self.loss((batch[0], labels))
        self.train()
        return loss


def test_a_step_that_switches_back_too_late():
    assert_named(RULE, lambda: LabelsItself(wakes_in_time=False), accumulate_grad_batches=2)
    assert_sound(lambda: LabelsItself(wakes_in_time=True), accumulate_grad_batches=2)


@pytest.mark.usefixtures("fresh_compiler")
def test_a_compiled_model():
    assert_named(RULE, lambda: Job(torch.compile(around(nn.Dropout()).eval(), backend="eager")))


class Distills(Job):
    def __init__(self):
        super().__init__()
        self.teacher = copy.deepcopy(self.net).eval()

    def training_step(self, batch, batch_idx):
        return self.loss(batch) + F.mse_loss(self(batch[0]), self.teacher(batch[0]).detach())


def frozen_middle():
    block = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout())
    return Job(around(block.requires_grad_(False).eval()))


def without_dropout():
    return Job(around(nn.Dropout(0.0), nn.LayerNorm(8)).eval())


@pytest.mark.parametrize("build", [Distills, frozen_middle, without_dropout, lambda: Gan(True)])
def test_frozen_parts_and_teachers_stay_quiet(build):
    assert RULE not in {finding.rule for finding in assert_sound(build)}


def test_norm_layers_alone_are_a_hint():
    hints = assert_sound(lambda: Job(around(nn.BatchNorm1d(8).eval(), nn.Dropout())))
    assert RULE in {finding.rule for finding in hints}


class Fused(nn.Linear):
    """Holds its norm as a child, like the layers of quantization-aware training."""

    def __init__(self):
        super().__init__(8, 8)
        self.norm = nn.BatchNorm1d(8).eval()

    def forward(self, inputs):
        return self.norm(super().forward(inputs))


def test_a_norm_that_is_held_inside_its_layer_is_a_hint_unless_that_layer_is_held_too():
    assert RULE in {finding.rule for finding in assert_sound(lambda: Job(around(Fused())))}
    assert_named(RULE, lambda: Job(around(Fused().eval())), where="norm")
