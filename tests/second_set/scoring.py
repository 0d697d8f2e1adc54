"""Runs one job of the second set, and returns what is wrong with the guard's verdict."""

import json
import sys
from contextlib import nullcontext
from importlib import import_module
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback

from lit_guide.callbacks import Guard
from lit_guide.callbacks.checks.data import rehearsal
from tests.checks.jobs import run_job
from tests.helpers import weights


def jobs_in(*files):
    modules = [import_module(f"{__package__}.{file}") for file in files]
    return [
        value
        for module in modules
        for value in vars(module).values()
        if isinstance(value, type)
        and value.__module__ == module.__name__
        and "expected" in vars(value)
    ]


class Verdict(Callback):
    """Keeps the guard's findings in a file, which also gets them out of a forked rank."""

    def __init__(self, guard):
        self.guard = guard

    def teardown(self, trainer, *_, **__):
        if trainer.is_global_zero:
            alarms = [(f.rule, str(f)) for f in self.guard.findings if f.severity != "hint"]
            Path("verdict.json").write_text(json.dumps([alarms, self.guard.failed_checks]))

    on_exception = teardown


def problems_of(job):
    guard = Guard(raise_on=None)
    with pytest.raises(RuntimeError) if job.expected == "device-mismatch" else nullcontext():
        guarded, draws = run_job(job, guard, Verdict(guard))
    alarms, failed = json.loads(Path("verdict.json").read_text())
    problems = [f"the check {rule} failed" for rule in failed]
    if job.expected is not None:
        return problems + [f"{job.expected} was missed"] * (job.expected not in dict(alarms))
    plain, plain_draws = run_job(job)
    if draws != plain_draws or not torch.equal(weights(guarded), weights(plain)):
        problems.append("the guard changed the run")
    return problems + [f"false alarm: {text}" for _, text in alarms]


if __name__ == "__main__":
    # On a busy machine, the fork that reads a few samples may miss its deadline.
    rehearsal._MOST_SECONDS = 30
    report = {job.__name__: problems_of(job) for job in jobs_in(*sys.argv[1:])}
    Path("report.json").write_text(json.dumps(report))
