"""Runs whose hooks and callbacks hold state of their own, or send the signal themselves."""

import signal
from functools import partial

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch import callbacks as stock

from lit_guide.callbacks import Checkpoint
from lit_guide.callbacks._support.checkpoint_file import read_checkpoint
from tests.exact.jobs import (
    PLATEAU,
    AtBatch,
    AtCall,
    Job,
    Module,
    ask_to_stop,
    assert_same_run,
    crash,
    differences,
    outcome,
    preempt,
)

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:No positive samples", "ignore:No negative samples"),
    pytest.mark.filterwarnings("ignore:.*there is no last checkpoint available"),
]


def preempted(job, folder, *callbacks):
    trainer, module, data = job.build(folder, callbacks, every_n_steps=None)
    with pytest.raises(SystemExit, match="143"):
        trainer.fit(module, data, ckpt_path="last")
    assert not {"advance", "on_advance_end"} & vars(trainer.fit_loop.epoch_loop).keys()
    return trainer


@pytest.fixture
def heard():
    """The calls of a handler that the user installed before the fit."""
    calls = []

    def handler(number, frame):
        calls.append(number)

    original = signal.signal(signal.SIGTERM, handler)
    yield calls
    assert signal.signal(signal.SIGTERM, original) is handler


@pytest.mark.parametrize(
    ("hook", "call"),
    [
        ("on_sanity_check_start", 1),
        ("on_validation_batch_start", 4),
        ("on_save_checkpoint", 1),
        ("on_train_epoch_end", 1),
        ("on_train_epoch_start", 2),
        ("on_train_end", 1),
    ],
)
def test_sigterm_in_any_hook_resumes_bit_for_bit(hook, call, heard, tmp_path):
    job = Job(module={"scheduler": PLATEAU}, trainer={"max_epochs": 2})
    stopped = preempted(job, tmp_path / "run", AtCall(hook, call, preempt))
    assert heard == [signal.SIGTERM]
    resumed = job.run(tmp_path / "run", ckpt_path="last")
    assert_same_run(resumed, job.run(tmp_path / "unbroken"), stopped)


class LogsNowAndThen(Module):
    def __init__(self):
        super().__init__()
        self.early = self.spread.clone()

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.log("always", batch[0].mean(), on_step=False, on_epoch=True)
        if batch_idx % 4 == 0:
            self.log("seldom", batch[0].mean(), on_step=True, on_epoch=True)
        if batch_idx == 0:
            self.early(batch[0].mean())
            self.log("early", self.early, on_step=False, on_epoch=True)
            self.log("first", batch[0].max(), on_step=False, on_epoch=True, reduce_fx="max")


def test_own_scores_outlast_a_stop_at_every_batch(heard, tmp_path):
    job, rows = Job(kind=LogsNowAndThen, trainer={"max_epochs": 2}), {}
    # The last of them stops the run again before it has trained a batch.
    for stop in [*(AtBatch(n, preempt) for n in range(1, 7)), AtCall("on_train_start", 1, preempt)]:
        rows |= preempted(job, tmp_path / "run", stop).logger.rows
    rows |= job.run(tmp_path / "run", ckpt_path="last").logger.rows
    assert rows == job.run(tmp_path / "unbroken").logger.rows


class Freezes(Module):
    def on_train_start(self):
        self.model[0].requires_grad_(False)

    def on_train_epoch_start(self):
        if self.current_epoch == 1:
            self.model[0].requires_grad_(True)
            self.model[1].eval().requires_grad_(False)


class WithBackbone(Module):
    @property
    def backbone(self):
        return self.model[:2]

    def configure_parameter_groups(self):
        return self.model[-1].parameters()


@pytest.mark.parametrize(
    ("kind", "callback"),
    [
        (Freezes, stock.Callback),
        (WithBackbone, partial(stock.BackboneFinetuning, 1, train_bn=False)),
        (Module, partial(stock.StochasticWeightAveraging, 0.01, swa_epoch_start=2)),
        (Module, partial(stock.EMAWeightAveraging, decay=0.5)),
    ],
)
def test_what_an_epochs_start_has_switched_stays_so(kind, callback, tmp_path):
    job = Job(kind=kind, trainer={"val_check_interval": 2})
    for number in (9, 13, 16):
        job.run(tmp_path / "run", [callback(), AtBatch(number, crash)], ckpt_path="last")
    resumed = job.run(tmp_path / "run", [callback()], ckpt_path="last")
    assert_same_run(resumed, job.run(tmp_path / "unbroken", [callback()]))


