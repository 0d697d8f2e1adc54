"""The demo, and the command's help."""

import pytest
import torch

from lit_guide import demo, load_weights
from lit_guide.__main__ import main
from tests.command.jobs import checkpoint
from tests.helpers import run_python


@pytest.mark.slow
def test_the_demo_reaches_97_percent_with_calm_output():
    done = run_python("-m", "lit_guide", "demo")
    assert done.returncode == 0, done.stderr
    lines = done.stdout.splitlines()
    network = demo.DigitNet().eval()
    load_weights(network, checkpoint(0, "best"))
    images, labels = demo.Digits().load("test").tensors
    accuracy = (network(images).argmax(1) == labels).float().mean()
    assert accuracy >= 0.97
    assert lines[-1] == f"test_accuracy {accuracy:.4f}"
    assert sum(line.startswith("epoch") for line in lines) == 12
    assert all(part in done.stdout for part in ("Setting", "DigitNet", "Memory"))
    assert "warn" not in (done.stdout + done.stderr).lower()
    # Lightning has more to say about a GPU.
    assert len(lines + done.stderr.splitlines()) < (65 if torch.cuda.is_available() else 55)


def test_the_demos_test_digits_are_not_trained_on():
    train, test = (demo.Digits().load(split).tensors[0].flatten(1) for split in ("train", "test"))
    assert len(train) + len(test) == 1797
    assert torch.cdist(train, test, p=1).min() > 0


@pytest.mark.parametrize(
    "flag", ["--trainer.fast_dev_run=1", "--trainer.enable_checkpointing=false"]
)
def test_the_demo_takes_overrides(flag, capsys):
    main(["demo", "--trainer.max_steps=1", flag])
    assert "test_accuracy 0." in capsys.readouterr().out
    assert not checkpoint().exists()


def test_the_demo_says_how_to_get_its_data(monkeypatch, refusal):
    monkeypatch.setattr(demo, "find_spec", lambda name: None)
    assert "pip install" in refusal(main, ["demo"])


@pytest.mark.parametrize(("command", "option"), [("demo", "--print_config"), ("predict", "--out")])
def test_a_command_has_its_own_help(command, option, capsys):
    with pytest.raises(SystemExit) as stop:
        main([command, "--help"])
    text = capsys.readouterr().out
    assert stop.value.code == 0
    assert text.startswith("usage: lit-guide")
    assert command in text.splitlines()[0]
    assert option in text


@pytest.mark.parametrize("arguments", [["--help"], ["demo", "--help"]])
def test_help_does_not_import_torch(arguments):
    done = run_python("-X", "importtime", "-m", "lit_guide", *arguments)
    assert (done.returncode, "handwritten" in done.stdout) == (0, True)
    assert "torch" not in done.stderr
