"""What only a GPU can show: its generators, its waits and its own errors."""

import warnings
from collections import Counter

import lightning.pytorch as pl
import pytest
import torch
from torch import nn

from lit_guide.callbacks import Guard, GuardError
from tests.checks.data.loading import Noisy, job, loader
from tests.checks.jobs import Job, assert_named, assert_sound, run_job
from tests.helpers import needs_cuda, weights

pytestmark = needs_cuda
ON_CUDA = {"accelerator": "cuda", "deterministic": True}


class Recurrent(nn.Module):
    """cuDNN draws the dropout between its layers from a generator of its own."""

    def __init__(self, batch_first=True):
        super().__init__()
        self.rnn = nn.LSTM(1, 8, num_layers=2, dropout=0.3, batch_first=batch_first)
        self.head = nn.Linear(8, 3)

    def forward(self, inputs):
        return self.head(self.rnn(inputs.unsqueeze(2))[0][:, -1])


@pytest.mark.parametrize("precision", ["32-true", "16-mixed", "bf16-mixed"])
def test_a_sound_job_trains_bit_for_bit(precision):
    assert_sound(Job, precision=precision, **ON_CUDA)


def test_a_side_pass_leaves_the_dropout_of_cudnn_alone():
    assert_sound(lambda: Job(Recurrent()), **ON_CUDA)


def test_a_side_pass_finds_a_forgotten_batch_first():
    assert_named("batch-mixing", lambda: Job(Recurrent(batch_first=False)), where="rnn", **ON_CUDA)


def test_a_tensor_that_stayed_on_the_cpu_is_named():
    class Scaled(Job):
        def __init__(self):
            super().__init__()
            self.scale = torch.ones(4)

        def forward(self, inputs):
            return self.net(inputs * self.scale)

    guard = Guard(raise_on=None)
    with pytest.raises(RuntimeError, match="device"):
        run_job(Scaled, guard, **ON_CUDA)
    assert [f.where for f in guard.findings if f.rule == "device-mismatch"] == ["scale"]


@pytest.mark.parametrize("precision", ["16-mixed", "bf16-mixed"])
def test_a_fused_optimizer_is_stopped_before_nan_reaches_the_weights(precision):
    class Poisoned(Job):
        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), fused=True)

        def on_before_optimizer_step(self, optimizer):
            # Once it has unscaled, the scaler doesn't look at the gradients again.
            if scaler := self.trainer.precision_plugin.scaler:
                scaler.unscale_(optimizer)
            if self.global_step == 6:
                self.net[0].weight.grad[0, 0] = torch.nan

    module = Poisoned()
    with pytest.raises(GuardError, match=r"about to reach the weights of net\.0, at step 6"):
        run_job(lambda: module, Guard(), precision=precision, **ON_CUDA)
    assert weights(module).isfinite().all()


def test_a_dataset_without_workers_is_read_in_a_fork_beside_cuda():
    assert_named("augmented-eval", job(val=lambda: loader(Noisy(seed=1))), max_epochs=1, **ON_CUDA)


def test_a_dataset_that_uses_the_gpu_survives_the_fork():
    class OnDevice(Noisy):
        def __getitem__(self, index):
            return self.inputs[index].cuda() + 0 * self.noise(index).cuda(), self.labels[index]

    assert_sound(job(val=lambda: loader(OnDevice(seed=1))), max_epochs=1, **ON_CUDA)


class Waits(pl.Callback):
    """Counts how often each step waits for the GPU."""

    def __init__(self, caught):
        self.caught, self.by_step = caught, Counter()

    def on_train_batch_start(self, *_):
        self.caught.clear()

    def on_train_batch_end(self, trainer, *_):
        self.by_step[trainer.global_step] = sum("synchroniz" in str(w.message) for w in self.caught)


def test_a_step_between_probes_waits_for_the_gpu_once_more():
    def usual_waits(*guards):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            waits = Waits(caught)
            torch.cuda.set_sync_debug_mode("warn")
            try:
                run_job(Job, *guards, waits, accelerator="cuda", max_epochs=12)
            finally:
                torch.cuda.set_sync_debug_mode("default")
        return Counter(waits.by_step.values()).most_common(1)[0][0]

    assert usual_waits(Guard()) == usual_waits() + 1
