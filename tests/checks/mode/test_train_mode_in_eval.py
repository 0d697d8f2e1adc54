"""The rule train-mode-in-eval: each fault beside its sound twin, and what must stay quiet."""

import copy

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.utilities import measure_flops
from torch import nn
from torch.nn import functional

from lit_guide import ClassificationModule
from lit_guide.callbacks import Guard
from tests.callbacks.jobs import Plain, at, findings, fit, loader, score_by_hand
from tests.helpers import mlp, quiet_trainer

RULE = "train-mode-in-eval"
twins = pytest.mark.parametrize("faulty", [True, False], ids=["faulty", "sound"])


def expected(faulty, where):
    return [(RULE, "warning", where)] if faulty else []


def around(layer):
    return nn.Sequential(nn.Linear(4, 4), layer, nn.Linear(4, 3))


class Switches(Plain):
    """Sets the network's mode in every evaluation step."""

    def __init__(self, train, net=None):
        super().__init__(net)
        self.evaluates_in_train_mode = train

    def forward(self, inputs):
        if not self.trainer.training:
            self.net.train(self.evaluates_in_train_mode)
        return self.net(inputs)


class Functional(nn.Module):
    def __init__(self, p=0.5):
        super().__init__()
        self.p = p

    def forward(self, inputs):
        return functional.dropout(inputs, self.p, training=self.training)


class Decorated(nn.Module):
    @torch.autocast("cpu", enabled=False)
    def forward(self, inputs):
        return inputs + torch.randn_like(inputs) if self.training else inputs


class Recurrent(nn.LSTM):
    def forward(self, inputs):
        return super().forward(inputs)[0]


class AlwaysSamples(nn.Module):
    def forward(self, inputs):
        return inputs + torch.randn_like(inputs)


def instance_norm(**options):
    return nn.Sequential(nn.Unflatten(1, (2, 2)), nn.InstanceNorm1d(2, **options), nn.Flatten())


@twins
@pytest.mark.parametrize(
    ("layer", "where"),
    [
        (nn.Dropout, "net.1"),
        (nn.RReLU, "net.1"),
        (Functional, "net.1"),
        (Decorated, "net.1"),
        (lambda: nn.BatchNorm1d(4), "net.1"),
        (lambda: Recurrent(4, 4, num_layers=2, dropout=0.5), "net.1"),
        (lambda: nn.TransformerEncoderLayer(4, 2, 8), "net.1.self_attn"),
        (lambda: nn.Sequential(*(nn.Dropout(0.1) for _ in range(9))), "net.1.0"),
    ],
)
def test_train_in_the_validation_step_is_one_finding(layer, where, faulty):
    assert findings(Switches(faulty, around(layer())), max_epochs=2) == expected(faulty, where)


@pytest.mark.parametrize(
    "layer",
    [
        lambda: nn.Dropout(0.0),
        lambda: Functional(0.0),
        lambda: nn.BatchNorm1d(4, track_running_stats=False),
        lambda: nn.LayerNorm(4),
        lambda: nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0),
        lambda: Recurrent(4, 4, num_layers=2),
        lambda: torch.jit.script(nn.Linear(4, 4)),
        instance_norm,
        AlwaysSamples,
    ],
)
@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
def test_layers_that_cannot_depend_on_the_mode_stay_quiet(layer):
    assert findings(Switches(True, around(layer()))) == []


@twins
def test_an_overridden_switch_to_eval_mode(faulty):
    class Job(ClassificationModule):
        def on_validation_model_eval(self):
            self.train(faulty)

    assert findings(Job(mlp(dropout=0.5), 3)) == expected(faulty, "model.2")


@twins
@pytest.mark.parametrize("stage", ["validate", "test", "predict"])
def test_every_kind_of_evaluation_is_watched(stage, faulty):
    guard = Guard()
    getattr(quiet_trainer(callbacks=[guard]), stage)(Switches(faulty), loader())
    assert [(f.rule, f.severity, f.where) for f in guard.findings] == expected(faulty, "net.2")


