"""`lit-guide check` on real scripts, in real processes."""

import dataclasses
import json
import re
import runpy
import shutil
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch

from lit_guide.__main__ import main
from lit_guide.callbacks import Finding
from tests.checking.jobs import alarms, contents, session
from tests.helpers import REPOSITORY, process_environment, run_python

MISTAKES = REPOSITORY / "examples" / "mistakes"
RULES = {
    "eval_mode": ["train-mode-in-eval", "grad-in-eval"],
    "zero_grad": ["stale-gradients"],
    "loss_history": ["retained-graph"],
    "device": ["stray-tensor"],
    "default_argument": ["mutable-default", "augmented-eval"],
}

TRAIN = """
import argparse, atexit, sys
from pathlib import Path
import lightning.pytorch as pl
from torch.utils.data import DataLoader
from {model} import Classifier, points

class Probing(Classifier):
    def on_train_start(self):
        if self.trainer.world_size == 1:
            probe = pl.Trainer(accelerator="cpu", max_steps=1)
            probe.fit(Classifier(), DataLoader(points(16), 8, shuffle=True))

class Failing(Classifier):
    def on_train_epoch_end(self):
        if self.global_rank == self.trainer.world_size - 1:
            raise KeyError("the script's own")

def overwrite():
    Path("weights.pt").write_text("overwritten")

if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--json")
    parser.add_argument("--devices", type=int, default=1)
    parser.add_argument("--strategy", default="auto")
    parser.add_argument("--fail", action="store_true")
    options = parser.parse_args()
    print("json is", options.json)
    atexit.register(overwrite)
    pl.seed_everything(0)
    trainer = pl.Trainer(
        accelerator="cpu", devices=options.devices, strategy=options.strategy, max_epochs=500,
        callbacks=[pl.callbacks.ModelCheckpoint("weights", monitor="val_loss")],
    )
    train = DataLoader(points(9000), batch_size=8, shuffle=True, num_workers=1)
    try:
        trainer.fit((Failing if options.fail else Probing)(), train, DataLoader(points(64), 8))
    except BaseException:
        pass
    finally:
        overwrite()
    sys.exit(7)
"""


@pytest.fixture
def project(monkeypatch):
    """A script beside its model, and a package that holds both."""
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    for folder, model in [("scripts", "model"), ("package", ".model")]:
        Path(folder).mkdir()
        shutil.copy(MISTAKES / "device_fixed.py", f"{folder}/model.py")
        Path(folder, "train.py").write_text(TRAIN.format(model=model))
    Path("weights.pt").write_text("real")
    return contents()


@pytest.mark.parametrize("name", RULES)
def test_each_of_the_five_mistakes_is_named_and_its_twin_is_clean(name):
    for suffix, rules in [("", RULES[name]), ("_fixed", [])]:
        crashes = rules == ["stray-tensor"] and torch.cuda.is_available()
        with session() as opened, pytest.raises(RuntimeError) if crashes else nullcontext():
            runpy.run_path(str(MISTAKES / f"{name}{suffix}.py"), run_name="__main__")
        expected = ["device-mismatch"] if crashes else rules
        assert sorted(alarms(opened.outcome())) == sorted(expected)
    assert contents() == {}


@pytest.mark.slow
def test_a_mistake_is_printed_as_the_docs_show_and_saved_as_json(capfd):
    assert main(["check", "--json", "found.json", str(MISTAKES / "zero_grad.py")]) == 1
    (found,) = json.loads(Path("found.json").read_text())
    assert list(found) == [field.name for field in dataclasses.fields(Finding)]
    out, err = capfd.readouterr()
    assert (out.count(str(Finding(**found))), err) == (1, "")
    assert str(Finding(**found)) in (REPOSITORY / "docs/check.md").read_text(encoding="utf-8")
    assert list(contents()) == [Path("found.json")]


@pytest.mark.slow
def test_nothing_runs_after_fit_and_the_folder_is_as_it_was(project, capfd):
    assert main(["check", "scripts/train.py", "--json", "its-own"]) == 0
    out = capfd.readouterr().out
    assert re.match(r"json is its-own\nChecked \d+ steps, 4 epochs and 3 evaluations: no find", out)
    assert contents() == project


@pytest.mark.slow
@pytest.mark.parametrize("devices", ["1", "2"])
def test_a_failure_shows_the_scripts_traceback_even_if_the_script_hides_it(project, devices, capfd):
    assert main(["check", "scripts/train.py", "--fail", "--devices", devices]) == 2
    err = capfd.readouterr().err
    assert re.search(r'last\):\n  File ".*train.py", line \d+, in <module>\n', err)
    assert 'KeyError: "the script\'s own"' in err
    assert "_checking" not in err
    assert contents() == project


@pytest.mark.slow
def test_a_failure_after_skipped_batches_says_so(capfd, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", process_environment()["PYTHONPATH"])
    Path("whole.py").write_text(
        "from tests.checking.jobs import *\n"
        "Long.on_train_epoch_end = lambda job: job.seen[499]\n"
        "pl.Trainer().fit(Long())\n"
    )
    assert main(["check", "whole.py"]) == 2
    assert "IndexError. The check had skipped batches" in capfd.readouterr().err


@pytest.mark.slow
def test_several_devices_run_as_two_ranks(project, capfd):
    arguments = ["-m", "package.train", "--devices", "4", "--strategy", "ddp_spawn"]
    assert main(["check", *arguments]) == 1
    out = capfd.readouterr().out
    assert re.findall(r"^warning\[(.*?)\]", out, re.MULTILINE) == ["unsynced-monitor"]
    assert "Ran on 2 of the 4 devices" in out
    assert contents() == project


@pytest.mark.slow
@pytest.mark.parametrize(
    ("code", "said"),
    [
        ("import sys; sys.exit(0)", "job.py started no Trainer"),
        ("import os; os._exit(0)", "job.py ended abruptly"),
    ],
)
def test_a_script_that_trains_nothing_exits_with_2(code, said, capfd):
    Path("job.py").write_text(code)
    assert main(["check", "--json=found.json", "job.py"]) == 2
    assert said in capfd.readouterr().err
    assert json.loads(Path("found.json").read_text()) == []


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ([], "name a script"),
        (["-m"], "name a script"),
        (["missing.py"], "there is no script missing.py"),
        (["python", "job.py"], "Leave out the interpreter"),
        (["--json", "job.py", "job.py"], "would overwrite job.py"),
        (["--json", "no/found.json", "job.py"], "a folder that exists"),
        (["--jsn", "job.py"], "unrecognized arguments"),
    ],
)
def test_bad_usage_is_refused_before_anything_runs(arguments, said, capsys):
    Path("job.py").write_text("raise AssertionError")
    with pytest.raises(SystemExit, match="2"):
        main(["check", *arguments])
    assert said in capsys.readouterr().err


@pytest.mark.slow
def test_help_does_not_import_torch():
    done = run_python("-X", "importtime", "-m", "lit_guide", "check", "--help")
    assert (done.returncode, "not intercepted" in " ".join(done.stdout.split())) == (0, True)
    assert "torch" not in done.stderr
