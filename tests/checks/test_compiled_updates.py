"""The guard beside compiled code that holds a backward pass or an optimizer's step."""

from functools import partial, wraps

import pytest
import torch
from torch import nn
from torch.overrides import _get_current_function_mode

from lit_guide.callbacks import Guard, GuardError
from lit_guide.callbacks._guard.compiler import never_compiled
from tests.checks.jobs import Job, assert_named, assert_sound, run_job
from tests.helpers import quiet_trainer, weights

pytestmark = pytest.mark.usefixtures("fresh_compiler")
UNSEEN = "because an optimizer steps inside a compiled graph:"


class PlainDescent(torch.optim.Optimizer):
    """Unlike torch's own, its step has no graph break."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self, closure=None):
        if closure is not None:
            with torch.enable_grad():
                closure()
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter.sub_(parameter.grad * group["lr"])


class DecoratesItsClosure(PlainDescent):
    """As implementations of SAM do."""

    @torch.no_grad()
    def step(self, closure):
        torch.enable_grad()(closure)()
        for parameter in self.param_groups[0]["params"]:
            parameter.sub_(parameter.grad / 20)


class Compiling(Job):
    """Keeps the operations of each graph that training compiles."""

    optimizer_class = torch.optim.SGD
    clears = True

    def __init__(self):
        super().__init__(nn.Linear(4, 3))
        self.graphs = []
        # Otherwise each job of a test would count towards the limit on recompiling.
        torch.compiler.reset()

    def compiled(self, function, **options):
        def backend(graph, inputs):
            if self.trainer.training:
                calls = [node for node in graph.graph.nodes if node.op.startswith("call")]
                self.graphs.append([getattr(n.target, "__name__", n.target) for n in calls])
            return graph

        return torch.compile(function, backend=backend, **options)

    def configure_optimizers(self):
        self.optimizer = self.optimizer_class(self.parameters(), lr=0.05)
        return self.optimizer

    def optimizer_zero_grad(self, *args):
        if self.clears:
            self.optimizer.zero_grad()


class StepAfterTheClosure(Compiling):
    def on_train_start(self):
        self.update = self.compiled(lambda: self.optimizer.step())

    def optimizer_step(self, epoch, batch_idx, optimizer, closure):
        closure()
        self.update()


class StepAroundTheClosure(Compiling):
    optimizer_class = PlainDescent

    def on_train_start(self):
        self.optimizer.step = self.compiled(self.optimizer.step)


class StepOnOddBatches(Compiling):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.update = self.compiled(lambda: self.optimizer.step())

    def training_step(self, batch, batch_idx):
        self.manual_backward(self.loss(batch))
        if batch_idx % 2:
            self.update()
            self.optimizer_zero_grad()


class WholeManualStep(Compiling):
    optimizer_class = PlainDescent

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.training_step = self.compiled(self.training_step)

    def training_step(self, batch):
        self.optimizer_zero_grad()
        self.manual_backward(self.loss(batch))
        self.optimizers().step()


class StepInOneGraph(StepAfterTheClosure):
    optimizer_class = PlainDescent

    def on_train_start(self):
        self.update = self.compiled(lambda: self.optimizer.step(), fullgraph=True)


class StepThatBorrowsADocstring(StepInOneGraph):
    class optimizer_class(torch.optim.SGD):
        @wraps(torch.optim.SGD.step, updated=())
        def step(self):
            with torch.no_grad():
                for parameter in self.param_groups[0]["params"]:
                    parameter.sub_(parameter.grad / 20)


class ClosureInOneGraph(StepInOneGraph):
    def on_train_start(self):
        closure = partial(torch.sum, self.net.weight)
        self.update = self.compiled(lambda: self.optimizer.step(closure=closure), fullgraph=True)


class LossFromTheSecondEpoch(Compiling):
    def __init__(self):
        super().__init__()
        self.late_loss = self.compiled(self.loss)

    def training_step(self, batch, batch_idx):
        return self.late_loss(batch) if self.current_epoch else self.loss(batch)


class CompiledBackward(Compiling):
    def backward(self, loss):
        compiler = torch.compile(backend="eager", fullgraph=True)
        with torch._dynamo.compiled_autograd._enable(compiler):
            loss.backward()


SEEN = [StepAfterTheClosure, StepAroundTheClosure, StepOnOddBatches, WholeManualStep]
IN_ONE_GRAPH = [StepInOneGraph, StepThatBorrowsADocstring, ClosureInOneGraph]


@pytest.mark.parametrize("build", [*SEEN, *IN_ONE_GRAPH, LossFromTheSecondEpoch])
def test_the_guard_changes_no_graph(build, capsys):
    guard = Guard()
    guarded, plain = run_job(build, guard)[0], run_job(build)[0]
    assert guarded.graphs == plain.graphs != []
    assert torch.equal(weights(guarded), weights(plain))
    assert guard.findings == guard.failed_checks == []
    assert (UNSEEN in capsys.readouterr().out) == (build in IN_ONE_GRAPH)


@pytest.mark.parametrize("build", SEEN)
def test_none_of_the_guards_functions_is_compiled(build):
    run_job(build, Guard())
    files = [code().co_filename for code in torch._dynamo.convert_frame.input_codes.seen if code()]
    assert files
    assert [
        file for file in files if "callbacks/_guard" in file or "callbacks/checks" in file
    ] == []


def test_a_compiled_step_may_decorate_its_closure():
    class Decorates(StepAroundTheClosure):
        optimizer_class = DecoratesItsClosure

    guard = Guard()
    run_job(Decorates, guard)
    assert guard.findings == guard.failed_checks == []


def test_the_marks_for_torch_2_6_keep_the_guard_uncompiled_too(monkeypatch):
    monkeypatch.delattr(torch._dynamo.eval_frame, "set_code_exec_strategy")
    hook = never_compiled(lambda: torch.compiler.is_compiling())
    monkeypatch.undo()
    assert not torch.compile(lambda: hook(), backend="eager")()


@pytest.mark.parametrize("is_manual", [False, True])
def test_a_compiled_backward_pass_stays_one_graph_and_no_mode_is_left(is_manual):
    class Manual(CompiledBackward):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False

        def training_step(self, batch, batch_idx):
            self.optimizer_zero_grad()
            self.manual_backward(self.loss(batch))
            self.optimizers().step()

    assert_sound(Manual if is_manual else CompiledBackward)
    assert _get_current_function_mode() is None


@pytest.mark.parametrize("build", SEEN)
def test_gradients_that_are_never_cleared_are_named(build):
    assert_named("stale-gradients", type("Uncleared", (build,), {"clears": False}))


@pytest.mark.parametrize("build", SEEN)
def test_nan_stops_the_run_before_it_reaches_the_weights(build):
    class Poisoned(build):
        def on_train_batch_start(self, batch, batch_idx):
            if (self.current_epoch, batch_idx) == (1, 5):
                batch[0][0, 0] = torch.nan

    job = Poisoned()
    with pytest.raises(GuardError, match="non-finite"):
        quiet_trainer(callbacks=[Guard()], max_epochs=2).fit(job)
    assert weights(job).isfinite().all()
