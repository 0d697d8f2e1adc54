"""The README's code runs as it stands."""

import re
import shlex
import sys
from pathlib import Path

import pytest
import torch

from lit_guide.__main__ import main
from tests.helpers import REPOSITORY, run_python

README = (REPOSITORY / "README.md").read_text(encoding="utf-8")


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", README, flags=re.DOTALL)


def test_a_module_its_data_and_the_training_call_fit_in_thirty_lines(capsys):
    drop_in, own_module = blocks("python")
    assert len(own_module.splitlines()) <= 30
    names = {"__name__": "readme"}
    exec(own_module, names)
    assert names["trainer"].callback_metrics["val_accuracy"] > 0.9
    assert Path(names["trainer"].checkpoint_callback.best_model_path).is_file()

    exec(drop_in, names)
    softened = names["Digits"]()
    softened.net.append(torch.nn.Softmax(1))
    names["trainer"].fit_loop.max_epochs = 1
    names["trainer"].fit(softened, names["data"])
    assert "warning[loss-input]" in capsys.readouterr().out


@pytest.mark.slow
def test_the_check_prints_what_is_shown():
    (shown,) = blocks("console")
    command, _, output = shown.partition("\n")
    *words, script = command.removeprefix("$ lit-guide ").split()
    done = run_python("-m", "lit_guide", *words, REPOSITORY / script)
    assert done.returncode == 1
    # A slow machine gets through fewer steps.
    assert re.sub(r"Checked .*:", "", output) in re.sub(r"Checked .*:", "", done.stdout)


@pytest.mark.slow
def test_the_commands_train_test_and_predict(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("lit_guide").mkdir()
    Path("lit_guide/demo.yaml").write_bytes((REPOSITORY / "lit_guide/demo.yaml").read_bytes())
    lines = [line for block in blocks("sh") for line in block.splitlines()]
    for line in (line for line in lines if line.startswith("lit-guide ")):
        assert main([*shlex.split(line)[1:], "--trainer.max_epochs=1"]) == 0
    assert torch.load("predictions.pt", weights_only=True).shape == (360, 10)
