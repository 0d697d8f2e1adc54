"""The rule loss-broadcast."""

import pytest
import torch
from torch.distributions import Bernoulli, Normal
from torch.nn import functional as F

from tests.checks.jobs import assert_named, assert_sound
from tests.checks.loss.scored import Scored
from tests.helpers import mlp

RULE = "loss-broadcast"
pytestmark = pytest.mark.filterwarnings("ignore:Using a target size")


def pinball(prediction, target):
    error = target - prediction
    return torch.max(0.9 * error, -0.1 * error).mean()


def cross_entropy(prediction, target):
    chance, target = prediction.sigmoid(), target / 2
    return -(target * chance.log() + (1 - target) * (1 - chance).log()).mean()


FORMULAS = {
    "mse_loss": F.mse_loss,
    "unreduced": lambda p, y: F.smooth_l1_loss(p, y, reduction="none").sum() / 64,
    "squares": lambda p, y: ((p - y) ** 2).mean(),
    "likelihood": lambda p, y: -Normal(p, 1.0).log_prob(y).mean(),
    "coin": lambda p, y: -Bernoulli(logits=p).log_prob(y.clamp(max=1)).mean(),
    "pinball": pinball,
    "cross entropy": cross_entropy,
}
PAIRWISE = {
    "only logged": lambda p, y: (p - y).abs().min(1)[0].mean() + 0 * (p - y).mean().item(),
    "ranking": lambda p, y: F.relu(1 - (y[:, None] - y).sign() * (p - p.T)).mean(),
    "nearest": lambda p, y: (p - y).abs().min(1).values.mean(),
    "kernel": lambda p, y: -(-((p - y) ** 2)).exp().mean(),
    "energy distance": lambda p, y: 2 * (p - y).abs().mean() - (p - p.T).abs().mean(),
    "contrastive": lambda p, y: F.cross_entropy(-(p - y).abs(), torch.arange(8, device=y.device)),
    "off the diagonal": lambda p, y: (
        F.relu(1 - (p - y).abs()) * (1 - torch.eye(8, device=y.device))
    ).mean(),
    "spelled out": lambda p, y: (p - y[None]).abs().mean(),
    "quantiles": lambda p, y: pinball(p.expand(8, 3), y[:, None]),
}


def regression(formula, job=Scored):
    return lambda: job(lambda p, y: formula(p, y.float()), mlp(outputs=1))


@pytest.mark.parametrize("case", FORMULAS)
def test_a_column_against_a_vector_is_named_and_matching_shapes_are_not(case):
    formula = FORMULAS[case]
    assert_named(RULE, regression(formula), where="(8, 8)", max_epochs=1)
    assert_sound(regression(lambda p, y: formula(p[:, 0], y)), max_epochs=1)


@pytest.mark.parametrize("case", PAIRWISE)
def test_pairwise_terms_are_quiet(case):
    assert_sound(regression(PAIRWISE[case]), max_epochs=1)


def test_a_target_that_was_broadcast_earlier_is_named():
    assert_named(RULE, regression(lambda p, y: F.mse_loss(p, y + 0.9 * p.detach())), max_epochs=1)


@pytest.mark.parametrize(
    "formula",
    [
        lambda p, y: F.smooth_l1_loss(p, y.float()),
        lambda p, y: F.mse_loss(2 * p.sigmoid(), y.float()),
        lambda p, y: (y - p).square().mean(),
    ],
    ids=["torch's loss", "squashed", "by hand"],
)
def test_a_column_of_biases_that_is_added_to_the_predictions_is_named(formula):
    def biased(bias):
        return lambda: Scored(lambda s, y: formula(s[:, :2].sum(1) + s[:, bias], y))

    assert_named(RULE, biased(slice(2, 3)), where="(8,) and (8, 1)", max_epochs=1)
    assert_sound(biased(2), max_epochs=1)


