"""The rule retained-graph: each fault beside its sound twin, and what must stay quiet."""

from collections import defaultdict, deque
from types import SimpleNamespace

import lightning.pytorch as pl
import pytest
import torch
import torchmetrics

from lit_guide.callbacks import Guard
from tests.checks.jobs import Job, assert_named, assert_sound, run_job

RULE = "retained-graph"
HISTORY = []


class Keeps(Job):
    """Passes each step's loss to `keep(job, loss)`."""

    def __init__(self, keep, detach=False, clears=False):
        super().__init__()
        self.keep, self.detach, self.clears = keep, detach, clears
        self.losses, self.by_key, self.total = [], {}, 0
        self.nested = {"train": defaultdict(list)}
        self.meter = SimpleNamespace(sum=0)
        self.window = deque(maxlen=50)
        self.net[0].seen = []

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.keep(self, loss.detach() if self.detach else loss)
        return loss

    def on_validation_epoch_end(self):
        if self.clears:
            self.losses.clear()

    def teardown(self, stage):
        HISTORY.clear()


def append(job, loss):
    job.losses.append(loss)


def add_to_total(job, loss):
    job.total += loss


def average_in_meter(job, loss):
    job.meter.sum = 0.9 * job.meter.sum + 0.1 * loss


def append_in_last_epoch(job, loss):
    job.losses = [*job.losses, loss] if job.current_epoch == 2 else [loss]


FAULTS = {
    "losses": append,
    "total": add_to_total,
    "meter.sum": average_in_meter,
    "losses holds": append_in_last_epoch,
    "by_key": lambda job, loss: job.by_key.update({job.global_step: {"loss": loss}}),
    "by_key holds": lambda job, loss: job.by_key.update({job.global_step % 8: loss}),
    "nested['train']['loss']": lambda job, loss: job.nested["train"]["loss"].append(loss),
    "net.0.seen": lambda job, loss: job.net[0].seen.append((job.global_step, loss)),
    "HISTORY": lambda job, loss: HISTORY.append(loss),
}


@pytest.mark.parametrize("holder", FAULTS)
def test_the_holder_is_named_unless_it_detaches(holder):
    assert_named(RULE, lambda: Keeps(FAULTS[holder]), where=holder)
    assert_sound(lambda: Keeps(FAULTS[holder], detach=True))


def test_a_list_that_is_cleared_only_when_the_epoch_ends_still_piles_up():
    assert assert_named(RULE, lambda: Keeps(append, clears=True), where="losses").step <= 16


@pytest.mark.parametrize("keep", [append, add_to_total])
def test_a_long_pile_is_named_before_the_run_ends(keep):
    finding = assert_named(RULE, lambda: Keeps(keep), max_epochs=15, limit_val_batches=0)
    assert 100 < finding.step < 110


def test_a_callback_that_collects_outputs_is_named():
    class Collect(pl.Callback):
        def __init__(self):
            self.outputs = []

        def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
            self.outputs.append(outputs)

    class Returns(Job):
        def training_step(self, batch, batch_idx):
            return {"loss": self.loss(batch), "logits": self(batch[0])}

    assert_named(RULE, Returns, where="Collect.outputs", callbacks=[Collect()])


def test_a_list_inside_a_forward_hook_is_named():
    def build():
        job, activations = Job(), []
        job.net[1].register_forward_hook(lambda layer, args, output: activations.append(output))
        return job

    assert_named(RULE, build, where="activations")


def trim_to(size):
    return lambda job, loss: setattr(job, "losses", [*job.losses, loss][-size:])


def clear_every_sixth_step(job, loss):
    job.losses = [*job.losses, loss] if job.global_step % 6 else [loss]


BOUNDED = {
    "last": lambda job, loss: setattr(job, "last", loss),
    "deque": lambda job, loss: job.window.append(loss),
    "window of 8": trim_to(8),
    "window of 20": trim_to(20),
    "ring": lambda job, loss: job.by_key.update({job.global_step % 6: loss}),
    "first ten": lambda job, loss: job.global_step < 10 and job.losses.append(loss),
    "cleared often": clear_every_sixth_step,
}


@pytest.mark.parametrize("kind", BOUNDED)
def test_a_bounded_number_is_quiet(kind):
    assert_sound(lambda: Keeps(BOUNDED[kind]))


def test_predictions_kept_by_torchmetrics_draw_only_a_hint():
    class Scores(Job):
        def __init__(self):
            super().__init__()
            self.values = torchmetrics.SpearmanCorrCoef()

        def training_step(self, batch, batch_idx):
            self.values.update(self(batch[0])[:, 0], torch.arange(8.0))
            return self.loss(batch)

        def on_train_epoch_end(self):
            self.values.reset()

    with pytest.warns(UserWarning, match="SpearmanCorrcoef"):
        assert_named(RULE, Scores, severity="hint", where="values.preds")


@pytest.mark.parametrize(
    ("text", "is_named"), [("CUDA out of memory", True), ("memory_bank is empty", False)]
)
def test_only_running_out_of_memory_cuts_the_wait_for_a_pile_short(text, is_named):
    def keep(job, loss):
        job.losses.append(loss)
        if job.global_step == 14:
            raise RuntimeError(text)

    guard = Guard(raise_on=None)
    with pytest.raises(RuntimeError, match=text):
        run_job(lambda: Keeps(keep), guard)
    assert [finding.rule for finding in guard.findings] == [RULE] * is_named
