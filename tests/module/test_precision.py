"""Mixed precision, the loss scaler, compile and channels_last."""

import copy
import pickle
from functools import partial

import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision, Precision
from torch import nn
from torch.optim import SGD, AdamW
from torch.optim.lr_scheduler import ExponentialLR
from torch.utils.data import DataLoader, TensorDataset

from lit_guide import RegressionModule
from lit_guide._practices.trainer_settings import automatic_precision
from tests.helpers import mlp, needs_cuda, quiet_trainer, weights
from tests.module.jobs import (
    AtEachStep,
    classifier,
    fit,
    gradient,
    loader,
    plain_loop,
    rates,
    table_row,
)


def fp16(scale=2.0**10):
    return [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=scale))]


def output_dtypes(module):
    seen = set()
    module.model[0].register_forward_hook(lambda layer, inputs, output: seen.add(output.dtype))
    return seen


@pytest.mark.parametrize(
    ("on_module", "on_trainer", "dtype"),
    [
        ("auto", {}, torch.float32),
        ("bf16-mixed", {}, torch.bfloat16),
        ("16-mixed", {}, torch.bfloat16),
        (64, {}, torch.float64),
        ("bf16-mixed", {"precision": "64-true"}, torch.float64),
        ("bf16-mixed", {"precision": "32-true"}, torch.bfloat16),
        ("bf16-mixed", {"plugins": [Precision()]}, torch.float32),
        ("bf16-mixed", {"plugins": fp16()}, torch.float16),
    ],
)
def test_the_precision_in_force(on_module, on_trainer, dtype):
    module = classifier(precision=on_module)
    seen = output_dtypes(module)
    trainer = fit(module, loader(), loader(), **on_trainer)
    trainer.test(module, loader())
    assert seen == {dtype}
    assert all(trainer.precision_plugin is plugin for plugin in on_trainer.get("plugins", []))


@pytest.mark.parametrize(("has_bf16", "precision"), [(True, "bf16-mixed"), (False, "16-mixed")])
def test_auto_is_mixed_on_cuda_only(monkeypatch, has_bf16, precision):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: has_bf16)
    assert automatic_precision(torch.device("cuda")) == precision
    assert automatic_precision(torch.device("mps")) == "32-true"


def test_regression_keeps_full_precision_where_auto_is_mixed(monkeypatch):
    target = "lit_guide._practices.trainer_settings.automatic_precision"
    monkeypatch.setattr(target, lambda device: "bf16-mixed")
    assert fit(classifier()).precision == "bf16-mixed"
    assert fit(RegressionModule(mlp(outputs=1))).precision == "32-true"


@needs_cuda
@pytest.mark.parametrize("precision", ["auto", "16-mixed"])
def test_mixed_precision_trains_on_cuda(precision):
    module = classifier(
        precision=precision, optimizer=partial(AdamW, lr=0.05, fused=True), accumulate=2
    )
    seen = output_dtypes(module)
    trainer = fit(module, loader(200), loader(), accelerator="cuda", max_epochs=5)
    assert seen <= {torch.bfloat16, torch.float16}
    assert trainer.callback_metrics["val_accuracy"] > 0.7


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("half", ["fp16", "bf16"])
def test_clipping_acts_on_unscaled_gradients(half, fused):
    sgd = partial(SGD, lr=0.5, fused=fused)
    module, network = classifier(optimizer=sgd, clip_norm=0.6, accumulate=2), mlp()
    norms = AtEachStep(lambda _, module: float(gradient(module).norm()))
    precision = {"plugins": fp16()} if half == "fp16" else {"precision": "bf16-mixed"}
    fit(module, loader(37), callbacks=[norms], max_epochs=3, **precision)
    plain_loop(network, loader(37), sgd(network.parameters()), epochs=3, window=2, clip=0.6)
    assert min(norms.seen) < 0.6 < max(norms.seen) < 5
    torch.testing.assert_close(weights(module), weights(network), atol=1e-2, rtol=0)


def test_a_step_that_the_scaler_skips_does_not_advance_the_schedule():
    scheduler = partial(ExponentialLR, gamma=0.5)
    module = classifier(lr=1e-3, scheduler=scheduler, scheduler_interval="step")
    spy = rates()
    finite = AtEachStep(lambda _, module: bool(gradient(module).isfinite().all()))
    fit(module, loader(80), callbacks=[spy, finite], plugins=fp16(2.0**20))
    assert set(finite.seen) == {True, False}
    assert spy.seen == pytest.approx([1e-3 * 0.5 ** sum(finite.seen[:i]) for i in range(10)])


def test_a_large_count_does_not_overflow_fp16():
    plugins = fp16(2.0**14)
    batches = [next(iter(loader(size, size))) for size in (1, 900, 1, 900)]
    fit(classifier(accumulate=2), iter(batches), plugins=plugins)
    assert plugins[0].scaler.get_scale() == 2.0**14


def test_compile_covers_a_bare_sequential_and_changes_no_result():
    torch.compiler.reset()
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    compiled, eager = classifier(compile="aot_eager"), classifier()
    fit(compiled, loader(37), loader())
    fit(eager, loader(37), loader())
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] > graphs
    torch.testing.assert_close(compiled.state_dict(), eager.state_dict())
    for twin in (copy.deepcopy(compiled), pickle.loads(pickle.dumps(compiled))):
        nn.init.zeros_(twin.model[3].weight)
        (logits, *_) = quiet_trainer().predict(twin, loader())
        torch.testing.assert_close(logits[0], twin.model[3].bias.detach())


class Convolutional(nn.Module):
    def __init__(self, flatten):
        super().__init__()
        self.conv, self.volume, self.head = nn.Conv2d(2, 4, 3), nn.Conv3d(1, 1, 1), nn.Linear(16, 3)
        self.flatten = flatten

    def forward(self, images):
        self.got_channels_last = images.is_contiguous(memory_format=torch.channels_last)
        return self.head(self.flatten(self.conv(images)))


def images():
    return DataLoader(TensorDataset(torch.rand(9, 2, 4, 4), torch.arange(9) % 3), 4)


def test_channels_last_converts_weights_and_inputs(capsys):
    network, data = Convolutional(nn.Flatten()), images()
    twin = copy.deepcopy(network)
    fit(classifier(network, channels_last=True, optimizer=SGD), data)
    assert network.got_channels_last
    assert network.conv.weight.is_contiguous(memory_format=torch.channels_last)
    assert table_row(capsys.readouterr().out, "channels_last") == ("on", "module")
    plain_loop(twin, data, SGD(twin.parameters()), clip=1)
    torch.testing.assert_close(network.state_dict(), twin.state_dict())


def test_a_view_that_channels_last_breaks_is_explained():
    network = Convolutional(lambda features: features.view(len(features), -1))
    with pytest.raises(ValueError, match=r"Use \.reshape"):
        fit(classifier(network, channels_last=True), images())
