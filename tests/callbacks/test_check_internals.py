"""The private attributes behind `lit-guide check` still mean what we take them to mean."""

import sys
from contextlib import ExitStack
from pathlib import Path

import lightning.pytorch as pl
import pytest
import pytorch_lightning
import torch
from lightning.pytorch.callbacks import LearningRateFinder, ModelCheckpoint
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.tuner import Tuner
from torch.utils.data import DataLoader

from lit_guide.callbacks._support import internals
from tests.callbacks.jobs import Plain, at, fit, loader
from tests.helpers import blobs, quiet_trainer


class Counts(Plain):
    def __init__(self):
        super().__init__()
        self.trained, self.validated = [], []

    def on_train_batch_start(self, batch, batch_idx):
        self.trained.append(batch_idx)

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.validated.append((self.global_step, dataloader_idx))


@pytest.fixture
def undo():
    with ExitStack() as stack:
        yield stack


def on_trainer(hook, action):
    return at(hook, lambda module: action(module.trainer))


def batches(count):
    return DataLoader(blobs(count))


def test_after_callbacks_are_final(undo):
    module, own, seen = Plain(), pl.Callback(), []
    module.configure_callbacks = lambda: own
    internals.after_callbacks_are_final(undo, lambda trainer: seen.append(own in trainer.callbacks))
    fit(module)
    assert seen == [True]


@pytest.mark.parametrize("namespace", [pl, pytorch_lightning])
def test_start_ranks_with(namespace, undo, monkeypatch):
    class Started(Exception):
        pass

    def popen(command, **_):
        raise Started(command)

    trainer = quiet_trainer(namespace, devices=2, strategy="ddp")
    monkeypatch.setattr("os.environ", {})
    monkeypatch.setattr("subprocess.Popen", popen)
    monkeypatch.setattr(sys, "argv", ["train.py", "--fast"])
    internals.start_ranks_with(undo, ["other", "python"])
    with pytest.raises(Started) as started:
        trainer.strategy.launcher.launch(print)
    (command,) = started.value.args
    assert [*command[:2], command[-1]] == ["other", "python", "--fast"]
    assert sys.executable not in command


def test_make_ddp_local():
    strategy = DDPStrategy(
        accelerator=pl.accelerators.CPUAccelerator(),
        parallel_devices=[torch.device("cpu")] * 8,
        start_method="spawn",
        process_group_backend="nccl",
    )
    internals.make_ddp_local(strategy, on_cpu=True)
    assert quiet_trainer(strategy=strategy, devices=2).num_devices == 2
    assert strategy.process_group_backend == "gloo"
    assert type(strategy.launcher).__name__ == "_SubprocessScriptLauncher"


@pytest.mark.parametrize("place", [0, 2])
def test_insert_callback(place):
    finder, saver, new = LearningRateFinder(), ModelCheckpoint(), pl.Callback()
    trainer = quiet_trainer(callbacks=[finder, saver], enable_checkpointing=True)
    internals.insert_callback(trainer, place, new)
    assert trainer.callbacks == [finder, new, saver]


def test_is_tuning():
    module, seen = Plain(), []
    module.lr = 0.1
    note = on_trainer("setup", lambda trainer: seen.append(internals.is_tuning(trainer)))
    trainer = quiet_trainer(callbacks=[note])
    Tuner(trainer).lr_find(module, loader(), num_training=3, update_attr=False)
    trainer.fit(module, loader())
    assert seen == [True, False]


def test_move_root_folder():
    trainer = quiet_trainer(enable_checkpointing=True)
    internals.move_root_folder(trainer, "elsewhere")
    trainer.fit(Plain(), loader())
    assert [path.parts[0] for path in Path().rglob("*.ckpt")] == ["elsewhere"]


def test_limit_evaluation(undo):
    limit = on_trainer("setup", lambda t: internals.limit_evaluation(undo, t, lambda n: n // 2))
    trainer = quiet_trainer(callbacks=[limit])
    trainer.validate(module := Counts(), [batches(2), batches(4)], verbose=False)
    assert [loader for _, loader in module.validated] == [0, 1, 1]
    assert trainer.limit_val_batches == 1.0


def test_limit_running_loader():
    def halve(trainer):
        if len(trainer.lightning_module.validated) == 1:
            internals.limit_running_loader(trainer, 0, lambda n: n // 2)

    trainer = quiet_trainer(callbacks=[on_trainer("on_validation_batch_end", halve)])
    trainer.validate(module := Counts(), [batches(4), batches(3)], verbose=False)
    assert [loader for _, loader in module.validated] == [0, 0, 1, 1, 1]


def test_validate_also(undo):
    trainer = quiet_trainer(num_sanity_val_steps=0)
    internals.validate_also(undo, trainer, lambda: trainer.global_step == 2)
    trainer.fit(module := Counts(), batches(4), batches(1))
    assert [step for step, _ in module.validated] == [2, 4]


def test_between_batches(undo):
    trainer, module, seen = quiet_trainer(num_sanity_val_steps=0), Counts(), []
    internals.between_batches(undo, trainer, lambda: seen.append(len(module.validated)))
    trainer.fit(module, batches(3), batches(1))
    assert seen == [0, 0, 1]


@pytest.mark.parametrize(("is_sized", "last"), [(True, [9, 10]), (False, [3, 4, 5])])
def test_skip_to_last_window(is_sized, last, undo):
    trainer, module = quiet_trainer(accumulate_grad_batches=3), Counts()

    def skip():
        if module.trained == [0, 1, 2]:
            internals.skip_to_last_window(trainer)

    internals.between_batches(undo, trainer, skip)
    trainer.fit(module, batches(11) if is_sized else (batch for batch in batches(11)))
    assert module.trained == [0, 1, 2, *last]


def test_stop_after_this_epoch():
    stop = on_trainer("on_train_epoch_end", internals.stop_after_this_epoch)
    assert fit(Plain(), stop, min_epochs=3, min_steps=10, max_epochs=5).current_epoch == 1
