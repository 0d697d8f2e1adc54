"""Saves the trace, and never in the place of another kind of file."""

import gzip
import os
import tempfile
from pathlib import Path
from typing import Any

from lit_guide._command import messages
from lit_guide.callbacks._support.errors import InputError, SaveError
from lit_guide.callbacks._support.writing import write_whole

_MARKS_OF_A_TRACE = (b'"traceEvents"', b'"schemaVersion"')


def check_destination(path: Path) -> None:
    """Refuses before the run what would fail after it."""
    if path.is_dir():
        raise InputError(f"--out {path} is a folder. Name a file, such as {path / 'trace.json'}.")
    if path.exists() and not _may_replace(path):
        raise InputError(f"--out {path} exists and isn't a trace. Name another file.")
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise InputError(f"--out {path} can't be written, as {folder} is no writable folder.")


def save_trace(profiler: Any, path: Path) -> None:
    # torch only logs a failure to write, so it gets a place where there will be none.
    with tempfile.TemporaryDirectory(prefix="lit-guide-") as scratch:
        exported = Path(scratch, "trace.json")
        profiler.export_chrome_trace(str(exported))
        trace = exported.read_bytes()
    content = gzip.compress(trace) if path.suffix == ".gz" else trace
    try:
        write_whole(str(path.absolute()), lambda file: file.write(content))
    except SaveError as error:
        messages.fail(f"Can't write {path}: {error.__cause__}. Name another file with --out.", 1)


def _may_replace(path: Path) -> bool:
    if not path.is_file():
        return False
    try:
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
            start = file.read(4096)
    except (OSError, EOFError):
        return False
    return not start or any(mark in start for mark in _MARKS_OF_A_TRACE)
