"""Hiding a warning for as long as it is about our own doing."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any


@contextmanager
def ignoring(message: str) -> Iterator[None]:
    """Unlike `catch_warnings`, it may be left in any order, and keeps filters added meanwhile."""
    filters: Any = warnings.filters
    entry = ("ignore", re.compile(message), Warning, None, 0)
    filters.insert(0, entry)
    try:
        yield
    finally:
        with suppress(ValueError):
            filters.remove(entry)
