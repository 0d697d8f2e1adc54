"""The error for bad input, and the argument checks that raise it."""

import difflib
import math
from collections.abc import Iterable, Sequence
from numbers import Integral, Real
from typing import Any


class InputError(ValueError):
    """A mistake in what the user passed. The message is complete, so the command shows only it."""


class MissingFileError(InputError, FileNotFoundError):
    """A path that the user named holds no file."""


class SaveError(OSError):
    """A file couldn't be written. The message is complete, so the command shows only it."""


def suggestion(word: object, known: Iterable[str]) -> str:
    """Returns " Did you mean ...?" for the nearest known word, or nothing."""
    nearest = difflib.get_close_matches(str(word), list(known), n=1)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def check_choice(name: str, value: Any, choices: Sequence[Any]) -> None:
    if value not in choices:
        listed = ", ".join(map(repr, choices))
        raise InputError(f"{name}={value!r} is not valid. Use one of {listed}.")


def check_integer(name: str, value: Any, minimum: int, maximum: float = math.inf) -> None:
    whole = isinstance(value, Integral) and not isinstance(value, bool)
    if not whole or not minimum <= int(value) <= maximum:
        limit = f"of at least {minimum}" if maximum == math.inf else f"from {minimum} to {maximum}"
        raise InputError(f"{name}={value!r} is not valid. Use a whole number {limit}.")


def check_positive(name: str, value: Any, none_means: str) -> None:
    if value is not None and not (is_number(value) and 0 < value < math.inf):
        raise InputError(
            f"{name}={value!r} is not valid. Use a number above 0, or None {none_means}."
        )


def check_callable(name: str, value: Any, example: str) -> None:
    if value is not None and not callable(value):
        raise InputError(
            f"{name} must be something to call, not this {type(value).__name__}. "
            f"For example: {name}={example}."
        )


def is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)
