"""The guard's rules on compiled models, whose layers call no hooks."""

import pytest
import torch
from torch import nn

from lit_guide import ClassificationModule
from tests.callbacks.jobs import Plain, at, findings, score_by_hand
from tests.helpers import mlp

pytestmark = pytest.mark.usefixtures("fresh_compiler")
twins = pytest.mark.parametrize("faulty", [True, False], ids=["faulty", "sound"])


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.drop, self.head = nn.Dropout(), nn.Linear(4, 3)

    def forward(self, inputs):
        return self.head(self.drop(inputs))


def wrapped():
    return Plain(torch.compile(Net(), backend="aot_eager"))


def in_place():
    module = Plain(Net())
    module.net.compile(backend="aot_eager")
    return module


class Silent(Plain):
    """Logs nothing, because torch can't compile `self.log`."""

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def validation_step(self, batch, batch_idx):
        return self.loss(batch)


def whole():
    return torch.compile(Silent(Net()), backend="aot_eager")


def by_the_base():
    return ClassificationModule(Net(), 3, loss=nn.CrossEntropyLoss(), compile="aot_eager")


@twins
@pytest.mark.parametrize("build", [wrapped, in_place, whole, by_the_base])
def test_train_mode_in_validation(build, faulty):
    found = findings(build(), at("on_validation_start", lambda module: module.train(faulty)))
    where = "model.drop" if build is by_the_base else "net.drop"
    assert found == [("train-mode-in-eval", "warning", where)] * faulty


@twins
@pytest.mark.parametrize(
    ("fault", "rule"), [("train_mode", "train-mode-in-eval"), ("grad", "grad-in-eval")]
)
def test_a_loop_written_by_hand(fault, rule, faulty):
    callback = at("on_train_epoch_end", lambda module: score_by_hand(module, **{fault: faulty}))
    found = findings(wrapped(), callback, validate=False)
    assert [(rule, severity) for rule, severity, _ in found] == [(rule, "warning")] * faulty


def test_monte_carlo_dropout_is_only_a_hint():
    class Job(Plain):
        def validation_step(self, batch, batch_idx):
            self.net.train()
            self.log("spread", torch.stack([self(batch[0]) for _ in range(3)]).std())

    module = Job(torch.compile(mlp(dropout=0.5), backend="aot_eager"))
    assert findings(module) == [("train-mode-in-eval", "hint", "net.2")]


def test_the_guard_adds_no_compilation():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    findings(Plain(torch.compile(Net(), backend=backend)), max_epochs=3)
    assert len(graphs) == len(["training", "validation"])
