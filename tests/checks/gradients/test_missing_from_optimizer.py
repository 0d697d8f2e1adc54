import lightning.pytorch as pl
import pytest
import torch
from torch import nn

from lit_guide.callbacks import Guard
from tests.checks.gradients.optimizing import varied
from tests.checks.jobs import Job, assert_sound, findings_of, run_job


class OmitsTheHead(Job):
    def configure_optimizers(self):
        return torch.optim.SGD(self.net[0].parameters(), lr=0.05)


class ReplacesTheHead(Job):
    def on_train_start(self):
        self.net[3] = nn.Linear(8, 3).to(self.device)


class Unfreeze(pl.Callback):
    def __init__(self, adds_group):
        self.adds_group = adds_group

    def setup(self, trainer, pl_module, stage):
        pl_module.net[3].requires_grad_(False)

    def on_train_epoch_start(self, trainer, pl_module):
        if trainer.current_epoch == 2:
            head = pl_module.net[3].requires_grad_()
            if self.adds_group:
                trainer.optimizers[0].add_param_group({"params": head.parameters()})


def unfreezing(adds_group):
    return varied(OmitsTheHead, trainer_options=lambda self: {"callbacks": [Unfreeze(adds_group)]})


class UpdatesByHand(OmitsTheHead):
    def on_train_epoch_end(self):
        for parameter in self.net[3].parameters():
            if parameter.grad is not None:
                parameter.data -= 0.01 * parameter.grad
        self.net[3].zero_grad()


class OwnOptimizer(OmitsTheHead):
    def on_train_start(self):
        self.own = torch.optim.SGD(self.net[3].parameters(), lr=0.05)

    def on_train_batch_end(self, *_):
        self.own.step()
        self.own.zero_grad()


@pytest.mark.parametrize("job", [OmitsTheHead, ReplacesTheHead, unfreezing(adds_group=False)])
def test_a_layer_that_no_optimizer_holds_is_one_finding(job):
    found = [(f.rule, f.where) for f in findings_of(job) if f.severity != "hint"]
    assert found == [("missing-from-optimizer", "net.3")]


@pytest.mark.parametrize(
    "job",
    [
        varied(Job, setup=lambda self, stage: ReplacesTheHead.on_train_start(self)),
        unfreezing(adds_group=True),
        varied(UpdatesByHand, trainer_options=lambda self: {"limit_val_batches": 0}),
        OwnOptimizer,
    ],
)
def test_a_layer_that_is_updated_somehow_is_quiet(job):
    assert_sound(job)


def test_a_layer_can_be_excused():
    guard = Guard(select=["missing-from-optimizer"], ignore=["missing-from-optimizer:net.3"])
    run_job(OmitsTheHead, guard)
    assert not guard.findings
