"""Each mistake gets a short error with its cause and its fix."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.optim import SGD
from torch.optim.lr_scheduler import OneCycleLR, StepLR
from torch.utils.data import DataLoader
from torchmetrics import MeanAbsoluteError

from lit_guide import ClassificationModule, GuideModule, RegressionModule, StepOutput
from tests.helpers import blobs, mlp, quiet_trainer
from tests.module.jobs import classifier, fit, loader

INPUTS, LABELS = blobs(6).tensors


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("lr", 0),
        ("lr", float("nan")),
        ("lr", "3e-4"),
        ("clip_norm", -1),
        ("accumulate", 0),
        ("accumulate", 1.5),
        ("warmup_steps", -1),
        ("seed", -1),
        ("seed", 2**32),
        ("precision", "fp8"),
        ("matmul_precision", "low"),
        ("scheduler_interval", "batch"),
        ("monitor", ""),
        ("monitor_mode", "best"),
        ("compile", "fast"),
        ("guard", "no"),
        ("optimizer", "adam"),
        ("optimizer", SGD(mlp().parameters())),
        ("loss", nn.CrossEntropyLoss),
        ("loss", nn.CrossEntropyLoss(reduction="sum")),
    ],
)
def test_a_bad_value_is_refused_by_the_constructor(name, value):
    with pytest.raises(ValueError, match=f"^{name}"):
        classifier(**{name: value})


def test_a_misspelt_option_names_the_nearest():
    with pytest.raises(TypeError, match=r"'clip_nrom'.*Did you mean 'clip_norm'"):
        classifier(clip_nrom=1)


def test_a_task_needs_a_built_model_and_two_classes():
    with pytest.raises(ValueError, match="model must be a built"):
        ClassificationModule(nn.Linear, 3)
    with pytest.raises(ValueError, match="num_classes=1"):
        ClassificationModule(mlp(), 1)


class Returning(GuideModule):
    def __init__(self, result, metrics=None):
        super().__init__()
        self.network, self.result, self.metrics = mlp(), result, metrics or {}

    def step(self, batch):
        return self.result(self.network(batch[0]))

    def configure_metrics(self):
        return self.metrics


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (lambda out: None, "returned None"),
        (lambda out: out.mean().item(), r"a float.*without \.item"),
        (lambda out: (out.mean(), out), "a tuple.*StepOutput"),
        (lambda out: out.mean(1), r"shape \[8\], not a scalar"),
        (lambda out: StepOutput(out), r"shape \[8, 3\], not a scalar"),
        (lambda out: out.mean().detach(), "no trainable parameter"),
        (lambda out: StepOutput(out.mean(), count=-1), "count=-1"),
        (lambda out: StepOutput(out.mean(), count=out > 0), r"count of shape .* mask\.sum"),
    ],
)
def test_a_step_that_returns_no_usable_scalar(result, message):
    with pytest.raises(ValueError, match=rf"Returning\.step .*{message}"):
        fit(Returning(result))


@pytest.mark.parametrize(
    ("metrics", "message"),
    [({"mae": MeanAbsoluteError()}, "gave no predictions"), ({"mae": MeanAbsoluteError}, "built")],
)
def test_metrics_that_cannot_be_updated(metrics, message):
    with pytest.raises(ValueError, match=message):
        fit(Returning(torch.mean, metrics))


def test_a_missing_step_or_forward_is_named():
    with pytest.raises(ValueError, match="has no `step`"):
        fit(GuideModule())
    with pytest.raises(ValueError, match="has no `forward`"):
        quiet_trainer().predict(Returning(torch.mean), loader())


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ((INPUTS, torch.tensor([0, 1, 2, 3, 0, 1])), "label 3 is outside num_classes=3"),
        ((INPUTS, torch.tensor([0, 1, -1, -100, 0, 1])), "label -1 is outside"),
        ((INPUTS, LABELS + 0.5), "aren't whole numbers"),
        ((INPUTS, torch.ones(6, 3)), "don't add up to 1"),
        ((INPUTS, LABELS[:4]), "doesn't fit"),
        ((INPUTS, ("cat",) * 6), "not a tensor"),
        ((INPUTS, LABELS, LABELS), "tuple of 3"),
        ({"input": INPUTS, "label": LABELS}, "no 'labels'.*Did you mean 'label'.*target_key"),
    ],
)
def test_a_batch_that_does_not_fit_the_classifier(batch, message):
    with pytest.raises(ValueError, match=message):
        fit(classifier(), iter([batch]))


def test_outputs_that_do_not_fit_the_task():
    with pytest.raises(ValueError, match=r"\[8, 5\], which doesn't fit num_classes=3"):
        fit(classifier(mlp(outputs=5)))
    with pytest.raises(ValueError, match=r"\[8, 8\] and the target \[8\]"):
        fit(RegressionModule(mlp(outputs=8)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"optimizer": partial(SGD, lr=-1)}, "optimizer can't be built: Invalid learning rate"),
        ({"optimizer": list}, "must take the parameters"),
        ({"scheduler": StepLR}, "scheduler can't be built.*step_size"),
        ({"scheduler": lambda optimizer: OneCycleLR(optimizer, 0.1)}, "have total_steps filled in"),
        ({"scheduler": partial(OneCycleLR, max_lr=1, total_steps=2)}, "2 steps.*run has 5"),
    ],
)
def test_an_optimizer_or_scheduler_that_cannot_work(options, message):
    with pytest.raises(ValueError, match=message):
        fit(classifier(**options))


def test_an_own_configure_optimizers_must_not_drop_an_option():
    class Own(ClassificationModule):
        def configure_optimizers(self):
            return SGD(self.parameters())

    assert fit(Own(mlp(), 3)).global_step == 5
    with pytest.raises(ValueError, match="ignores the module's warmup_steps"):
        fit(Own(mlp(), 3, warmup_steps=3))


@pytest.mark.filterwarnings("ignore:Total length of")
@pytest.mark.parametrize(
    "data", [DataLoader([]), DataLoader(blobs(3), 4, drop_last=True), iter([])]
)
def test_an_own_loader_without_batches(data):
    with pytest.raises(ValueError, match="has no batches"):
        fit(classifier(), data)


def test_a_step_with_lightnings_signature_is_named():
    class Indexed(GuideModule):
        def step(self, batch, batch_idx):
            pass

    with pytest.raises(ValueError, match=r"step\(self, batch\)"):
        fit(Indexed())


def test_manual_optimization_without_a_training_step_is_named():
    module = classifier()
    module.automatic_optimization = False
    with pytest.raises(ValueError, match="no optimizer has stepped"):
        fit(module)
