"""The process of one trial."""

import multiprocessing
import os
import signal
import sys
import traceback
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelSummary, ProgressBar

from lit_guide._command.job import throwaway_run
from lit_guide._tuning.batches import BatchSwap
from lit_guide._tuning.first_step import FirstStepRecorder
from lit_guide._tuning.pacing import Pacer
from lit_guide._tuning.protocol import Check
from lit_guide.callbacks import Guard, MemoryReport, Summary

LOG = "output.txt"
# These do most of their work in a run's first steps, which are all that a trial has.
_LEFT_OUT = (Guard, MemoryReport, ModelSummary, ProgressBar, Summary)


@dataclass(frozen=True)
class Surroundings:
    """The caller's, since the process that a trial is forked from may be older than they are."""

    environment: Mapping[str, str] = field(default_factory=lambda: dict(os.environ))
    threads: int = field(default_factory=torch.get_num_threads)
    # Loader workers would otherwise start the way that the trial did.
    start_method: str | None = field(default_factory=multiprocessing.get_start_method)


def run_trial(
    connection: Connection,
    args: Sequence[str],
    trainer_settings: Mapping[str, Any],
    check: Check | None,
    folder: str,
    surroundings: Surroundings,
) -> None:
    """Trains until it is killed. If it fails, it sends the reason, or exits with 2 like `fit`."""
    _settle(folder, surroundings)
    swap = BatchSwap(check.batch if check else None)
    recorder = FirstStepRecorder(check.nudge, check.is_random) if check else None
    callbacks: list[Callback] = [swap, Pacer(connection, swap, recorder)]
    callbacks += [recorder] if recorder else []
    try:
        settings = {**trainer_settings, "default_root_dir": folder}
        with throwaway_run(args, callbacks, without=_LEFT_OUT, **settings) as run:
            run.fit()
        connection.send("it stops before it can be timed; check max_epochs and the limits")
    except Exception as error:
        traceback.print_exc()
        sys.stderr.flush()
        with suppress(OSError):
            connection.send(_reason(error))


def _settle(folder: str, surroundings: Surroundings) -> None:
    # The caller ends the trial, also on Ctrl-C.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    with open(os.path.join(folder, LOG), "w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    os.environ.clear()
    os.environ.update(surroundings.environment)
    if surroundings.threads != torch.get_num_threads():
        torch.set_num_threads(surroundings.threads)
    multiprocessing.set_start_method(surroundings.start_method, force=True)
    with suppress(OSError):
        # If memory runs out, Linux should end this process, and none of the user's others.
        Path("/proc/self/oom_score_adj").write_text("1000")


def _reason(error: Exception) -> str:
    text = str(error).strip()
    is_memory = isinstance(error, MemoryError | torch.OutOfMemoryError)
    if is_memory or "can't allocate memory" in text or "out of memory" in text:
        return "it ran out of memory"
    lines = text.splitlines() or [""]
    # A loader worker's error comes wrapped in its traceback.
    line = lines[-1] if "DataLoader worker" in lines[0] else f"{type(error).__name__}: {lines[0]}"
    return f"it crashed with {line[:200].removesuffix(': ')}"
