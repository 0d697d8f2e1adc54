"""Finding a checkpoint by name, and rebuilding a module from one."""

import csv
from pathlib import Path

import pytest
import torch

from lit_guide import ClassificationModule
from tests.command import project
from tests.command.jobs import RUNS, checkpoint, job, named, result, run, saved_network
from tests.command.project import Blobs, OtherNet, Spy
from tests.helpers import weights


@pytest.mark.parametrize("name", ["best", "last"])
def test_a_name_means_the_newest_run_with_a_checkpoint(name, capsys):
    run("fit")
    # The highest loss counts as the best, so that the two files differ.
    run("fit", model={"monitor_mode": "max", "lr": 0.05}, trainer={"max_epochs": 2})
    run("test")
    run("test", "--ckpt_path", name)
    assert f"Using {checkpoint(1, name).absolute()}" in capsys.readouterr().out
    tested = weights(Spy.trainer.lightning_module)
    for other in ("best", "last"):
        assert torch.equal(tested, weights(saved_network(checkpoint(1, other)))) == (other == name)


@pytest.mark.parametrize(
    "trainer",
    [
        {"default_root_dir": "runs/a[1]", "logger": False},
        {"logger": named("lightning.pytorch.loggers.CSVLogger", save_dir="logs", name="a/b")},
        {"callbacks": [named("lit_guide.callbacks.Checkpoint", dirpath="kept")]},
    ],
)
def test_a_name_is_found_where_the_config_keeps_its_runs(trainer, capsys):
    run("fit", trainer=trainer)
    run("validate", "--ckpt_path", "best", trainer=trainer)
    (path,) = Path.cwd().rglob("best.ckpt")
    assert f"Using {path}" in capsys.readouterr().out


def test_a_name_refuses_a_run_of_other_classes(refusal):
    run("fit")
    others = {
        "not Module": {"model": named("Module", model=named("Net"))},
        "not OtherNet": {"model": {"model": named("OtherNet")}},
        "not OtherData": {"data": named("OtherData", train=named("Blobs"))},
        "not OtherBlobs": {"data": {"train": named("OtherBlobs")}},
    }
    for words, parts in others.items():
        assert words in refusal(run, "fit", "--ckpt_path", "last", **parts)


def test_best_after_a_run_without_validation_points_to_last(refusal):
    run("fit", data={"val_fraction": 0})
    assert "--ckpt_path last" in refusal(run, "test", "--ckpt_path", "best")


def test_last_starts_fresh_and_then_resumes_in_the_same_folder(capsys, monkeypatch):
    # Without TensorBoard, the default logger is the one that deletes the file it finds.
    connector = "lightning.pytorch.trainer.connectors.logger_connector.logger_connector"
    monkeypatch.setattr(f"{connector}._TENSORBOARD_AVAILABLE", False)
    run("fit", "--ckpt_path", "last")
    assert "starts fresh" in capsys.readouterr().out
    stopped = weights(saved_network(checkpoint()))
    run("fit", "--ckpt_path", "last", trainer={"max_epochs": 2})
    assert torch.equal(Spy.first_weights, stopped)
    assert torch.load(checkpoint())["global_step"] == 10
    assert [folder.name for folder in RUNS.iterdir()] == ["version_0"]
    assert "max_epochs: 2" in (RUNS / "version_0" / "config.yaml").read_text()
    for folder, epoch in (("version_0", "0"), ("version_0/resume_1", "1")):
        with (RUNS / folder / "metrics.csv").open() as file:
            assert {row["epoch"] for row in csv.DictReader(file)} == {epoch}

    finished = result()
    run("fit", "--ckpt_path", "last", trainer={"max_epochs": 2})
    assert result() == finished


def test_resuming_under_another_monitor_is_a_new_run():
    run("fit")
    run("fit", "--ckpt_path=last", model={"monitor": "val_accuracy"}, trainer={"max_epochs": 2})
    assert [result(number)["best"]["monitor"] for number in (0, 1)] == ["val_loss", "val_accuracy"]


def test_a_pickled_object_is_loaded_only_on_request(monkeypatch, refusal):
    monkeypatch.setattr(Spy, "state_dict", lambda self: {"folder": Path("data")})
    run("fit")
    assert "weights_only=False" in refusal(run, "fit", "--ckpt_path=last")
    run("fit", "--ckpt_path=last", "--weights_only=false", trainer={"max_epochs": 2})
    assert Path(Spy.trainer.ckpt_path) == checkpoint().absolute()
    assert Spy.trainer.global_step == 10


def test_the_command_line_wins_over_a_checkpoints_hyperparameters():
    model = named("SavingModule", model=named("Net"), gain=2.0)
    run("fit", model=model)
    run("test", "--ckpt_path", checkpoint(), "--model.gain", 3, model=model)
    assert Spy.trainer.lightning_module.gain == 3


@pytest.mark.parametrize("command", ["validate", "test", "predict"])
def test_no_checkpoint_is_said_to_mean_untrained_weights(command, capsys):
    run(command)
    assert "weights are untrained" in capsys.readouterr().err


def test_trained_weights_are_not_called_untrained(capsys):
    run("fit")
    run("test", "--ckpt_path", "best")
    assert "untrained" not in capsys.readouterr().err


@pytest.mark.filterwarnings("ignore:Attribute 'model' is an instance of")
@pytest.mark.parametrize(
    "cls",
    [
        ClassificationModule,
        project.Module,
        project.SavingModule,
        project.IgnoringModule,
        project.PlainModule,
    ],
)
def test_load_from_checkpoint_needs_nothing_but_the_path(cls):
    network, gain = named("Net", width=5), 2.0
    model = named(cls.__name__, model=network, gain=gain)
    if cls is ClassificationModule:
        loss, optimizer = named("torch.nn.CrossEntropyLoss"), named("torch.optim.SGD", lr=0.1)
        model = job(model={"model": network, "loss": loss, "optimizer": optimizer})["model"]
        gain = 1.0
    run("fit", model=model)
    inputs = Blobs().inputs
    expected = gain * saved_network(checkpoint(), width=5)(inputs)

    rebuilt = cls.load_from_checkpoint(checkpoint(), weights_only=True)
    assert type(rebuilt) is cls
    assert torch.equal(rebuilt.eval()(inputs), expected)

    own = OtherNet(width=5)
    rebuilt = cls.load_from_checkpoint(checkpoint(), model=own)
    assert rebuilt.model is own
    assert torch.equal(rebuilt.eval()(inputs), expected)
