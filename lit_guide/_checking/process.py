"""The process that runs a checked script, and ends where the script's first `fit` does."""

import json
import os
import runpy
import signal
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from importlib import import_module
from typing import Any, NoReturn

from lit_guide._checking.command import CLEAN, FAILED, FOUND, RESULT, kill_children, python_command
from lit_guide._checking.session import Session
from lit_guide.callbacks import GuardError
from lit_guide.callbacks._support import internals
from lit_guide.callbacks._support.patching import NAMESPACES, wrap

_OUR_FRAMES = (os.path.dirname(__file__) + os.sep, "<frozen runpy>")


def run(scratch: str, arguments: list[str]) -> NoReturn:
    """Runs what `python ARGUMENTS` would, and leaves the result in the scratch folder."""
    session = Session(scratch).__enter__()
    internals.start_ranks_with(session, python_command(scratch))
    ending = _Ending(session, scratch)
    for namespace in NAMESPACES:
        wrap(session, import_module(namespace).Trainer, "fit", ending.around_fit)
    try:
        if arguments[0] == "-m":
            sys.argv = ["-m", *arguments[2:]]
            runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
        else:
            sys.argv = list(arguments)
            runpy.run_path(os.path.abspath(arguments[0]), run_name="__main__")
    except BaseException as error:
        ending.end(error)
    ending.end(None)


class _Ending:
    def __init__(self, session: Session, scratch: str) -> None:
        self._session = session
        self._result = os.path.join(scratch, RESULT)
        # Read now, because DDP sets it in the first process too.
        self._is_first_rank = "LOCAL_RANK" not in os.environ
        self._is_fitting = False

    def around_fit(self, fit: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
        # A hook may fit a probe of its own.
        if self._is_fitting or internals.is_tuning(trainer):
            return fit(trainer, *args, **kwargs)
        self._is_fitting = True
        try:
            fit(trainer, *args, **kwargs)
        except BaseException as error:
            self.end(error, callers=traceback.extract_stack())
        return self.end(None)

    def end(
        self, error: BaseException | None, callers: list[traceback.FrameSummary] | None = None
    ) -> NoReturn:
        """Exits on the spot: a `finally` or an exit handler could still overwrite real weights."""
        try:
            problem = _problem(error, callers or [])
            if self._is_first_rank:
                self._write_result(problem)
            _flush()
            if not self._is_first_rank and not problem:
                _wait_for_first_rank()
            # Torch's handler would raise because a loader's worker has died.
            with suppress(AttributeError, ValueError):
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            kill_children(os.getpid())
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(CLEAN if self._is_first_rank else FAILED)

    def _write_result(self, problem: str | None) -> None:
        outcome, has_started = self._session.outcome(), self._session.has_started
        if not problem and not has_started:
            problem = "started no Trainer, so nothing was checked"
        elif problem and self._session.has_shortened:
            problem += ". The check had skipped batches; LIT_GUIDE=1 guards a whole run instead"
        result = {
            "status": FAILED if problem else CLEAN if outcome.is_clean else FOUND,
            "problem": problem,
            "text": str(outcome) if outcome.findings or not problem else "",
            "findings": [asdict(finding) for finding in outcome.findings],
        }
        # A script that trains in a fork of its own gets here twice, and the first time counts.
        with suppress(FileExistsError), open(self._result, "x", encoding="utf-8") as file:
            json.dump(result, file)


def _problem(error: BaseException | None, callers: list[traceback.FrameSummary]) -> str | None:
    """Shows the failure as Python would, and says what it was."""
    if error is None or isinstance(error, GuardError):
        return None
    if isinstance(error, SystemExit):
        if isinstance(error.code, int | None):
            return f"exited with status {error.code}" if error.code else None
        print(error.code, file=sys.stderr)
        return "exited with a message"
    account = traceback.TracebackException.from_exception(error)
    frames = [f for f in (*callers, *account.stack) if not f.filename.startswith(_OUR_FRAMES)]
    is_launcher = bool(frames) and frames[0].filename == "<string>"
    account.stack = traceback.StackSummary.from_list(frames[is_launcher:])
    print("".join(account.format()), end="", file=sys.stderr)
    return f"failed with {type(error).__name__}"


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        # The script may have closed or replaced it.
        with suppress(Exception):
            stream.flush()  # type: ignore[union-attr]


def _wait_for_first_rank() -> None:
    """It ends this one. Leaving earlier could cut off its last collective call."""
    parent = os.getppid()
    while os.getppid() == parent:
        time.sleep(0.1)
