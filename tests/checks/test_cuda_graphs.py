"""A run may record CUDA graphs at any time, and nothing may read a value meanwhile."""

from contextlib import contextmanager

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from tests.checks.gradients.optimizing import Manual
from tests.checks.jobs import Job, assert_named, assert_sound
from tests.helpers import mlp, needs_cuda

pytestmark = pytest.mark.usefixtures("fresh_compiler")
ON_CUDA = {"accelerator": "cuda", "deterministic": True}


class GraphedLayers(Job):
    def __init__(self):
        super().__init__(nn.Sequential(mlp(outputs=8, dropout=0.2), nn.Tanh(), nn.Linear(8, 3)))

    def on_train_batch_start(self, batch, batch_idx):
        if self.global_step == 0:
            torch.cuda.make_graphed_callables(self.net[0], (batch[0].clone(),))


class Replayed:
    """Runs a function twice on a side stream, records it, and replays it from then on."""

    def __init__(self, function):
        self.function, self.calls = function, 0

    def __call__(self, batch):
        self.calls += 1
        if self.calls < 3:
            stream = torch.cuda.Stream()
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                result = self.function(batch)
            torch.cuda.current_stream().wait_stream(stream)
            return result
        if self.calls == 3:
            self.batch, self.graph = [part.clone() for part in batch], torch.cuda.CUDAGraph()
            with torch.cuda.graph(self.graph):
                self.result = self.function(self.batch)
        for kept, part in zip(self.batch, batch, strict=True):
            kept.copy_(part)
        self.graph.replay()
        return self.result.clone()


class ManualStep(Manual):
    def whole_step(self, batch):
        self.optimizers().zero_grad()
        self.manual_backward(loss := self.loss(batch))
        self.optimizers().step()
        return loss.detach()


class GraphedStep(ManualStep):
    def on_train_start(self):
        self.replayed = Replayed(self.whole_step)

    def training_step(self, batch, batch_idx):
        return self.replayed(batch)


class GraphedValidation(Job):
    def on_fit_start(self):
        self.replayed = Replayed(self.loss)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.replayed(batch))


class ReducedOverhead(Job):
    def __init__(self):
        # torch would reuse the last run's graphs, which still refer to that run's weights.
        torch.compiler.reset()
        super().__init__()

    def run(self, trainer):
        trainer.fit(torch.compile(self, mode="reduce-overhead"))


class ReducedOverheadPart(ReducedOverhead):
    def run(self, trainer):
        self.net = torch.compile(self.net, mode="reduce-overhead")
        trainer.fit(self)


@needs_cuda
@pytest.mark.parametrize(
    "job", [GraphedLayers, GraphedStep, GraphedValidation, ReducedOverhead, ReducedOverheadPart]
)
def test_a_sound_job_trains_bit_for_bit(job):
    assert_sound(job, **ON_CUDA)


@needs_cuda
def test_a_mistake_beside_a_graph_is_named():
    class Normalized(GraphedLayers):
        def forward(self, inputs):
            return self.net(inputs).softmax(1)

    assert_named("loss-input", Normalized, **ON_CUDA)


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen.append(func)
        return func(*args, **(kwargs or {}))


@contextmanager
def recording(recordings):
    with pytest.MonkeyPatch.context() as patch, Operators() as operators:
        patch.setattr(torch.cuda, "is_initialized", lambda: True)
        patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
        yield
    # Detaching is no kernel.
    recordings.append([each for each in operators.seen if "detach" not in each.name()])


@pytest.mark.on_cpu
@pytest.mark.parametrize("recorded_batch", [0, 1, 2, 6])
def test_the_guard_adds_no_operator_to_a_mocked_recording(recorded_batch):
    recordings = []

    class Records(ManualStep):
        def training_step(self, batch, batch_idx):
            if (self.current_epoch, batch_idx) != (0, recorded_batch):
                return self.whole_step(batch)
            with recording(recordings):
                return self.whole_step(batch)

    assert_sound(Records)
    guarded, plain = recordings
    assert guarded == plain != []


@pytest.mark.on_cpu
def test_an_optimizer_that_records_the_one_inside_it_is_still_checked():
    class Wrapper(torch.optim.Optimizer):
        def __init__(self, parameters):
            super().__init__(parameters, {})
            self.inner = torch.optim.SGD(parameters, lr=0.05)

        def step(self, closure):
            closure()
            with recording([]):
                self.inner.step()

    class Wrapped(Job):
        def configure_optimizers(self):
            return Wrapper([*self.parameters()])

    class Uncleared(Wrapped):
        def optimizer_zero_grad(self, *_):
            pass

    assert_sound(Wrapped)
    assert_named("stale-gradients", Uncleared)
