"""One run of tuning, from checking its arguments to writing its files."""

import io
import math
import os
import sys
from collections.abc import Sequence
from contextlib import closing, redirect_stderr
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from lit_guide._command.job import parse_job
from lit_guide._tuning import report, techniques
from lit_guide._tuning.lab import Lab
from lit_guide._tuning.progress import progress
from lit_guide._tuning.protocol import OutOfTime, TrialFailed
from lit_guide._tuning.search import Search
from lit_guide._tuning.trial import Trial
from lit_guide.callbacks._support.errors import InputError, is_number, suggestion

_CHART_SUFFIXES = (".png", ".svg", ".pdf")


class JobFailed(RuntimeError):
    """The job doesn't train as it stands, so there is nothing to compare with."""


@dataclass(frozen=True)
class Request:
    """See `lit_guide.tune` for what each one means."""

    args: Sequence[str]
    out: Path | None
    chart: Path | None
    budget_seconds: float
    families: Sequence[str]
    allow_nondeterminism: bool

    def __post_init__(self) -> None:
        if not (is_number(self.budget_seconds) and 0 < self.budget_seconds < math.inf):
            raise InputError(
                f"The budget {self.budget_seconds!r} is not valid. Give seconds, above 0."
            )
        for name in self.families or [""]:
            if name not in techniques.FAMILIES:
                raise InputError(
                    f"There is no technique {name!r}.{suggestion(name, techniques.FAMILIES)} "
                    f"They are {', '.join(techniques.FAMILIES)}."
                )
        inputs = [part for arg in self.args for part in (arg, arg.partition("=")[2])]
        if self.out is not None:
            _check_target(self.out, inputs)
        if self.chart is not None:
            if self.chart.suffix.lower() not in _CHART_SUFFIXES:
                raise InputError(f"The chart {self.chart} must end in .png, .svg or .pdf.")
            if self.out is not None and self.chart.resolve() == self.out.resolve():
                raise InputError(f"{self.out} can't be both the overlay and the chart.")
            if find_spec("matplotlib") is None:
                raise InputError("The chart needs matplotlib. Run: pip install matplotlib")
            _check_target(self.chart, inputs)


def run_tuning(request: Request, started: float) -> report.Tuning:
    """`started` is when the budget began, by `time.monotonic`."""
    config = _parse(request.args)
    # A little is left for ending the trials and writing the files.
    deadline = started + request.budget_seconds - min(4, request.budget_seconds / 20)
    lab = Lab(partial(Trial, request.args, config), deadline)
    with progress(started, request.budget_seconds) as announce, closing(lab):
        announce("starting the job")
        _open(lab, request.budget_seconds)
        devices = techniques.device_count(config, lab.facts) * config["trainer"].get("num_nodes", 1)
        search = Search(
            lab, request.budget_seconds, devices, request.allow_nondeterminism, announce
        )
        search.run(techniques.offers(config, lab.facts, request.families))
    conditions = f"Measured on {lab.facts.hardware}, with torch {torch.__version__}"
    tuning = report.Tuning(
        overlay=techniques.overlay(search.chosen),
        adopted=tuple(technique.label for technique in search.chosen),
        gain=search.gain,
        rows=tuple(search.rows),
        conditions=conditions
        + (f", on one of the job's {devices} devices." if devices > 1 else "."),
    )
    report.print_table(tuning)
    for advice in search.advice():
        print(advice)
    if request.out is not None:
        report.replace_file(request.out, report.overlay_text(tuning).encode())
    if request.chart is not None:
        report.replace_file(request.chart, report.chart_bytes(tuning, request.chart.suffix))
    return tuning


def _parse(args: Sequence[str]) -> dict[str, Any]:
    """The parser prints its error and exits, which a caller in Python has no use for."""
    printed = io.StringIO()
    try:
        with redirect_stderr(printed):
            config = parse_job(args)
    except SystemExit as stop:
        if stop.code != 2:
            raise
        raise InputError(printed.getvalue().rpartition("error: ")[2].strip()) from None
    sys.stderr.write(printed.getvalue())
    if "__main__." in str(config) and not hasattr(sys.modules["__main__"], "__file__"):
        raise InputError(
            "Trials run in processes of their own, which can't import a class from a notebook or "
            "a prompt. Move the classes that the config names in __main__ to a file."
        )
    return config


def _open(lab: Lab, budget_seconds: float) -> None:
    try:
        lab.open()
    except OutOfTime:
        raise JobFailed(
            f"The job didn't get through its first steps within the budget of {budget_seconds:g} "
            "s. Give it a larger one."
        ) from None
    except TrialFailed as failure:
        if failure.is_bad_input:
            raise InputError(str(failure)) from None
        start = failure.details.find("Traceback (most recent call last)")
        details = failure.details[start:] if start >= 0 else ""
        raise JobFailed(f"The job fails as it stands: {failure}.\n{details}".strip()) from None


def _check_target(path: Path, inputs: Sequence[str]) -> None:
    """Before the minutes of measuring, rather than after."""
    if os.path.isdir(path):
        raise InputError(f"{path} is a folder. Name a file.")
    if os.path.exists(path) and any(os.path.isfile(i) and path.samefile(i) for i in inputs):
        raise InputError(f"{path} is part of the job, and would be replaced. Name another file.")
    folder = next(parent for parent in path.resolve().parents if os.path.exists(parent))
    if not folder.is_dir():
        raise InputError(f"{path} can't be written, because {folder} is a file.")
    is_special = os.path.exists(path) and not os.path.isfile(path)
    if not os.access(path if is_special else folder, os.W_OK):
        raise InputError(f"{path} can't be written: there is no permission. Name another file.")
