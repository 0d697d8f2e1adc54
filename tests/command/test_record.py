"""The files that a run leaves."""

import json
import os
import subprocess
from pathlib import Path

import pytest
import torch
from torch.nn.functional import cross_entropy

from lit_guide.__main__ import main
from tests.command.jobs import RUNS, checkpoint, named, result, run, saved_network
from tests.command.project import Blobs
from tests.helpers import weights

SAVED = "lightning_logs/version_0/config.yaml"


@pytest.mark.parametrize("model", [{}, {"accumulate": 2, "precision": "bf16-mixed", "seed": 4}])
def test_the_saved_config_repeats_the_run_bit_for_bit(model):
    model = model | {
        "model": named("Net", dropout=0.3),
        "scheduler": named("torch.optim.lr_scheduler.OneCycleLR", max_lr=0.1),
        "loss": "tests.command.project.smoothed_loss",
    }
    data = {"train_transform": named("Jitter")}
    run("fit", "--trainer.max_epochs", 2, model=model, data=data)
    os.environ["PL_GLOBAL_SEED"] = "99"
    main(["fit", "--config", SAVED])
    first, second = (weights(saved_network(checkpoint(number))) for number in (0, 1))
    assert torch.equal(first, second)


def test_the_saved_config_serves_the_other_commands_and_theirs_repeats_them():
    run("fit")
    main(["test", "--config", SAVED, "--ckpt_path", "best"])
    run("fit", seed_everything=1)
    main(["test", "--config", "lightning_logs/version_1/config.yaml"])

    samples = Blobs(size=21, seed=1)
    scores = saved_network(checkpoint(0, "best"))(samples.inputs)
    expected = {
        "test_loss": cross_entropy(scores, samples.labels).item(),
        "test_accuracy": (scores.argmax(1) == samples.labels).float().mean().item(),
    }
    assert result(1)["scores"] == result(3)["scores"] == pytest.approx(expected)
    assert Path(result(3)["loaded_checkpoint"]) == checkpoint(0, "best").absolute()


def test_the_result_holds_scores_seed_versions_and_commit():
    def git(*arguments):
        command = ["git", "-c", "user.name=A", "-c", "user.email=a@example.org", *arguments]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()

    git("init")
    git("commit", "--allow-empty", "--no-gpg-sign", "-m", "Start")
    run("fit", data={"val": named("Blobs", seed=5)}, seed_everything=11)

    samples, saved = Blobs(seed=5), result()
    loss = cross_entropy(saved_network(checkpoint())(samples.inputs), samples.labels).item()
    assert saved["scores"]["val_loss"] == saved["best"]["score"] == pytest.approx(loss)
    assert (saved["command"], saved["seed"]) == ("fit", 11)
    assert saved["versions"]["torch"] == torch.__version__
    assert (saved["git_commit"], saved["git_dirty"]) == (git("rev-parse", "HEAD"), False)


@pytest.mark.parametrize("logger", [None, False])
def test_each_run_keeps_its_files_in_a_folder_of_its_own(logger):
    run("fit", trainer={"logger": logger})
    before = checkpoint().read_bytes()
    run("fit", trainer={"logger": logger}, seed_everything=1)
    run("validate", trainer={"logger": logger})
    assert checkpoint().read_bytes() == before
    assert [result(number)["command"] for number in range(3)] == ["fit", "fit", "validate"]
    assert len(list(RUNS.glob("*/config.yaml"))) == len(list(RUNS.iterdir())) == 3


def test_a_nan_score_is_null_and_never_the_best():
    run("fit", "--model.guard=false", data={"eval_transform": named("Scale", factor=float("nan"))})
    text = (RUNS / "version_0" / "result.json").read_text()
    saved = json.loads(text, parse_constant=pytest.fail)
    assert (saved["scores"]["val_loss"], saved["best"]) == (None, None)


def test_a_dev_run_leaves_no_files():
    run("fit", trainer={"fast_dev_run": True})
    assert os.listdir() == ["job.yaml"]
