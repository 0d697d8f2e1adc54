"""What only a GPU can show: its generators, its waits and its own errors."""

import warnings
from collections import Counter

import lightning.pytorch as pl
import pytest
import torch
from torch import nn

from lit_guide.callbacks import Guard
from tests.checks.jobs import Job, assert_named, assert_sound, run_job
from tests.helpers import needs_cuda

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