def test_a_fault_that_starts_late_is_found_at_its_step():
    def start(module):
        module.evaluates_in_train_mode = module.current_epoch >= 5

    guard = Guard(select=[RULE])
    fit(Switches(False), at("on_train_epoch_start", start), guard, max_epochs=8)
    assert [(finding.rule, finding.step) for finding in guard.findings] == [(RULE, 24)]


def test_one_cause_is_one_finding_though_each_batch_takes_another_branch():
    class Branches(nn.ModuleList):
        def forward(self, inputs):
            self.turn = 1 - getattr(self, "turn", 1)
            return self[self.turn](inputs)

    net = around(Branches([nn.Dropout(), nn.Dropout()]))
    assert findings(Switches(True, net)) == expected(True, "net.1.0")


@twins
@pytest.mark.parametrize(
    "hook", ["on_train_start", "on_train_batch_end", "on_train_epoch_end", "on_fit_end"]
)
def test_a_loop_written_by_hand_in_a_callback(hook, faulty):
    callback = at(hook, lambda module: score_by_hand(module, train_mode=faulty))
    assert findings(Plain(), callback, max_epochs=2) == expected(faulty, "net.2")


@twins
def test_a_loop_written_by_hand_beside_manual_optimization(faulty):
    class Manual(Plain):
        def training_step(self, batch, batch_idx):
            self.optimizers().zero_grad()
            self.manual_backward(self.loss(batch))
            self.optimizers().step()

    module = Manual()
    module.automatic_optimization = False
    callback = at("on_train_batch_end", lambda module: score_by_hand(module, train_mode=faulty))
    assert findings(module, callback) == expected(faulty, "net.2")


@twins
@pytest.mark.parametrize(
    ("layer", "where"),
    [
        (lambda: nn.BatchNorm1d(4), "net.1"),
        (lambda: instance_norm(track_running_stats=True), "net.1.1"),
    ],
)
def test_a_loop_written_by_hand_in_the_module(layer, where, faulty):
    class Job(Plain):
        def on_train_epoch_end(self):
            score_by_hand(self, train_mode=faulty)

    assert findings(Job(around(layer())), validate=False) == expected(faulty, where)


@pytest.mark.parametrize(
    "sample",
    [
        lambda net, x: torch.stack([net(x) for _ in range(5)]),
        lambda net, x: net(x.repeat(5, 1)),
        lambda net, x: net(x.repeat_interleave(5, dim=0)),
        lambda net, x: torch.vmap(net, randomness="different")(x.expand(5, *x.shape)),
    ],
    ids=["loop", "repeat", "interleave", "vmap"],
)
def test_monte_carlo_dropout_is_only_a_hint(sample):
    class Job(Plain):
        def validation_step(self, batch, batch_idx):
            self.net[2].train()
            self.log("spread", sample(self.net, batch[0]).std())

    assert findings(Job()) == [(RULE, "hint", "net.2")]


def test_monte_carlo_dropout_does_not_excuse_batch_norm():
    class Job(Plain):
        def validation_step(self, batch, batch_idx):
            self.train()
            self.log("spread", torch.stack([self(batch[0]) for _ in range(5)]).std())

    net = around(nn.Sequential(nn.Dropout(), nn.BatchNorm1d(4)))
    assert findings(Job(net)) == expected(True, "net.1.1")


class ScoresItsCopy(pl.Callback):
    def __init__(self, faulty):
        self.faulty = faulty

    def on_fit_start(self, trainer, module):
        self.average = copy.deepcopy(module.net).train(self.faulty)

    def on_validation_batch_end(self, trainer, module, outputs, batch, batch_idx):
        module.log("average_loss", functional.cross_entropy(self.average(batch[0]), batch[1]))


@twins
@pytest.mark.parametrize("is_ahead", [True, False])
@pytest.mark.parametrize("layer", [nn.Dropout, Functional, lambda: nn.BatchNorm1d(4)])
def test_a_callbacks_copy_of_the_network(layer, is_ahead, faulty):
    guard, scorer = Guard(select=[RULE]), ScoresItsCopy(faulty)
    fit(Plain(around(layer())), *([scorer, guard] if is_ahead else [guard, scorer]), max_epochs=2)
    found = [(f.rule, f.severity, f.where) for f in guard.findings]
    assert found == expected(faulty, "ScoresItsCopy.average.1")
    assert all("eval() on that network" in finding.fix for finding in guard.findings)


