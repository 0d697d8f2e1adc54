"""A trial as its caller sees it: a process that trains on request, and may fail in any way."""

import multiprocessing
import signal
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock

import psutil
import yaml

from lit_guide._command.imports import working_folder_pinned
from lit_guide._tuning import runner
from lit_guide._tuning.protocol import Check, OutOfTime, TrialFailed
from lit_guide._tuning.techniques import Setting, overlay

_POLL_SECONDS = 0.2
_LEAST_FREE_BYTES = 128 * 2**20


class Trial:
    """Starts the job with a setting on. Its answers are an `Opening`, and then `Turn`s."""

    def __init__(
        self,
        args: Sequence[str],
        config: Mapping[str, Any],
        setting: Setting,
        check: Check | None,
    ) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="lit-guide-", ignore_cleanup_errors=True)
        # The very overlay that would be written, so that what is measured is what `fit` runs.
        path = Path(self._folder.name, "setting.yaml")
        path.write_text(yaml.safe_dump(overlay(setting), sort_keys=False))
        args = [*args, "--config", str(path)]
        if isinstance(config["seed_everything"], bool):
            args.append("--seed_everything=0")
        context = _context()
        self._connection, theirs = context.Pipe()
        given = (args, _trainer_settings(config), check, self._folder.name)
        self._process = context.Process(
            target=runner.run_trial, args=(theirs, *given, runner.Surroundings())
        )
        # multiprocessing would run the caller's script again, which only its classes call for.
        hidden = mock.patch.dict(sys.modules, __main__=ModuleType("__main__"))
        with working_folder_pinned(), nullcontext() if "__main__." in str(config) else hidden:
            self._process.start()
        theirs.close()

    def ask_for_turn(self, seconds: float) -> None:
        # If the process has gone, `answer` says why.
        with suppress(OSError):
            self._connection.send(seconds)

    def answer(self, patience_seconds: float, deadline: float) -> Any:
        """Waits for the next answer, or raises `TrialFailed`."""
        start = time.monotonic()
        while not self._connection.poll(_POLL_SECONDS):
            # Its workers keep the pipe open.
            if not self._process.is_alive() and not self._connection.poll():
                raise self._death()
            if psutil.virtual_memory().available < _LEAST_FREE_BYTES:
                raise TrialFailed("it ran out of memory")
            if time.monotonic() > deadline:
                raise OutOfTime
            if time.monotonic() - start > patience_seconds:
                raise TrialFailed(f"it is far slower or hangs, silent for {patience_seconds:.0f} s")
        try:
            answer = self._connection.recv()
        except (EOFError, OSError):
            raise self._death() from None
        if isinstance(answer, str):
            raise TrialFailed(answer, self._output())
        return answer

    def close(self) -> None:
        if self._process.is_alive():
            with suppress(psutil.Error):
                workers = psutil.Process(self._process.pid).children(recursive=True)
                self._process.kill()
                for worker in workers:
                    with suppress(psutil.Error):
                        worker.kill()
        self._process.kill()
        self._process.join()
        self._connection.close()
        self._folder.cleanup()

    def _death(self) -> TrialFailed:
        self._process.join(5)
        code, output = self._process.exitcode or 0, self._output()
        _, found, message = f"\n{output}".rpartition("\nerror: ")
        if code == 2 and found:
            return TrialFailed(message.strip(), is_bad_input=True)
        if code >= 0:
            return TrialFailed(f"it exited with status {code}", output)
        if signal.Signals(-code).name == "SIGKILL":
            return TrialFailed("it was killed, most likely for lack of memory", output)
        return TrialFailed(f"it crashed with {signal.Signals(-code).name}", output)

    def _output(self) -> str:
        log = Path(self._folder.name, runner.LOG)
        return log.read_text(errors="replace")[-20_000:] if log.exists() else ""


def _context() -> Any:
    """Forks from a process that has only imported torch. One that has used it can't fork safely."""
    if not psutil.LINUX:
        return multiprocessing.get_context("spawn")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([runner.__name__])
    return context


def _trainer_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """Validation isn't timed, but a little must run: it compiles, and hooks read its scores."""
    return {} if config["trainer"].get("limit_val_batches") == 0 else {"limit_val_batches": 2}
