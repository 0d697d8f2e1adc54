"""The rule grad-in-eval: each fault beside its sound twin, and what must stay quiet."""

import pytest
import torch

from lit_guide.callbacks import Guard
from tests.callbacks.jobs import Plain, at, findings, fit, loader, score_by_hand
from tests.helpers import mlp, quiet_trainer

RULE = "grad-in-eval"
twins = pytest.mark.parametrize("faulty", [True, False], ids=["faulty", "sound"])


class Evaluates(Plain):
    """Runs `action(net, inputs)` in every evaluation step, with gradients on or off."""

    def __init__(self, action=lambda net, inputs: net(inputs).mean(), grad=True):
        super().__init__()
        self.action, self.grad = action, grad

    def validation_step(self, batch, batch_idx):
        with torch.set_grad_enabled(self.grad):
            self.action(self.net, batch[0].clone())

    test_step = predict_step = validation_step


def expected(faulty, where):
    return [(RULE, "warning", where)] if faulty else []


@twins
def test_gradients_turned_on_in_the_validation_step(faulty):
    assert findings(Evaluates(grad=faulty), max_epochs=2) == expected(faulty, "net")


@twins
def test_gradients_turned_on_for_the_whole_validation_loop(faulty):
    callback = at("on_validation_start", lambda module: torch.set_grad_enabled(faulty))
    assert findings(Plain(), callback) == expected(faulty, "Plain")


@twins
@pytest.mark.parametrize("stage", ["validate", "test", "predict"])
@pytest.mark.filterwarnings("ignore:predict returned None")
def test_every_kind_of_evaluation_is_watched(stage, faulty):
    guard = Guard()
    trainer = quiet_trainer(callbacks=[guard], inference_mode=False)
    getattr(trainer, stage)(Evaluates(grad=faulty), loader())
    assert [(f.rule, f.severity, f.where) for f in guard.findings] == expected(faulty, "net")


@twins
@pytest.mark.parametrize("hook", ["on_train_start", "on_train_batch_end", "on_train_epoch_end"])
def test_a_loop_written_by_hand_without_no_grad(hook, faulty):
    callback = at(hook, lambda module: score_by_hand(module, grad=faulty))
    assert findings(Plain(), callback, max_epochs=2) == expected(faulty, "Plain")


def test_a_fault_that_starts_late_is_found_at_its_step():
    start = at("on_train_epoch_start", lambda m: setattr(m, "grad", m.current_epoch >= 5))
    guard = Guard(select=[RULE])
    fit(Evaluates(grad=False), start, guard, max_epochs=8)
    assert [(finding.rule, finding.step) for finding in guard.findings] == [(RULE, 24)]


def test_a_loop_with_both_faults_draws_both_findings():
    callback = at("on_train_epoch_end", lambda m: score_by_hand(m, train_mode=True, grad=True))
    assert [rule for rule, *_ in findings(Plain(), callback)] == ["train-mode-in-eval", RULE]


def forces(net, positions):
    energy = net(positions.requires_grad_()).sum()
    return torch.autograd.grad(energy, positions)


def saliency(net, inputs):
    net(inputs.requires_grad_())[:, 0].sum().backward(inputs=[inputs])


def optimize_then_score(net, inputs):
    optimizer = torch.optim.SGD([inputs.requires_grad_()], lr=0.1)
    for _ in range(2):
        net(inputs).square().mean().backward(inputs=[inputs])
        optimizer.step()
    return net(inputs)


def jacobians(net, inputs):
    return torch.vmap(torch.func.jacrev(net))(inputs)


def adapt_in_train_mode(net, inputs):
    net.train()(inputs).square().mean().backward()


@pytest.mark.parametrize(
    "use", [forces, saliency, optimize_then_score, jacobians, adapt_in_train_mode]
)
def test_a_graph_that_is_used_stays_quiet(use):
    assert findings(Evaluates(use)) == []


def test_one_backward_call_may_serve_all_the_batches():
    losses = []

    def backward(module):
        with torch.enable_grad():
            sum(losses).backward()
        losses.clear()

    module = Evaluates(lambda net, inputs: losses.append(net(inputs).mean()))
    assert findings(module, at("on_validation_epoch_end", backward)) == []


def test_a_frozen_network_builds_no_graph():
    module = Evaluates(lambda net, inputs: module.frozen(inputs))
    module.frozen = mlp().requires_grad_(False)
    assert findings(module) == []
