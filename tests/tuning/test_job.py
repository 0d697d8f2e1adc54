"""Reading a job as `fit` does, and running it without a trace."""

import os
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from lit_guide.__main__ import main
from lit_guide._command.job import parse_job, throwaway_run
from lit_guide.callbacks import Guard
from tests.command.jobs import job, named, run, write
from tests.command.project import PlainModule, Spy
from tests.helpers import weights


class Hoarder(PlainModule):
    def configure_callbacks(self):
        return ModelCheckpoint("own")

    def on_train_epoch_end(self):
        self.logger.experiment.add_scalar("anything", 1)
        Path(self.trainer.log_dir, "note.txt").write_text("")
        self.trainer.save_checkpoint("precious.ckpt")


def fit(*args, **options):
    with throwaway_run(args, **options) as built:
        built.fit()
    return built


def test_parsing_applies_overrides_and_seeds_nothing():
    before = torch.get_rng_state()
    config = parse_job(["--config", write(job()), "--data.batch_size", "5"])
    assert config["data"]["init_args"]["batch_size"] == 5
    assert config["model"]["init_args"]["clip_norm"] == 1.0
    assert torch.equal(torch.get_rng_state(), before)
    assert "PL_GLOBAL_SEED" not in os.environ


@pytest.mark.parametrize(
    "override", ["--trainer.max_epoch=2", "--data.batch_size=0", "--config=absent.yaml"]
)
def test_a_bad_job_is_refused_in_the_words_of_fit(refusal, override):
    args = ["--config", write(job()), override]
    assert refusal(fit, *args) == refusal(main, ["fit", *args])


@pytest.mark.slow
def test_it_trains_to_the_same_weights_as_fit():
    parts = {"model": {"accumulate": 2}, "trainer": {"max_epochs": 2}}
    thrown = fit("--config", write(job(**parts)))
    assert os.listdir() == ["job.yaml"]
    run("fit", **parts)
    assert torch.equal(weights(thrown.module), weights(Spy.trainer.lightning_module))


def test_a_job_that_saves_and_logs_in_every_way_leaves_nothing():
    Path("precious.ckpt").write_text("a real run's")
    stock = "lightning.pytorch.callbacks."
    trainer = {
        "logger": named("lightning.pytorch.loggers.CSVLogger", save_dir="logs"),
        "callbacks": [
            named(stock + "ModelCheckpoint", dirpath="kept"),
            named(stock + "LearningRateMonitor"),
        ],
        "profiler": named("lightning.pytorch.profilers.SimpleProfiler", dirpath=".", filename="p"),
        "devices": 2,
        "strategy": "ddp",
    }
    model = named(f"{__name__}.Hoarder", model=named("Net"))
    built = fit("--config", write(job(model=model, trainer=trainer, ckpt_path="last")))
    assert (built.trainer.global_step, built.trainer.world_size) == (5, 1)
    assert sorted(os.listdir()) == ["job.yaml", "precious.ckpt"]
    assert Path("precious.ckpt").read_text() == "a real run's"


def test_a_learning_rate_finder_is_left_out():
    finder = named("lightning.pytorch.callbacks.LearningRateFinder")
    built = fit("--config", write(job(model={"lr": 0.02}, trainer={"callbacks": [finder]})))
    assert built.module.lr == 0.02


def test_the_caller_sets_the_length_and_leaves_out_callbacks(capsys):
    built = fit("--config", write(job()), without=(Guard,), max_steps=2)
    assert built.trainer.global_step == 2
    assert "Guard" not in capsys.readouterr().out
