"""Sound code that runs forward passes outside the training step draws no warning."""

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.tuner import Tuner
from torch import nn
from torch.utils.checkpoint import checkpoint
from torchmetrics import MeanSquaredError

from lit_guide.callbacks import Guard
from tests.callbacks.jobs import Plain, at, findings
from tests.checks.jobs import Job
from tests.helpers import quiet_trainer

INPUTS = torch.arange(16.0).reshape(4, 4)


def job(kind=Plain):
    return kind(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 3)))


@pytest.mark.parametrize(
    "callback",
    [
        lambda: pl.callbacks.StochasticWeightAveraging(0.01, swa_epoch_start=1),
        # On a GPU, torch can't average BatchNorm's integer buffer.
        pytest.param(pl.callbacks.WeightAveraging, marks=pytest.mark.on_cpu),
        lambda: pl.callbacks.LearningRateFinder(num_training_steps=14, early_stop_threshold=None),
        pl.callbacks.ModelSummary,
    ],
)
def test_lightnings_own_callbacks(callback):
    module = job()
    module.example_input_array = INPUTS
    assert findings(module, callback(), max_epochs=2, enable_model_summary=True) == []


def test_a_learning_rate_search():
    guard, module = Guard(), job(Job)
    trainer = quiet_trainer(callbacks=[guard])
    loaders = module.train_dataloader(), module.val_dataloader()
    module.lr = 0.05
    Tuner(trainer).lr_find(module, *loaders, num_training=14, early_stop_threshold=None)
    trainer.fit(module, *loaders)
    assert guard.findings == []


class Checkpointed(Plain):
    def forward(self, inputs):
        return checkpoint(self.net, inputs, use_reentrant=False)


class Closure(Plain):
    def configure_optimizers(self):
        return torch.optim.LBFGS(self.parameters(), max_iter=2)


class Teacher(Plain):
    def training_step(self, batch, batch_idx):
        with torch.no_grad():
            targets = self(batch[0])
        return nn.functional.mse_loss(self(batch[0]), targets)


class Augments(Plain):
    def on_after_batch_transfer(self, batch, dataloader_idx):
        return (self.net[2](batch[0]), batch[1])


class BuildsLazyLayers(Plain):
    def on_fit_start(self):
        self(INPUTS.to(self.device))


class LearnsAhead(Plain):
    def on_train_batch_start(self, batch, batch_idx):
        self.ahead = self.loss(batch)

    def training_step(self, batch, batch_idx):
        return self.ahead


class ScoresTrainingOutputs(Plain):
    def setup(self, stage):
        self.error, self.squash = MeanSquaredError(), nn.Sigmoid()

    def training_step(self, batch, batch_idx):
        outputs = self(batch[0])
        return {"loss": outputs.mean(), "outputs": outputs}

    def on_train_batch_end(self, outputs, batch, batch_idx):
        targets = torch.zeros(4, 3, device=self.device)
        self.log("error", self.error(self.squash(outputs["outputs"]), targets))


class Exports(Plain):
    def on_train_end(self):
        self.exported = torch.jit.trace(self.net.eval(), INPUTS.to(self.device), check_trace=False)


@pytest.mark.parametrize(
    "kind",
    [
        Plain,
        Checkpointed,
        Closure,
        Teacher,
        Augments,
        BuildsLazyLayers,
        LearnsAhead,
        ScoresTrainingOutputs,
        Exports,
    ],
)
@pytest.mark.filterwarnings("ignore:`torch.jit.trace.* is deprecated")
def test_passes_that_serve_training_or_export(kind):
    assert findings(job(kind), max_epochs=2) == []


def test_a_probe_that_learns_from_the_networks_features():
    probe = nn.Linear(3, 1)

    def learn(module):
        with torch.no_grad():
            features = module(INPUTS.to(module.device))
        probe.to(module.device)(features).mean().backward()

    assert findings(job(), at("on_train_batch_end", learn)) == []


@pytest.mark.parametrize("hook", ["on_fit_start", "on_train_start", "on_train_batch_start"])
def test_a_single_pass_before_training_is_only_a_hint(hook):
    found = findings(Plain(), at(hook, lambda module: module(INPUTS.to(module.device)).shape))
    assert [severity for _, severity, _ in found] == ["hint", "hint"]
