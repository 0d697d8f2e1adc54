"""A check leaves the project's files as they were, and starts no remote logger."""

import os
import sys
from pathlib import Path
from types import SimpleNamespace

import lightning.pytorch as pl
import pytest
import pytorch_lightning
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.loggers import CSVLogger, Logger, TensorBoardLogger, WandbLogger
from lightning.pytorch.tuner import Tuner
from torch.utils.data import DataLoader

from lit_guide import ClassificationModule, GuideDataModule
from lit_guide.__main__ import main
from lit_guide.callbacks import Checkpoint, Guard
from tests.checking.jobs import Long, alarms, check, contents, long_job_of, session
from tests.helpers import REPOSITORY, blobs, mlp, quiet_trainer

pytestmark = pytest.mark.usefixtures("stopped_clock")


def test_loggers_and_checkpoints_work_but_write_elsewhere():
    class Writing(Long):
        def on_train_epoch_end(self):
            self.logger.experiment.add_histogram("bias", self.net[0].bias)
            Path(self.logger.log_dir, "notes.txt").write_text("notes")
            self.trainer.save_checkpoint("by_hand.ckpt")

        def on_train_end(self):
            self.size = os.path.getsize(self.trainer.checkpoint_callback.best_model_path)

    Path("weights").mkdir()
    for name in ("weights/last.ckpt", "by_hand.ckpt"):
        Path(name).write_text("real")
    before, job = contents(), Writing()
    with session():
        loggers = [TensorBoardLogger("boards"), CSVLogger("tables", name=os.path.abspath("abs"))]
        loggers[1].log_hyperparams({"lr": 1})
        saver = ModelCheckpoint("weights", save_last="link", enable_version_counter=False)
        profiler = pl.profilers.SimpleProfiler(".", "profile")
        pl.Trainer(max_epochs=9, logger=loggers, callbacks=[saver], profiler=profiler).fit(job)
    assert contents() == before
    assert job.size > 0


@pytest.mark.parametrize("namespace", [pl, pytorch_lightning])
@pytest.mark.parametrize("is_defined_first", [True, False])
def test_a_remote_logger_is_never_started(namespace, is_defined_first):
    calls = []

    def define():
        class Remote(namespace.loggers.Logger):
            name = version = "remote"

            def __init__(self, project):
                calls.append("init")

            @property
            def experiment(self):
                calls.append("experiment")

            def log_metrics(self, *args, **kwargs):
                calls.append("log")

            log_hyperparams = watch = finalize = log_metrics

        return Remote

    class Using(long_job_of(namespace)):
        def on_train_epoch_end(self):
            self.logger.experiment["images"].append(1)
            self.logger.experiment.config.update({})
            Path(self.logger.experiment.dir, "notes.txt").write_text("notes")
            self.is_remote = isinstance(self.logger, remote)

    remote = define() if is_defined_first else None
    with session():
        remote = remote or define()
        logger, job = remote(project="p"), Using()
        logger.watch(job)
        monitor = namespace.callbacks.LearningRateMonitor()
        namespace.Trainer(max_epochs=9, logger=logger, callbacks=[monitor]).fit(job)
    assert (calls, contents(), job.is_remote) == ([], {}, True)
    remote(project="p").watch(job)
    assert calls == ["init", "log"]


def test_a_subclass_of_a_local_logger_counts_as_remote():
    class Uploading(CSVLogger):
        def log_hyperparams(self, *args, **kwargs):
            pytest.fail("the logger was used")

    with session():
        Uploading("tables").log_hyperparams({})
    assert contents() == {}


def test_a_logger_that_was_built_earlier_is_left_out():
    class Remote(Logger):
        name = version = "remote"

        def log_metrics(self, *args, **kwargs):
            pytest.fail("the logger was used")

        log_hyperparams = log_metrics

    assert check(Long(), logger=[Remote(), CSVLogger("tables")]).steps == 120
    assert contents() == {}


def test_code_that_counts_on_a_wandb_run_works_without_one(monkeypatch):
    def refuse(*args, **kwargs):
        pytest.fail("wandb was used")

    monkeypatch.setitem(sys.modules, "wandb", wandb := SimpleNamespace(init=refuse, log=refuse))
    with session():
        WandbLogger(project="p").experiment.finish()
        wandb.log({"loss": 1})
    assert wandb.log is refuse


@pytest.mark.parametrize(
    "saver", [lambda: ModelCheckpoint("run", save_last=True), lambda: Checkpoint("run")]
)
def test_a_resumed_run_starts_from_the_real_checkpoint_and_leaves_it(saver):
    quiet_trainer(callbacks=[saver()], enable_checkpointing=True, limit_train_batches=4).fit(Long())
    before, job = contents(), Long()
    with session() as opened:
        pl.Trainer(max_epochs=50, callbacks=[saver()]).fit(job, ckpt_path="last")
    assert (job.seen[0], job.seen[-1]) == ((1, 0), (3, 499))
    assert (contents(), alarms(opened.outcome())) == (before, [])


def test_the_tuner_and_a_validation_may_come_first():
    job = Long()
    job.lr = 0.05
    with session() as opened:
        trainer = pl.Trainer(max_epochs=50)
        assert Tuner(trainer).lr_find(job, num_training=30).results["lr"]
        assert not opened.has_started
        trainer.validate(job, verbose=False)
        trainer.fit(job)
    outcome = opened.outcome()
    assert (outcome.steps, outcome.evaluations, alarms(outcome)) == (120, 4, [])
    assert contents() == {}


def test_lightning_cli_saves_no_config(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["main.py"])
    logger = ["--trainer.logger=CSVLogger", "--trainer.logger.save_dir=tables"]
    for extra in ([], logger, ["--trainer.logger=false"]):
        with session() as opened:
            LightningCLI(Long, args=["fit", "--trainer.max_epochs=50", *extra])
        assert (opened.outcome().steps, contents()) == (120, {})


def test_the_bases_keep_their_one_guard_and_write_nothing():
    module = ClassificationModule(mlp(), 3, accumulate=2)
    with session() as opened:
        trainer = pl.Trainer(max_epochs=50)
        trainer.fit(module, GuideDataModule(blobs(4000), batch_size=8))
    assert sum(isinstance(callback, Guard) for callback in trainer.callbacks) == 1
    assert (opened.outcome().steps, opened.outcome().findings, contents()) == (120, [], {})


@pytest.mark.slow
def test_a_guide_cli_writes_nothing(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "argv", ["lit-guide"])
    with session() as opened:
        main(["fit", "--config", str(REPOSITORY / "lit_guide/demo.yaml")])
    assert (opened.outcome().epochs, alarms(opened.outcome()), contents()) == (3, [], {})


@pytest.mark.slow
def test_loader_workers_survive_the_cut_epochs():
    job = Long()
    options = {"batch_size": 8, "shuffle": True, "num_workers": 2, "persistent_workers": True}
    job.train_dataloader = lambda: DataLoader(blobs(4000), **options)
    outcome = check(job)
    assert (outcome.steps, outcome.findings) == (120, [])


def test_lightning_is_as_before_afterwards():
    check(Long())
    trainer = quiet_trainer(logger=CSVLogger("tables"), enable_checkpointing=True, max_steps=50)
    trainer.fit(Long())
    assert not any(isinstance(callback, Guard) for callback in trainer.callbacks)
    assert [path.name for path in Path("tables").rglob("*.ckpt")] == ["epoch=0-step=50.ckpt"]
