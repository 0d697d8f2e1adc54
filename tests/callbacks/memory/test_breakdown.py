"""MemoryReport's breakdown, against hand calculations and torch's saved-tensor hooks."""

import json
import re
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from lit_guide import RegressionModule
from lit_guide.callbacks import MemoryReport
from lit_guide.callbacks._memory import internals
from tests.callbacks.jobs import at
from tests.callbacks.memory.jobs import (
    ACTIVATIONS,
    IN,
    OUT,
    ROWS,
    WEIGHTS,
    WIDE,
    Squares,
    network,
    report_of,
    rows,
)
from tests.helpers import needs_cuda, quiet_trainer, run_python

pytestmark = pytest.mark.filterwarnings("error:MemoryReport failed")
# Adam keeps two moments of each weight, and a step count for each of the four tensors.
BY_HAND = {
    "parameters": WEIGHTS,
    "gradients": WEIGHTS,
    "optimizer": 2 * WEIGHTS + 4 * 4,
    "activations": ACTIVATIONS,
}


def as_they_are(inputs):
    return DataLoader([[tensor] for tensor in inputs], batch_size=None)


def modules_listed(capsys):
    return re.findall(r"^    (\S+ \(\w+\))", capsys.readouterr().out, flags=re.M)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"accumulate_grad_batches": 3},
        {"max_steps": 1},
        pytest.param({"accelerator": "cuda"}, marks=needs_cuda),
    ],
    ids=str,
)
def test_it_equals_the_hand_calculation(options):
    assert report_of(Squares, **options).breakdown == BY_HAND


def test_modules_are_listed_by_what_they_hold(capsys):
    report_of(Squares)
    assert modules_listed(capsys) == ["net.0 (Linear)", "net.2 (Linear)", "net.1 (ReLU)"]
    report_of(Squares, lambda: rows(size=4096))
    assert modules_listed(capsys) == ["net.1 (ReLU)", "net.0 (Linear)", "net.2 (Linear)"]


class Doubles(torch.autograd.Function):
    @staticmethod
    def forward(context, inputs):
        context.save_for_backward(inputs + 1)
        return 2 * inputs

    @staticmethod
    def backward(context, gradient):
        return 2 * gradient


class Applies(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, inputs):
        return self.function(inputs)


def in_place(kind):
    return [nn.Unflatten(1, (8, 8)), nn.Linear(8, 99), kind(inplace=True), nn.Dropout()]


LAYERS = {
    "cnn": lambda: [
        nn.Unflatten(1, (1, 8, 8)),
        *(nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.MaxPool2d(2)),
    ],
    "transformer": lambda: [
        nn.Unflatten(1, (4, 16)),
        nn.TransformerEncoderLayer(16, 2, 64, batch_first=True),
    ],
    "lstm": lambda: [nn.LSTM(IN, 32), Applies(lambda result: result[0])],
    "relu in place on a view": lambda: in_place(nn.ReLU),
    "silu in place on a view": lambda: in_place(nn.SiLU),
    "custom function": lambda: [nn.Linear(IN, 99), Applies(Doubles.apply)],
    "indexing": lambda: [nn.Linear(IN, 99), Applies(lambda x: x[torch.arange(ROWS).repeat(9)])],
    "frozen start": lambda: [network().requires_grad_(False), nn.Linear(OUT, 9)],
}


@pytest.mark.parametrize("kind", LAYERS)
def test_activations_are_what_a_plain_loop_saves(kind):
    net, saved = nn.Sequential(*LAYERS[kind]()), {}

    def pack(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda _: None):
        net(torch.randn(ROWS, IN)).square().mean()
    for weight in net.state_dict().values():
        saved.pop(weight.untyped_storage().data_ptr(), None)
    measured = report_of(lambda: Squares(nn.Sequential(*LAYERS[kind]()))).breakdown["activations"]
    assert measured == pytest.approx(sum(map(len, saved.values())), rel=0.01)


