"""The rule loss-input."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.checks.jobs import assert_named, assert_sound, findings_of
from tests.checks.loss.scored import Scored
from tests.helpers import mlp

RULE = "loss-input"
ROWS = torch.arange(8)
bce = F.binary_cross_entropy_with_logits


def hot(labels):
    return F.one_hot(labels, 3).float()


def soft(labels):
    return 0.7 * hot(labels) + 0.1


def kl(scores, target, **options):
    return F.kl_div(scores, target, reduction="batchmean", **options)


def by_hand(scores):
    return scores.exp() / scores.exp().sum(1, keepdim=True)


TWINS = {
    "softmax into cross entropy": (lambda s, y: F.cross_entropy(s.softmax(1), y), F.cross_entropy),
    "hand-written softmax": (
        lambda s, y: F.cross_entropy(by_hand(s), y),
        lambda s, y: F.cross_entropy(by_hand(s).log(), y),
    ),
    "two sigmoids": (lambda s, y: bce(s.sigmoid(), hot(y)), lambda s, y: bce(s, hot(y))),
    "logits into nll": (
        lambda s, y: F.nll_loss(2 * s, y),
        lambda s, y: F.nll_loss(s.log_softmax(1), y),
    ),
    "unreduced nll": (
        lambda s, y: F.nll_loss(s, y, reduction="none").mean(),
        lambda s, y: (F.nll_loss(s, y, reduction="none") + s.logsumexp(1)).mean(),
    ),
    "probabilities into kl": (
        lambda s, y: kl(s.softmax(1), soft(y)),
        lambda s, y: kl(s.log_softmax(1), soft(y)),
    ),
    "target of kl": (
        lambda s, y: kl(s.log_softmax(1), soft(y), log_target=True),
        lambda s, y: kl(s.log_softmax(1), soft(y).log(), log_target=True),
    ),
    "log of log-probabilities": (
        lambda s, y: -s.log_softmax(1).clamp(min=1e-6).log()[ROWS, y].mean(),
        lambda s, y: -s.softmax(1).clamp(min=1e-6).log()[ROWS, y].mean(),
    ),
    "gathered logits": (
        lambda s, y: -s.gather(1, y[:, None]).mean(),
        lambda s, y: -(s.gather(1, y[:, None]) - s.logsumexp(1, keepdim=True)).mean(),
    ),
    "one-hot times probabilities": (
        lambda s, y: -(hot(y) * s.softmax(1)).sum(1).mean(),
        lambda s, y: -(hot(y) * s.log_softmax(1)).sum(1).mean(),
    ),
    "log_softmax of softmax": (
        lambda s, y: -(soft(y) * (s.softmax(1) / 2).log_softmax(1)).sum(1).mean(),
        lambda s, y: -(soft(y) * (s / 2).log_softmax(1)).sum(1).mean(),
    ),
    "hand-written sigmoid": (
        lambda s, y: bce(1 / (1 + (-s).exp()), hot(y)),
        lambda s, y: F.binary_cross_entropy(1 / (1 + (-s).exp()), hot(y)),
    ),
    "clamped logits": (
        lambda s, y: F.binary_cross_entropy(s.clamp(1e-6, 1 - 1e-6), hot(y)),
        lambda s, y: F.binary_cross_entropy(s.sigmoid().clamp(1e-6, 1 - 1e-6), hot(y)),
    ),
    "sigmoid of sigmoid": (
        lambda s, y: F.binary_cross_entropy(s.sigmoid().sigmoid(), hot(y)),
        lambda s, y: F.binary_cross_entropy(s.sigmoid(), hot(y)),
    ),
}
SOUND = {
    "similarities": lambda s, y: F.cross_entropy(
        (F.normalize(s) @ F.normalize(s).T + 1) / 2, ROWS.to(s.device)
    ),
    "soft targets": lambda s, y: F.cross_entropy(s, soft(y)) + bce(s, soft(y)),
    "focal": lambda s, y: F.nll_loss((1 - s.softmax(1)) ** 2 * s.log_softmax(1), y),
    "log_softmax twice": lambda s, y: F.cross_entropy(s.log_softmax(1), y),
    "action values": lambda s, y: F.mse_loss(
        s.gather(1, y[:, None]), torch.ones(8, 1, device=s.device)
    ),
    "mean absolute error": lambda s, y: (1 - s.softmax(1)[ROWS, y]).mean(),
}


@pytest.mark.parametrize("case", TWINS)
def test_the_wrong_kind_of_scores_is_named_and_the_right_kind_is_not(case):
    faulty, sound = TWINS[case]
    assert_named(RULE, lambda: Scored(faulty), where="test_loss_input.py", max_epochs=1)
    assert_sound(lambda: Scored(sound), max_epochs=1)


@pytest.mark.parametrize("case", SOUND)
def test_sound_losses_that_look_alike_are_quiet(case):
    assert_sound(lambda: Scored(SOUND[case]), max_epochs=1)


@pytest.mark.parametrize(
    "resample",
    [
        lambda maps: F.interpolate(maps, scale_factor=2),
        lambda maps: F.interpolate(maps, size=(16, 6), mode="bilinear").flip(-1),
        lambda maps: F.max_pool2d(F.avg_pool2d(maps, (2, 1)), (2, 1)),
        lambda maps: maps.max(-1).values,
    ],
    ids=["nearest", "bilinear and flipped", "pooled twice", "the likeliest instance"],
)
def test_a_sigmoid_is_named_behind_resizing_and_pooling(resample):
    def build(activation):
        def loss(scores, labels):
            maps = resample(activation(scores)[None, None])
            return bce(maps, resample(hot(labels)[None, None]))

        return lambda: Scored(loss)

    assert_named(RULE, build(torch.sigmoid), max_epochs=1)
    assert_sound(build(lambda scores: scores), max_epochs=1)


def test_the_logarithm_of_a_raw_output_gets_a_fix_that_suits_regression_too():
    def in_log_space(positive):
        return lambda: Scored(lambda s, y: F.mse_loss(positive(s).log(), soft(y).log()))

    assert "softplus" in assert_named(RULE, in_log_space(lambda s: s), max_epochs=1).fix
    assert_sound(in_log_space(F.softplus), max_epochs=1)


def test_a_softmax_that_is_switched_on_late_is_named():
    class Late(Scored):
        def forward(self, inputs):
            return self.net(inputs).softmax(1) if self.current_epoch == 2 else self.net(inputs)

    assert assert_named(RULE, Late).step >= 16


def test_a_nested_softmax_is_named_in_bfloat16():
    net = nn.Sequential(nn.Sequential(mlp(), nn.Softmax(1)))
    assert_named(RULE, lambda: Scored(nn.CrossEntropyLoss(), net), precision="bf16-mixed")


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("last", [nn.Sigmoid(), nn.Identity()], ids=["sigmoid", "small logits"])
def test_a_compiled_network_is_judged_by_its_last_step(last):
    net = nn.Sequential(mlp(), last)
    nn.init.constant_(net[0][-1].bias, 0.5)
    nn.init.constant_(net[0][-1].weight, 0.01)
    compiled = torch.compile(net, backend="aot_eager")
    options = {"max_epochs": 1, "limit_val_batches": 0}
    found = findings_of(lambda: Scored(lambda s, y: bce(s, hot(y)), compiled), **options)
    assert (RULE in [finding.rule for finding in found]) == isinstance(last, nn.Sigmoid)
