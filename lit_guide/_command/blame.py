"""Tells a bad config, which needs a sentence, from a bug, which needs its traceback."""

import dis
import inspect
import os
import re
import traceback
from types import TracebackType

from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch import Trainer

_LIBRARIES = ("jsonargparse", "lightning", "torch")


def constructors_error(error: BaseException) -> BaseException:
    """Digs it out of jsonargparse's account of the types that it tried."""
    while error.__cause__ is not None and _origin(error) == "jsonargparse":
        error = error.__cause__
    return error


def refuses_an_argument(error: BaseException) -> bool:
    """Whether a constructor turned its arguments down, as opposed to breaking."""
    if isinstance(error, OSError | MisconfigurationException):
        return True
    if _origin(error) in ("jsonargparse", "lit_guide"):
        return isinstance(error, TypeError | ValueError)
    if _origin(error) == "torch" and isinstance(error, RuntimeError | AssertionError):
        return True
    # A `raise ValueError(...)` is a check, and `int("x")` is an accident.
    last = _steps(error)[-1]
    instruction = dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]]
    return isinstance(error, ValueError) and instruction == "RAISE_VARARGS"


def refuses_a_setting(error: BaseException) -> bool:
    """Whether Lightning, during a run, found fault with how it was set up."""
    if isinstance(error, MisconfigurationException):
        # Such as a wrong call of `self.log`, where the line is what the user needs.
        return all(_module(step) != "lightning.pytorch.core.module" for step in _steps(error))
    named = re.match(r"\s*`(\w+)", str(error))
    is_trainers = named is not None and named[1] in inspect.signature(Trainer).parameters
    return is_trainers and _origin(error) == "lightning"


def bug_while_importing(error: BaseException | None) -> BaseException | None:
    """The error that a file named by the config raised, which the parser takes for a bad name."""
    while error is not None:
        in_a_file = any(step.tb_frame.f_code.co_name == "<module>" for step in _steps(error))
        is_syntax = isinstance(error, SyntaxError) and os.path.isfile(error.filename or "")
        if (in_a_file or is_syntax) and not isinstance(error, ModuleNotFoundError):
            return error
        error = error.__cause__ or error.__context__
    return None


def describe(error: BaseException) -> str:
    """Names the class that was being built, and the user's line if there is one."""
    steps = [step for step in _steps(error) if not _module(step).startswith("jsonargparse")]
    frames = (step.tb_frame for step in steps if step.tb_frame.f_code.co_name == "__init__")
    built = (type(frame.f_locals["self"]).__name__ for frame in frames if "self" in frame.f_locals)
    ours = (*_LIBRARIES, "lit_guide", "contextlib")
    own = [step for step in steps if _module(step).partition(".")[0] not in ours]
    place = ""
    if own:
        frame = traceback.extract_tb(own[-1], limit=1)[0]
        place = f" ({os.path.basename(frame.filename)}:{frame.lineno})"
    name = next(built, "An object")
    return f"{name} can't be built from the config: {str(error).rstrip('.')}{place}."


def _steps(error: BaseException) -> list[TracebackType]:
    steps, step = [], error.__traceback__
    while step is not None:
        steps.append(step)
        step = step.tb_next
    return steps


def _module(step: TracebackType) -> str:
    return step.tb_frame.f_globals.get("__name__", "")


def _origin(error: BaseException) -> str:
    """The package whose code raised it."""
    steps = _steps(error)
    return _module(steps[-1]).partition(".")[0] if steps else ""