def test_mixed_precision_halves_them_and_adds_the_cast_weight():
    breakdown = report_of(Squares, precision="bf16-mixed").breakdown
    assert breakdown == {**BY_HAND, "activations": ACTIVATIONS // 2 + 2 * WIDE * OUT}


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_block_keeps_only_its_input(reentrant):
    class Checkpointed(Squares):
        def forward(self, inputs):
            # Running statistics would show if measuring made the block run again.
            return checkpoint(self.net, (inputs + 1).requires_grad_(), use_reentrant=reentrant)

    report = report_of(lambda: Checkpointed(network().append(nn.BatchNorm1d(OUT))))
    random_state = reentrant * torch.get_rng_state().nbytes
    assert report.breakdown["activations"] == 4 * ROWS * (IN + OUT) + random_state


def test_tied_weights_count_once():
    def build():
        net = nn.Sequential(nn.Linear(IN, IN, bias=False), nn.Linear(IN, IN, bias=False))
        net[1].weight = net[0].weight
        return Squares(net)

    size = 4 * IN * IN
    assert [*report_of(build).breakdown.values()] == [size, size, 2 * size + 4, 3 * 4 * ROWS * IN]


def test_a_sparse_gradient_counts_its_rows():
    class Sparse(Squares):
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    batches = as_they_are([torch.arange(ROWS)] * 2)
    report = report_of(lambda: Sparse(nn.Embedding(9999, OUT, sparse=True)), lambda: batches)
    assert report.breakdown["gradients"] == ROWS * (4 * OUT + 8)
    assert report.breakdown["parameters"] == 4 * 9999 * OUT


@pytest.mark.filterwarnings("ignore:The total number of parameters")
def test_lazy_layers_count_once_they_exist():
    def build():
        return Squares(nn.Sequential(nn.LazyLinear(WIDE), nn.ReLU(), nn.LazyLinear(OUT)))

    assert report_of(build, max_steps=1).breakdown == BY_HAND


def test_a_batch_that_is_a_slice_does_not_count_the_whole_dataset():
    report = report_of(Squares, lambda: as_they_are(torch.randn(9 * ROWS, IN).split(ROWS)))
    assert report.breakdown == BY_HAND


def test_the_largest_batch_is_found_wherever_it_comes():
    sizes = [8] * 11 + [ROWS, 8, 8, 2]
    batches = as_they_are(torch.randn(size, IN) for size in sizes)
    assert report_of(Squares, lambda: batches).breakdown == BY_HAND


def test_layers_that_thaw_in_a_later_epoch_are_counted():
    report, module = MemoryReport(), Squares()
    thaw = at("on_train_epoch_start", lambda m: m.net[0].requires_grad_(m.current_epoch == 1))
    quiet_trainer(callbacks=[report, thaw], max_epochs=2).fit(module, rows(5))
    assert report.breakdown == BY_HAND


class Pair(Squares):
    """Two networks take turns, and each drops its gradients as soon as it has stepped."""

    def __init__(self, bare):
        super().__init__()
        self.other, self.bare, self.automatic_optimization = network(), bare, False

    def training_step(self, batch):
        for net, optimizer in zip((self.net, self.other), self.optimizers(), strict=True):
            loss = net(batch[0]).square().mean()
            loss.backward() if self.bare else self.manual_backward(loss)
            optimizer.step()
            optimizer.zero_grad()

    def configure_optimizers(self):
        return torch.optim.Adam(self.net.parameters()), torch.optim.SGD(self.other.parameters())


@pytest.mark.parametrize("bare", [False, True])
def test_manual_optimization_with_two_optimizers(bare):
    both = {"parameters": 2 * WEIGHTS, "gradients": 2 * WEIGHTS}
    # A bare backward call hides what was saved after the last module.
    seen = {"activations": ACTIVATIONS - bare * 4 * ROWS * OUT}
    assert report_of(lambda: Pair(bare)).breakdown == BY_HAND | both | seen


def test_a_step_may_use_torch_func_and_hooks_of_its_own():
    class Functional(Squares):
        def training_step(self, batch):
            slope = torch.func.grad(lambda inputs: self(inputs).sum())(batch[0])
            with torch.autograd.graph.save_on_cpu():
                return super().training_step(batch) + slope.detach().mean()

    assert report_of(Functional).breakdown == BY_HAND


class Breaks(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = network()

    def forward(self, inputs):
        for layer in self.layers:
            inputs = layer(inputs)
            torch._dynamo.graph_break()
        return inputs


@pytest.mark.parametrize("how", ["part", "in place", "function", "graph break"])
@pytest.mark.usefixtures("fresh_compiler")
def test_compiled_code_is_measured_and_compiled_no_more_often(how, capsys):
    graphs = []

    def backend(graph, inputs):
        graphs[-1] += 1
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    def build():
        torch.compiler.reset()
        graphs.append(0)
        module = Squares(Breaks() if how == "graph break" else None)
        if how == "in place":
            module.compile(backend=backend)
        elif how == "function":
            module.forward = torch.compile(module.forward, backend=backend)
        else:
            module.net = torch.compile(module.net, backend=backend)
        return module

    assert report_of(build).breakdown == BY_HAND
    assert graphs[0] == graphs[1]
    assert "_orig_mod" not in capsys.readouterr().out


def test_the_guards_probes_and_the_bases_change_nothing():
    report, batches = MemoryReport(), [[torch.randn(ROWS, IN), torch.randn(ROWS, OUT)]] * 4
    module = RegressionModule(network())
    trainer = quiet_trainer(callbacks=[report], enable_model_summary=True, limit_val_batches=0)
    trainer.fit(module, DataLoader(batches, batch_size=None))
    # The loss also keeps its target.
    expected = {**BY_HAND, "activations": ACTIVATIONS + 4 * ROWS * OUT}
    assert report.breakdown == pytest.approx(expected, rel=0.001)


def test_it_is_that_of_the_latest_fit():
    report = MemoryReport()
    assert report.breakdown == {}
    quiet_trainer(callbacks=[report]).fit(Squares(), rows(size=4 * ROWS))
    quiet_trainer(callbacks=[report]).fit(Squares(), rows())
    quiet_trainer(callbacks=[report]).validate(Squares(), rows(size=1), verbose=False)
    assert report.breakdown == BY_HAND


def test_a_failure_in_measuring_warns_once_and_training_goes_on(monkeypatch):
    monkeypatch.setattr(internals, "saved_by", None)
    with pytest.warns(UserWarning, match="MemoryReport failed") as caught:
        assert report_of(Squares).breakdown == {}
    assert sum("MemoryReport" in str(warning.message) for warning in caught) == 1


@pytest.mark.slow
def test_each_rank_has_its_own_and_the_one_that_runs_out_says_so():
    Path("job.py").write_text(
        """
import json, pathlib
from lightning.pytorch.strategies import DDPStrategy
from tests.callbacks.jobs import at
from tests.callbacks.memory.jobs import *

report = MemoryReport()
write = lambda m: pathlib.Path(f"{m.global_rank}.json").write_text(json.dumps(report.breakdown))
strategy = DDPStrategy(gradient_as_bucket_view=True)
trainer = quiet_trainer(callbacks=[report, at("on_train_end", write)], devices=2, strategy=strategy)
trainer.fit(Squares(), rows(8))
trainer.callbacks.append(at("on_validation_batch_start", lambda m: bytes(m.global_rank * 2**62)))
trainer.validate(Squares(), rows(), verbose=False)
trainer.strategy.barrier()
"""
    )
    done = run_python("job.py")
    assert "Out of memory during validation, at step 4, on rank 1." in done.stderr
    assert [json.loads(Path(f"{rank}.json").read_text()) for rank in (0, 1)] == [BY_HAND] * 2
    assert done.stdout.count("A training step") == 1
    assert "net.1 (ReLU)" in done.stdout
