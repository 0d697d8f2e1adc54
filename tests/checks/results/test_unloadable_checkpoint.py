import collections
import copy
import enum
import io
import pickle
from argparse import Namespace
from pathlib import Path

import lightning.pytorch as pl
import numpy as np
import pytest
import pytorch_lightning as old
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from pytorch_lightning.demos.boring_classes import BoringModel
from torch import nn
from torch.utils.data import DataLoader

from lit_guide import ClassificationModule, GuideModule
from lit_guide.callbacks import Guard
from lit_guide.callbacks.checks.results.safe_loading import refused_values
from tests.checks.jobs import Job, assert_named, assert_sound, run_job
from tests.helpers import blobs, mlp, quiet_trainer

pytestmark = pytest.mark.filterwarnings("ignore:Checkpoint directory")
RULE = "unloadable-checkpoint"


class Size(enum.Enum):
    SMALL = "small"


class Saving(Job):
    def __init__(self, value):
        super().__init__()
        self.value = value

    def trainer_options(self):
        return {"callbacks": [ModelCheckpoint()]}


class InHyperparameters(Saving):
    def __init__(self, value):
        super().__init__(value)
        self.save_hyperparameters({"config": {"values": [value]}})


class AddedLate(Saving):
    def on_save_checkpoint(self, checkpoint):
        if self.current_epoch == 2:
            checkpoint["extra"] = self.value

    def trainer_options(self):
        return {"callbacks": [ModelCheckpoint(save_weights_only=True)]}


class Keeper(pl.Callback):
    def __init__(self, value):
        self.value = value

    def state_dict(self):
        return {"kept": self.value}


class InCallback(Saving):
    def trainer_options(self):
        return {"callbacks": [Keeper(self.value), ModelCheckpoint()]}


class InDataModule(Saving):
    def run(self, trainer):
        data = pl.LightningDataModule.from_datasets(blobs(64), blobs(32, seed=1), batch_size=8)
        data.state_dict = lambda: {"mean": self.value}
        trainer.fit(self, datamodule=data)


class SavedByHand(InHyperparameters):
    def on_train_end(self):
        self.trainer.save_checkpoint("own.ckpt")

    def trainer_options(self):
        return {}


CASES = [
    (InHyperparameters, Path("data"), "hyper_parameters['config']['values'][0]"),
    (AddedLate, Namespace(a=1), "extra (argparse.Namespace)"),
    (InCallback, np.float64(1), "callbacks['Keeper']['kept']"),
    (InDataModule, np.zeros(3), "['mean'] (numpy.ndarray)"),
    (SavedByHand, Size.SMALL, "Size"),
]


@pytest.mark.parametrize(("job", "value", "where"), CASES)
def test_only_the_value_that_is_not_plain_is_named(job, value, where):
    assert_named(RULE, lambda: job(value), where=where)
    assert_sound(lambda: job("plain"))


def test_a_hyperparameter_is_named_before_the_first_step():
    assert assert_named(RULE, lambda: InHyperparameters(Path("data"))).step == 0


@pytest.mark.parametrize("options", [{"callbacks": []}, {"fast_dev_run": True}])
def test_a_run_that_saves_nothing_is_sound(options):
    assert_sound(lambda: InHyperparameters(Path("data")), **options)


def test_a_value_that_the_module_removes_is_sound():
    class Stripping(InHyperparameters):
        def on_save_checkpoint(self, checkpoint):
            del checkpoint["hyper_parameters"]

    assert_sound(lambda: Stripping(Path("data")))


def test_a_class_that_was_allowed_is_sound_unless_it_holds_another():
    with torch.serialization.safe_globals([Namespace]):
        assert_sound(lambda: AddedLate(Namespace(a=torch.ones(2))))
        assert_named(RULE, lambda: AddedLate(Namespace(a=Path("data"))))


def test_a_guide_module_with_any_hyperparameters_is_sound():
    class Guided(GuideModule):
        def __init__(self, folder, size):
            super().__init__()
            self.save_hyperparameters()
            self.net = mlp()

        def step(self, batch):
            return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    guard = Guard(select=[RULE])
    trainer = quiet_trainer(callbacks=[guard, ModelCheckpoint()], enable_checkpointing=True)
    trainer.fit(Guided(Path("data"), Size.SMALL), DataLoader(blobs(), batch_size=8))
    assert not guard.findings


def test_files_that_our_own_checkpoint_writes_are_checked():
    module = ClassificationModule(mlp(), 3, guard=False)
    module.on_save_checkpoint = lambda checkpoint: checkpoint.update(folder=Path("data"))
    guard = Guard(select=[RULE])
    trainer = quiet_trainer(callbacks=[guard], enable_checkpointing=True)
    trainer.fit(module, DataLoader(blobs(), batch_size=8))
    assert [finding.where for finding in guard.findings] == ["folder"]


def test_the_older_namespace_is_checked_too():
    class Older(BoringModel):
        def on_save_checkpoint(self, checkpoint):
            checkpoint["folder"] = Path("data")

    guard = Guard(select=[RULE])
    quiet_trainer(old, callbacks=[guard], enable_checkpointing=True).fit(Older())
    assert [finding.where for finding in guard.findings] == ["folder"]


def test_the_strategy_can_be_copied_and_is_left_as_it_was():
    class Copying(Saving):
        def on_train_end(self):
            twin = copy.deepcopy(self.trainer.strategy)
            assert twin.save_checkpoint.__self__ is twin

    job, _ = run_job(lambda: Copying(1), Guard(select=[RULE]), Guard(select=[RULE]))
    assert "save_checkpoint" not in vars(job.trainer.strategy)


VALUES = [
    *(1j, b"a", bytearray(b"a"), {1}, frozenset({1}), range(2), torch.Size([1]), torch.float16),
    *(collections.Counter("a"), collections.defaultdict(int), collections.deque([1])),
    *(torch.eye(2).to_sparse(), nn.Parameter(torch.ones(1)), nn.ReLU(), nn.ReLU, torch.relu),
    *(torch.__version__, torch.strided, np.int64(1), np.str_("a"), {Size.SMALL: 1}, int, set),
]


@pytest.mark.parametrize("value", VALUES, ids=lambda value: type(value).__name__)
def test_the_verdict_is_that_of_torch(value):
    file = io.BytesIO()
    torch.save({"value": value}, file)
    file.seek(0)
    if list(refused_values({"value": value})):
        with pytest.raises(pickle.UnpicklingError):
            torch.load(file, weights_only=True)
    else:
        torch.load(file, weights_only=True)