def test_a_table_of_distances_that_is_shifted_by_its_maxima_is_quiet():
    def contrastive(scores, labels):
        left, right = scores, scores.roll(1, 1)
        table = 2 * left @ right.T - (left.square().sum(1, keepdim=True) + right.square().sum(1))
        table = table - table.detach().amax(1, keepdim=True)
        is_pair = labels[:, None] == labels
        return -(is_pair * (table - table.exp().sum(1, keepdim=True).log())).mean()

    assert_sound(lambda: Scored(contrastive), max_epochs=1)


@pytest.mark.parametrize("hinge", [F.relu, F.softplus, lambda gaps: gaps.clamp(min=0).square()])
def test_a_ranking_of_all_pairs_with_margins_from_the_batch_is_quiet(hinge):
    def ranking(scores, margins):
        return hinge(margins[:, None] - (scores[:, :1] - scores[:, 1:].sum(1))).mean()

    assert_sound(lambda: Scored(ranking), max_epochs=1)


def test_a_broadcast_that_begins_late_is_named():
    class Late(Scored):
        def forward(self, inputs):
            return self.net(inputs) if self.current_epoch == 2 else self.net(inputs)[:, 0]

    assert assert_named(RULE, regression(FORMULAS["squares"], Late)).step >= 16


def validated_by(difference):
    class Validated(Scored):
        def validation_step(self, batch, batch_idx):
            self.log("val_loss", difference(self(batch[0]), batch[1]).abs().mean())

    return regression(lambda p, y: F.mse_loss(p[:, 0], y), Validated)


@pytest.mark.parametrize(
    "prepare",
    [lambda y: y, lambda y: y.float(), lambda y: (2.0 * y + 1).expm1(), lambda y: y.clone()],
    ids=["as delivered", "cast", "rescaled", "copied"],
)
def test_a_broadcast_in_validation_alone_is_named(prepare):
    faulty = validated_by(lambda p, y: p - prepare(y))
    assert_named(RULE, faulty, where="(8, 8)", max_epochs=1)
    assert_sound(validated_by(lambda p, y: p[:, 0] - prepare(y)), max_epochs=1)


@pytest.mark.parametrize(
    "difference",
    [
        lambda p, y: torch.tensor(2 * p.cpu().numpy() + 1, device=y.device) - y,
        lambda p, y: (table := p - y).flatten().topk(3).values.mean() + table,
    ],
    ids=["back from NumPy", "beside its worst errors"],
)
def test_a_broadcast_in_validation_is_named_among_other_steps(difference):
    assert_named(RULE, validated_by(difference), where="(8, 8)", max_epochs=1)


@pytest.mark.parametrize(
    "keep", [pytest.param(setattr, marks=pytest.mark.on_cpu), torch.nn.Module.register_buffer]
)
def test_thresholds_that_the_module_keeps_are_no_prediction(keep):
    class Thresholded(Scored):
        def __init__(self):
            super().__init__()
            keep(self, "thresholds", torch.linspace(0, 1, 8))

        def validation_step(self, batch, batch_idx):
            self.log("spread", (batch[1].double()[:, None] - self.thresholds.double()).mean())

    assert_sound(Thresholded, max_epochs=1)


def test_distances_between_the_targets_in_validation_are_quiet():
    assert_sound(validated_by(lambda _, y: y.float()[:, None] - y.float()), max_epochs=1)


@pytest.mark.parametrize(
    "difference",
    [
        lambda _, y: 2 * torch.linspace(0, 1, 8, device=y.device)[:, None] - y.float(),
        lambda _, y: y[:, None] - torch.arange(8.0, device=y.device),
        lambda p, y: (table := p - y.float()).topk(2).values + table.mean(),
        lambda p, y: (table := p - y.float()).argsort() + table.mean(),
    ],
    ids=["thresholds", "bins", "nearest", "ranks"],
)
def test_a_table_that_validation_means_is_quiet(difference):
    assert_sound(validated_by(difference), max_epochs=1)
