"""Keeps a config's classes importable from a notebook's working folder."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def working_folder_pinned() -> Iterator[None]:
    """Spells out the "" on a notebook's import path.

    jsonargparse changes to a config's folder to read it, and multiprocessing takes "" for the
    folder that the kernel started in.
    """
    if "" not in sys.path:
        yield
        return
    folder = os.getcwd()
    sys.path.insert(sys.path.index(""), folder)
    try:
        yield
    finally:
        sys.path.remove(folder)
