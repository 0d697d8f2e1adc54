"""What the command prints when something goes wrong, and what it spares the user."""

import logging
import os
import sys
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning_utilities.core import rank_zero

from lit_guide.callbacks import GuardError
from lit_guide.callbacks._support.errors import InputError

_CHATTER = ("\N{ELECTRIC LIGHT BULB} Tip", "TPU available: False", "Loading `train_dataloader`")
_UNACTIONABLE_WARNINGS = (
    r"`isinstance\(treespec, LeafSpec\)` is deprecated",
    r"Starting from v1\.9\.0, `tensorboardX` has been removed",
)
_BAD_ARGUMENT = (ValueError, TypeError, OSError, MisconfigurationException)


def fail(message: object, status: int) -> NoReturn:
    print(f"error: {message}", file=sys.stderr)
    raise SystemExit(status)


@contextmanager
def short_errors() -> Iterator[None]:
    """Ends the command without a traceback where the message says it all."""
    try:
        yield
    except (InputError, MisconfigurationException) as error:
        fail(error, status=2)
    except GuardError as error:
        fail(f"the guard stopped the run.\n{error}", status=1)
    except RuntimeError as error:
        heading, *details = str(error).splitlines() or [""]
        if not heading.startswith("Error(s) in loading state_dict"):
            raise
        fail(
            "The checkpoint doesn't fit the configured model. Use the config.yaml of the run that "
            f"wrote it.\n  {details[0].strip()[:300]}",
            status=2,
        )


@contextmanager
def building_from_config() -> Iterator[None]:
    """Digs a constructor's own error out of jsonargparse's account of the types that it tried."""
    try:
        yield
    except Exception as outer:
        chain: list[BaseException] = [outer]
        while chain[-1].__cause__ is not None and _raised_by_parser(chain[-1]):
            chain.append(chain[-1].__cause__)
        error = chain[-1]
        if isinstance(error, InputError):
            raise error from None
        is_torchs = _last_module(error).startswith("torch.")
        if not isinstance(error, _BAD_ARGUMENT) and not is_torchs:
            raise error from None
        frame = traceback.extract_tb(error.__traceback__)[-1]
        place = f"{os.path.basename(frame.filename)}:{frame.lineno}"
        raise InputError(
            f"{_class_being_built(error)} can't be built from the config: {error} ({place}). "
            "Check its arguments."
        ) from None


@contextmanager
def calm_output() -> Iterator[None]:
    """Hides advertisements, and warnings about libraries that only their makers can act on."""

    def is_wanted(record: logging.LogRecord) -> bool:
        return not record.getMessage().startswith(_CHATTER)

    log: logging.Logger = rank_zero.log
    log.addFilter(is_wanted)
    try:
        with warnings.catch_warnings():
            for message in _UNACTIONABLE_WARNINGS:
                warnings.filterwarnings("ignore", message)
            yield
    finally:
        log.removeFilter(is_wanted)


def _raised_by_parser(error: BaseException) -> bool:
    return _last_module(error).startswith("jsonargparse")


def _last_module(error: BaseException) -> str:
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return frames[-1].f_globals.get("__name__", "") if frames else ""


def _class_being_built(error: BaseException) -> str:
    for frame, _ in traceback.walk_tb(error.__traceback__):
        is_parsers = frame.f_globals.get("__name__", "").startswith("jsonargparse")
        if frame.f_code.co_name == "__init__" and not is_parsers and "self" in frame.f_locals:
            return type(frame.f_locals["self"]).__name__
    return "An object"
