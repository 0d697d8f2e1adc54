"""How much two first steps may differ."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision
from torch.utils.data import DataLoader

from lit_guide._tuning.first_step import FirstStepRecorder, NoDropout
from lit_guide._tuning.numerics import FirstStep, disagreement
from tests.command.project import PlainModule
from tests.helpers import blobs, mlp, quiet_trainer
from tests.tuning.project import DropsEverywhere


def step(loss=2.0, scale=1.0, small=0.005):
    return FirstStep(loss, {"big": scale * np.ones(4), "small": np.full(4, small)})


@pytest.mark.parametrize(
    ("trial", "number_format", "problem"),
    [
        (step(2.01, 1.05), "bfloat16", None),
        (step(2.01), "float32", "changes the loss by 0.5%"),
        (step(scale=1.05), "float32", "changes the gradients by 5%"),
        (step(scale=1.3), "bfloat16", "changes the gradients by 30%"),
        (step(small=0), "bfloat16", "small no longer gets a gradient"),
        (step(math.nan), "bfloat16", "no longer finite"),
        (step(scale=math.inf), "bfloat16", "no longer finite"),
    ],
)
def test_the_room_depends_on_the_number_format(trial, number_format, problem):
    found = disagreement(step(), trial, number_format)
    assert found is None if problem is None else problem in found


def test_a_network_that_amplifies_rounding_gets_more_room_up_to_a_limit():
    assert disagreement(step(), step(scale=1.25), "bfloat16", nudged=step(scale=1.2)) is None
    assert disagreement(step(), step(scale=-1), "bfloat16", nudged=step(scale=-1)) is None
    assert "loss" in disagreement(step(), step(2.2), "bfloat16", nudged=step(3.0))
    assert disagreement(step(), step(scale=1.3), "bfloat16", nudged=step(scale=1.01))
    assert "norm" in disagreement(step(), step(scale=1.8), "bfloat16", nudged=step(scale=3))


def test_an_update_smaller_than_the_weights_rounding_is_not_compared():
    job = replace(step(), weights={"big": np.ones(4)}, updates={"big": np.full(4, 1e-7)})
    assert disagreement(job, replace(job, updates={"big": np.zeros(4)}), "float32") is None


@pytest.mark.parametrize("has_scaler", [False, True])
def test_the_recorded_step_is_plain_torchs_without_dropout(has_scaler):
    inputs, labels = blobs(8).tensors
    network = mlp(dropout=0.5).eval()
    loss = torch.nn.functional.cross_entropy(network(inputs), labels)
    loss.backward()

    module, recorder = PlainModule(mlp(dropout=0.5)), FirstStepRecorder(0, is_random=False)
    plugins = [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu"))] * has_scaler
    quiet_trainer(callbacks=[recorder], plugins=plugins).fit(module, DataLoader(blobs(8), 8))
    recorded = recorder.finish(module)
    assert recorded.loss == pytest.approx(loss.item(), rel=1e-3)
    assert not recorded.is_random
    for name, weight in network.named_parameters():
        gradient = weight.grad.flatten().numpy()
        assert recorded.gradients[f"model.{name}"] == pytest.approx(gradient, abs=1e-3)
        assert recorded.updates[f"model.{name}"] == pytest.approx(-0.1 * gradient, abs=1e-4)


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.slow
def test_code_still_compiles_whole_with_dropout_off():
    # Code that fell back to eager would pass every check.
    network, images = DropsEverywhere(), torch.randn(2, 3, 8, 8)
    with NoDropout():
        torch.manual_seed(0)
        compiled = torch.compile(network, backend="eager", fullgraph=True)(images)
    torch.manual_seed(0)
    torch.testing.assert_close(compiled, network.eval()(images))