@twins
def test_a_copy_that_the_module_keeps_in_a_list(faulty):
    class Job(Plain):
        def on_fit_start(self):
            self.copies = [copy.deepcopy(self.net).train(faulty)]

        def validation_step(self, batch, batch_idx):
            self.log("val_loss", functional.cross_entropy(self.copies[0](batch[0]), batch[1]))

    assert findings(Job(around(nn.BatchNorm1d(4)))) == expected(faulty, "copies[0].1")


@twins
def test_a_copy_in_a_local_variable(faulty):
    def score(module):
        score_by_hand(copy.deepcopy(module), train_mode=faulty)

    assert findings(Plain(), at("on_train_epoch_end", score)) == expected(faulty, "Plain.net.2")


def test_outside_networks_that_learn_or_teach_draw_no_warning():
    outside, inputs = around(nn.Sequential(nn.BatchNorm1d(4), nn.Dropout())), torch.randn(8, 4)

    def learn(module):
        for _ in range(3):
            outside(inputs).mean().backward()

    def recalibrate(module):
        torch.optim.swa_utils.update_bn(loader(), outside)

    @torch.no_grad()
    def teach(module):
        return outside(inputs) + outside(inputs + 1)

    @torch.no_grad()
    def teach_once_and_score(module):
        return outside(inputs).mean() + score_by_hand(module)

    assert findings(Plain(), at("on_train_epoch_end", learn)) == []
    assert findings(Plain(), at("on_train_epoch_end", recalibrate)) == []
    outside(inputs)
    for hook in (at("on_train_batch_end", teach), at("on_train_epoch_end", teach_once_and_score)):
        assert [severity for _, severity, _ in findings(Plain(), hook)] == ["hint"]


def test_recalibrating_a_copy_does_not_excuse_the_modules_own_layers():
    def recalibrate_and_score(module):
        torch.optim.swa_utils.update_bn(loader(), copy.deepcopy(module.net), module.device)
        score_by_hand(module, train_mode=True)

    job = Plain(around(nn.BatchNorm1d(4)))
    assert findings(job, at("on_train_epoch_end", recalibrate_and_score)) == expected(True, "net.1")


def test_counting_flops_on_the_meta_device_is_quiet():
    def count(module):
        with torch.device("meta"):
            network = around(nn.Sequential(nn.BatchNorm1d(4), nn.Dropout()))
            assert measure_flops(network, lambda: network(torch.randn(8, 4))) > 0

    guard = Guard(select=[RULE])
    fit(Plain(), at("on_train_start", count), guard)
    assert (guard.findings, guard.failed_checks) == ([], [])


@torch.no_grad()
def refresh(module):
    for inputs, _ in loader():
        module(inputs.to(module.device))


def refresh_into_underscore(module):
    for inputs, _ in loader():
        _ = module(inputs.to(module.device))


def refresh_from_scratch(module):
    module.net[1][0].reset_running_stats()
    score_by_hand(module, train_mode=True)


@pytest.mark.parametrize(
    "recalibrate",
    [
        lambda module: torch.optim.swa_utils.update_bn(loader(), module, module.device),
        refresh,
        refresh_into_underscore,
        refresh_from_scratch,
    ],
)
def test_batch_norm_recalibration_stays_quiet(recalibrate):
    net = around(nn.Sequential(nn.BatchNorm1d(4), nn.Dropout()))
    assert findings(Plain(net), at("on_train_epoch_end", recalibrate)) == []


@pytest.mark.parametrize("passes", [1, 3])
def test_warming_up_an_outside_network_is_quiet(passes):
    @torch.no_grad()
    def warm_up(module):
        teacher = around(nn.Dropout())
        for _ in range(passes):
            teacher(torch.randn(2, 4))

    assert findings(Plain(), at("on_train_start", warm_up)) == []
