"""What the command prints when something goes wrong, and what it spares the user."""

import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning_utilities.core import rank_zero

from lit_guide._command import blame
from lit_guide.callbacks import GuardError
from lit_guide.callbacks._support.errors import InputError, SaveError

_CHATTER = (
    "\N{ELECTRIC LIGHT BULB} Tip",
    "TPU available: False",
    "Loading `train_dataloader`",
    "Restoring states from",
)
_UNACTIONABLE_WARNINGS = (
    r"`isinstance\(treespec, LeafSpec\)` is deprecated",
    r"Starting from v1\.9\.0, `tensorboardX` has been removed",
)


def fail(message: object, status: int) -> NoReturn:
    print(f"error: {message}", file=sys.stderr)
    raise SystemExit(status)


@contextmanager
def short_errors() -> Iterator[None]:
    """Ends the command without a traceback where the message says it all."""
    try:
        yield
    except InputError as error:
        fail(error, status=2)
    except SaveError as error:
        fail(error, status=1)
    except GuardError as error:
        fail(f"the guard stopped the run.\n{error}", status=1)
    except (ValueError, MisconfigurationException) as error:
        if not blame.refuses_a_setting(error):
            raise
        fail(str(error).strip(), status=2)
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
    """Makes bad input of a constructor's refusal, and leaves a bug in it as it was raised."""
    try:
        yield
    except Exception as outer:
        error = blame.constructors_error(outer)
        if isinstance(error, InputError) or not blame.refuses_an_argument(error):
            raise error from error.__cause__
        raise InputError(f"{blame.describe(error)} Check its arguments.") from None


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
            # jsonargparse's notices about calls that its older versions need.
            callers = r"(lightning\.pytorch|lit_guide)\.cli"
            warnings.filterwarnings("ignore", category=DeprecationWarning, module=callers)
            yield
    finally:
        log.removeFilter(is_wanted)
