"""AdamW's quicker form gives the plain one's bits, and leaves no trace."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.optim import AdamW
from torch.optim.lr_scheduler import LambdaLR

from lit_guide import ClassificationModule
from tests.helpers import mlp, quiet_trainer
from tests.module.jobs import classifier, fit, loader, plain_loop


@pytest.fixture
def joint_updates(monkeypatch):
    calls, update = [], torch._foreach_addcdiv_
    monkeypatch.setattr(torch, "_foreach_addcdiv_", lambda *args: calls.append(1) or update(*args))
    return calls


def network(width):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, width), nn.Tanh(), nn.Linear(width, 3))


@pytest.mark.parametrize(
    ("width", "settings", "expected"),
    [
        (37, {}, 10),
        (37, {"amsgrad": True, "maximize": True, "weight_decay": 0.3}, 10),
        (37, {"foreach": False}, 0),
        (37, {"fused": True}, 0),
        (37, {"lr": torch.tensor(0.01)}, 0),
        (100_000, {}, 0),
    ],
)
def test_weights_equal_a_plain_loops(width, settings, expected, joint_updates):
    ours, plain, optimizer = network(width), network(width), partial(AdamW, **settings)
    fit(classifier(ours, optimizer=optimizer, guard=False), max_epochs=2)
    assert len(joint_updates) == expected
    plain_loop(plain, loader(), optimizer(plain.parameters()), epochs=2, clip=1.0)
    assert all(map(torch.equal, ours.parameters(), plain.parameters()))


def test_a_schedule_may_turn_the_rate_into_a_tensor(joint_updates):
    scheduler = partial(LambdaLR, lr_lambda=lambda step: torch.tensor(0.5) if step > 1 else 1.0)
    trainer = fit(classifier(scheduler=scheduler, scheduler_interval="step"))
    assert (trainer.global_step, len(joint_updates)) == (5, 2)


def test_a_hook_may_turn_the_rate_into_a_tensor():
    class SetsItsRate(ClassificationModule):
        def on_before_optimizer_step(self, optimizer):
            optimizer.param_groups[0]["lr"] = torch.tensor(0.01)

    assert fit(SetsItsRate(mlp(), 3)).global_step == 5


def test_a_checkpoint_holds_the_optimizers_own_settings(joint_updates):
    fit(classifier()).save_checkpoint("saved.ckpt")
    (state,) = torch.load("saved.ckpt", weights_only=True)["optimizer_states"]
    assert len(joint_updates) == 5
    assert state["param_groups"][0]["foreach"] is None


def test_a_failed_step_leaves_the_optimizer_as_it_was():
    class Fails(ClassificationModule):
        def configure_gradient_clipping(self, *args, **kwargs):
            super().configure_gradient_clipping(*args, **kwargs)
            raise ZeroDivisionError

    trainer = quiet_trainer()
    with pytest.raises(ZeroDivisionError):
        trainer.fit(Fails(mlp(), 3), loader())
    assert trainer.optimizers[0].param_groups[0]["foreach"] is None
