"""What the bases spare a Trainer changes nothing that a user sees."""

import copy
import io
import pickle
import re
from types import SimpleNamespace

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import RichProgressBar
from lightning.pytorch.profilers import SimpleProfiler
from rich import reconfigure
from torch import nn

from lit_guide import ClassificationModule
from lit_guide._practices import overhead
from tests.helpers import mlp
from tests.module.jobs import classifier, fit, loader

needs_timed_bar = pytest.mark.skipif(
    RichProgressBar().refresh_rate != 100, reason="this Lightning's bar redraws by batch count"
)


@pytest.fixture(autouse=True)
def restored_console():
    yield
    reconfigure()


class ShowsItsBatch(ClassificationModule):
    def on_train_batch_start(self, batch, batch_idx):
        self.log("batch", float(batch_idx), prog_bar=True)


class ReadsTheBar(Callback):
    """Records the bar's count and score after each batch, and moves a clock on by 0.07 s."""

    def __init__(self):
        self.counts, self.scores, self.now = [], [], 0.0

    def on_train_batch_end(self, trainer, *_):
        bar = trainer.progress_bar_callback
        self.counts.append(bar.train_progress_bar.completed)
        self.scores.append(bar._metric_component._metrics.get("batch"))
        self.now += 0.07


def watched_fit(monkeypatch, is_terminal, **bar_options):
    screen, reader = io.StringIO(), ReadsTheBar()
    monkeypatch.setattr(overhead, "time", SimpleNamespace(monotonic=lambda: reader.now))
    console = {"file": screen, "force_terminal": is_terminal, "width": 150}
    callbacks = [RichProgressBar(console_kwargs=console, **bar_options), reader]
    module = ShowsItsBatch(mlp(), 3)
    fit(module, loader(64), callbacks=callbacks, enable_progress_bar=True, max_epochs=1)
    return reader, screen.getvalue()


@needs_timed_bar
def test_a_terminals_bar_counts_every_batch_and_gets_scores_five_times_a_second(monkeypatch):
    reader, _ = watched_fit(monkeypatch, is_terminal=True)
    assert reader.counts == [1, 2, 3, 4, 5, 6, 7, 8]
    assert reader.scores == [0, 0, 0, 3, 3, 3, 6, 6]


@pytest.mark.parametrize("is_terminal", [True, False])
def test_the_bar_ends_with_the_last_count_and_score(monkeypatch, is_terminal):
    _, shown = watched_fit(monkeypatch, is_terminal)
    assert re.findall(r"batch: (\d)", shown)[-1] == "7"
    assert re.findall(r"(\d)/8", shown)[-1] == "8"


@needs_timed_bar
def test_a_bar_with_a_rate_of_its_own_is_left_alone(monkeypatch):
    reader, _ = watched_fit(monkeypatch, is_terminal=True, refresh_rate=20)
    assert reader.scores == list(range(8))


@needs_timed_bar
def test_a_paced_bar_can_go_to_a_spawned_process():
    trainer = SimpleNamespace(profiler=None, callbacks=[RichProgressBar()])
    overhead.trim_overhead(trainer)
    (copy,) = pickle.loads(pickle.dumps(trainer.callbacks))
    assert copy.on_train_batch_end.__self__._bar is copy


def test_the_users_profiler_still_times_every_step():
    profiler = SimpleProfiler()
    trainer = fit(classifier(), profiler=profiler, max_epochs=1)
    assert trainer.profiler is profiler
    assert len(profiler.recorded_durations["run_training_batch"]) == 5


def test_the_default_profilers_actions_give_their_name_and_decorate():
    profiler = fit(classifier(), max_epochs=1).profiler
    with profiler.profile("mine") as name:
        assert name == "mine"
    assert profiler.profile(action_name="mine")(abs)(-2) == 2


def test_a_crash_leaves_the_latest_score_on_the_bar():
    class Crashes(ShowsItsBatch):
        def on_before_backward(self, loss):
            if self.global_step == 5:
                raise ZeroDivisionError

    screen = io.StringIO()
    bar = RichProgressBar(console_kwargs={"file": screen, "width": 150})
    with pytest.raises(ZeroDivisionError):
        fit(Crashes(mlp(), 3), loader(64), callbacks=[bar], enable_progress_bar=True)
    assert re.findall(r"batch: (\d)", screen.getvalue())[-1] in "45"


def test_other_attributes_are_registered_as_in_any_module():
    module = ClassificationModule(mlp(), 3)
    module.scale, module.head = nn.Parameter(torch.ones(1)), nn.Linear(3, 3)
    assert {"scale", "head.weight"} <= module.state_dict().keys()
    with pytest.raises(TypeError, match="cannot assign"):
        module.scale = torch.ones(1)


def test_a_step_that_sets_an_attribute_still_compiles_to_one_graph():
    class Remembers(ClassificationModule):
        def forward(self, inputs):
            self.features = inputs.tanh()
            return self.model(self.features)

    module, (inputs, _) = Remembers(mlp(), 3), next(iter(loader(8)))
    torch.compile(module.forward, backend="eager", fullgraph=True)(inputs)
    assert torch.equal(module.features, inputs.tanh())


def test_compiling_the_whole_module_compiles_the_network_and_none_of_the_scoring():
    graphs = []

    def backend(graph, _):
        graphs.append({node.target for node in graph.graph.nodes})
        return graph.forward

    torch.compiler.reset()
    network = mlp()
    modules = [classifier(copy.deepcopy(network), seed=0) for _ in range(2)]
    compiled = torch.compile(modules[0], backend=backend)
    trainers = [fit(m, val=loader(16), max_epochs=2) for m in (compiled, modules[1])]
    # One with gradients, and one without.
    assert [nn.functional.linear in operations for operations in graphs] == [True, True]
    assert trainers[0].callback_metrics == trainers[1].callback_metrics