@pytest.mark.parametrize("stop", [ask_to_stop, crash])
@pytest.mark.parametrize("numbers", [(19,), (21, 23), (24,)])
def test_swas_extra_epoch_keeps_the_statistics_gathered_before_a_stop(stop, numbers, tmp_path):
    job = Job(trainer={"val_check_interval": 2})
    swa = partial(stock.StochasticWeightAveraging, 0.01, swa_epoch_start=2)
    for number in numbers:
        job.run(tmp_path / "run", [swa(), AtBatch(number, stop)], ckpt_path="last")
    resumed = job.run(tmp_path / "run", [swa()], ckpt_path="last")
    assert resumed.lightning_module.model[1].num_batches_tracked == 6
    unbroken = job.run(tmp_path / "unbroken", [swa()])
    assert differences(*(outcome(run)["weights"] for run in (resumed, unbroken))) == []


def test_a_resumed_run_may_start_with_other_layers_frozen(tmp_path):
    Job().run(tmp_path, max_steps=2)
    trainer, module, data = Job().build(tmp_path, max_steps=3)
    module.model[0].requires_grad_(False)
    saved = read_checkpoint(tmp_path / "last.ckpt")["state_dict"]["model.0.weight"]
    trainer.fit(module, data, ckpt_path="last")
    assert torch.equal(module.model[0].weight, saved)


def test_a_callback_whose_epoch_start_is_not_repeated_is_named(tmp_path, capsys):
    class Curriculum(stock.Callback):
        def on_train_epoch_start(self, trainer, pl_module):
            pass

    Job().run(tmp_path, max_steps=2)
    Job().run(tmp_path, [Curriculum()], ckpt_path="last", max_steps=3)
    assert "Curriculum.on_train_epoch_start isn't called again" in capsys.readouterr().out


def test_a_checkpoint_saved_after_an_exception_has_the_epochs_totals(tmp_path):
    job = Job(trainer={"max_epochs": 1})
    stopped = job.run(tmp_path / "run", [AtBatch(3, crash)])
    stopped.save_checkpoint(tmp_path / "own.ckpt")
    resumed = job.run(tmp_path / "run", ckpt_path=tmp_path / "own.ckpt")
    assert resumed.logger.rows == job.run(tmp_path / "unbroken").logger.rows


def test_a_validation_that_a_stop_forces_at_an_epochs_end_leaves_no_trace(tmp_path):
    module = {"scheduler": PLATEAU, "scheduler_interval": "step"}
    job = Job(module=module, trainer={"val_check_interval": 4})
    job.run(tmp_path / "run", [AtBatch(6, ask_to_stop)])
    assert_same_run(job.run(tmp_path / "run", ckpt_path="last"), job.run(tmp_path / "unbroken"))


class Scripted(Module):
    def on_validation_epoch_end(self):
        self.log("val_score_loss", {6: 5.0, 8: 1.0, 12: 4.0, 18: 6.0}.get(self.global_step, 9.0))


def test_a_best_from_a_forced_validation_gives_way_to_the_resumed_runs(tmp_path):
    job = Job(kind=Scripted, module={"monitor": "val_score_loss"})
    assert job.run(tmp_path, [AtBatch(8, ask_to_stop)]).checkpoint_callback.best_model_score == 1
    assert job.run(tmp_path, ckpt_path="last").checkpoint_callback.best_model_score == 4
    assert read_checkpoint(tmp_path / "best.ckpt")["global_step"] == 12


def test_two_checkpoints_both_let_slurm_requeue(heard, tmp_path, monkeypatch):
    slurm = {"NTASKS": "1", "JOB_ID": "77", "JOB_NAME": "train"}
    for name, value in (slurm | dict.fromkeys(("PROCID", "LOCALID", "NODEID"), "0")).items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    (scontrol := tmp_path / "scontrol").write_text(f'#!/bin/sh\necho "$@" >> {tmp_path}/calls\n')
    scontrol.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    requeue = AtBatch(2, lambda trainer: signal.raise_signal(signal.SIGUSR1))
    other = Checkpoint(tmp_path / "other", monitor="val_accuracy")
    preempted(Job(), tmp_path / "run", other, requeue, AtBatch(4, preempt))
    assert (tmp_path / "calls").read_text() == "requeue 77\n"


def test_a_stop_before_validation_resumes_while_the_guard_follows_masked_weights(heard, tmp_path):
    class Masks(Callback):
        def on_validation_start(self, trainer, module, *_):
            module.model[0].weight.data[0] = 0

        on_train_batch_start = on_validation_start

    job = Job(module={"guard": True}, trainer={"val_check_interval": 1})
    stopped = preempted(job, tmp_path / "run", Masks(), AtBatch(3, preempt))
    resumed = job.run(tmp_path / "run", [Masks()], ckpt_path="last")
    assert_same_run(resumed, job.run(tmp_path / "unbroken", [Masks()]), stopped)
