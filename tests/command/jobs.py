"""A small job, and ways to run it and to read what it leaves."""

import json
from pathlib import Path

import torch
import yaml

from lit_guide.__main__ import main
from tests.command.project import Net

RUNS = Path("lightning_logs")


def named(name, /, **arguments):
    """A config's entry for a class. A bare name is one of project.py's."""
    path = name if "." in name else f"tests.command.project.{name}"
    return {"class_path": path, "init_args": arguments}


def job(*, model=None, data=None, trainer=None, **top):
    """A config. `model` and `data` add arguments, or replace the entry if they name a class."""

    def entry(given, path, **defaults):
        return given if "class_path" in (given or {}) else named(path, **defaults | (given or {}))

    splits = {"train": named("Blobs"), "test": named("Blobs", size=21, seed=1)}
    splits["predict"] = named("Blobs", size=21, seed=2)
    quiet = {"enable_progress_bar": False, "enable_model_summary": False}
    return {
        "model": entry(model, "lit_guide.ClassificationModule", model=named("Net"), num_classes=3),
        "data": entry(data, "lit_guide.GuideDataModule", batch_size=8, **splits),
        "trainer": {"accelerator": "cpu", "devices": 1, "max_epochs": 1, **quiet}
        | {"callbacks": [named("Spy")], **(trainer or {})},
        **top,
    }


def write(config, path="job.yaml"):
    Path(path).write_text(yaml.safe_dump(config, sort_keys=False))
    return path


def run(command, *arguments, **parts):
    """Runs the command on `job(**parts)`, in this process."""
    assert main([command, "--config", write(job(**parts)), *map(str, arguments)]) == 0


def checkpoint(version=0, name="last"):
    return RUNS / f"version_{version}" / "checkpoints" / f"{name}.ckpt"


def result(version=0):
    return json.loads((RUNS / f"version_{version}" / "result.json").read_text())


def saved_network(path, **arguments):
    """The network in a checkpoint, loaded by torch alone."""
    state = torch.load(path, weights_only=True)["state_dict"]
    network = Net(**arguments)
    network.load_state_dict({name.removeprefix("model."): value for name, value in state.items()})
    return network.eval()
