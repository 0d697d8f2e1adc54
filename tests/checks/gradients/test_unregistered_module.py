"""The rule unregistered-module: each fault beside its sound twin, and what must stay quiet."""

import copy
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils._pytree import tree_map_only

from tests.checks.jobs import Job, assert_named, assert_sound
from tests.helpers import mlp

RULE = "unregistered-module"


class Holds(nn.Module):
    def __init__(self, holder, use):
        super().__init__()
        self.holder, self.use = holder, use

    def forward(self, inputs):
        return self.use(self.holder, inputs)


class MovesByHand(Job):
    def on_fit_start(self):
        tree_map_only(nn.Module, lambda hidden: hidden.to(self.device), self.net[0].holder)


def job(holder, use=lambda holder, x: holder[0](x)):
    return MovesByHand(nn.Sequential(Holds(holder, use), mlp()))


def layer():
    return nn.Linear(4, 4)


FAULTS = {
    "net.0.holder[0]": lambda: job([layer()]),
    "holder['a'][0].0": lambda: job({"a": [nn.Sequential(layer())]}, lambda h, x: h["a"][0](x)),
    "holder.part": lambda: job(SimpleNamespace(part=layer()), lambda h, x: h.part.to(x.device)(x)),
    "holder[0] (Linear)": lambda: job((layer(),), lambda h, x: F.linear(x, h[0].weight)),
    "built anew": lambda: job(None, lambda h, x: layer().to(x.device)(x)),
    "A Linear layer": lambda: job(None, lambda h, x, outside=layer(): outside.to(x.device)(x)),  # noqa: B008
}


@pytest.mark.parametrize("where", FAULTS)
def test_a_hidden_layer_is_named(where):
    assert_named(RULE, FAULTS[where], where=where, max_epochs=1)


def test_the_registered_twins_are_sound():
    assert_sound(lambda: job(nn.ModuleList([layer()])))
    assert_sound(lambda: job(nn.ModuleDict({"a": layer()}), lambda h, x: h["a"](x)))


def test_a_layer_that_joins_late():
    def build():
        late = job([layer()], lambda h, x: h[0](x) if late.current_epoch == 2 else x)
        return late

    assert assert_named(RULE, build).step >= 16


def test_a_layer_that_was_handed_to_the_optimizer_is_still_not_saved():
    class Manual(Job):
        def __init__(self):
            super().__init__()
            self.extra, self.automatic_optimization = [layer()], False

        def on_fit_start(self):
            self.extra[0].to(self.device)

        def training_step(self, batch, batch_idx):
            self.manual_backward(self.loss((self.extra[0](batch[0]), batch[1])))
            self.optimizers().step()
            self.optimizers().zero_grad()

        def configure_optimizers(self):
            return torch.optim.SGD([*self.parameters(), *self.extra[0].parameters()], lr=0.05)

    assert "isn't saved" in assert_named(RULE, Manual, where="extra[0]").message


def teacher_with_old_gradients():
    teacher = layer()
    teacher(torch.ones(4)).sum().backward()
    return job([teacher], lambda h, x: h[0](x).detach())


def alias():
    aliased = job([])
    aliased.first = layer()
    aliased.net[0].holder.append(nn.Sequential(aliased.first))
    return aliased


class MetaLearns(Job):
    def training_step(self, batch, batch_idx):
        learner = copy.deepcopy(self.net)
        F.cross_entropy(learner(batch[0]), batch[1]).backward()
        return self.loss(batch)


@pytest.mark.parametrize(
    "build",
    [lambda: job([layer().requires_grad_(False)]), teacher_with_old_gradients, alias, MetaLearns],
)
def test_helpers_hidden_on_purpose_stay_quiet(build):
    assert RULE not in {finding.rule for finding in assert_sound(build)}


def test_a_helper_in_eval_mode_that_gets_gradients_is_a_hint():
    assert RULE in {finding.rule for finding in assert_sound(lambda: job([layer().eval()]))}
