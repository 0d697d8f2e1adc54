import json
import time
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

from lit_guide.__main__ import main
from tests.command.conftest import own_import_path, refusal
from tests.command.jobs import job, named, write
from tests.profiling.project import Slow

__all__ = ["own_import_path", "refusal"]


def own(name, /, **arguments):
    return named(f"tests.profiling.project.{name}", **arguments)


def plain_job(model="Automatic", data=None, trainer=None, **arguments):
    trainer = {"callbacks": [own("Plotter")], **(trainer or {})}
    return job(model=own(model, **arguments), data=own("Data", **(data or {})), trainer=trainer)


@dataclass
class Report:
    """What the command printed."""

    text: str

    def table(self, title):
        """Each row's numbers, by its name."""
        block = next(block for block in self.text.split("\n\n") if block.startswith(title))
        width = 2 if title == "Phase" else 3
        rows = (line.strip().rsplit(maxsplit=width) for line in block.splitlines()[1:])
        return {name: [float(n.strip("%").replace(",", "")) for n in rest] for name, *rest in rows}

    def ms(self, row):
        return self.table("Phase")[row][0]

    @property
    def advice(self):
        return self.text.partition("Try first: ")[2].splitlines()[0]


def trace_names(path="trace.json"):
    return [event["name"] for event in json.loads(Path(path).read_text())["traceEvents"]]


@pytest.fixture
def profile(monkeypatch, capsys):
    """Runs the command on a clock that only the job's slow places move, so times are exact."""
    now, sleeps = 0.0, False

    def clock():
        nonlocal now
        now += 1e-8
        return now

    def wait(seconds):
        nonlocal now
        now += seconds
        # torch.profiler has a clock of its own.
        if sleeps and torch.autograd._profiler_enabled():
            time.sleep(0.04)

    monkeypatch.setattr("lit_guide._profiling.timeline.perf_counter", clock)
    monkeypatch.setattr(Slow, "wait", wait)

    def profile(config, *args, slow=(), steps=20, in_trace=False):
        """With `in_trace`, the slow places also show in the tables of operators and modules."""
        nonlocal sleeps
        sleeps = in_trace
        monkeypatch.setattr(Slow, "at", frozenset(slow))
        args = (*args, "--steps", steps) if steps else args
        capsys.readouterr()
        assert main(["profile", "--config", write(config), *map(str, args)]) == 0
        return Report(capsys.readouterr().out)

    return profile
