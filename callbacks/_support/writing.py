"""Writes a file whole or not at all."""

import os
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import IO

from fsspec.core import url_to_fs

from lit_guide.callbacks._support.errors import SaveError


def write_whole(path: str, write: Callable[[IO[bytes]], object]) -> None:
    """Replaces the file at `path` with what `write` writes. A failure or kill keeps the old one."""
    filesystem, location = url_to_fs(path)
    try:
        filesystem.makedirs(os.path.dirname(location), exist_ok=True)
        if "file" in filesystem.protocol:
            _write_beside(os.path.realpath(location), write)
        else:
            with filesystem.transaction, filesystem.open(location, "wb") as file:
                _write_open(file, write)
    except Exception as error:
        # torch.save turns the file's error into a RuntimeError about its archive.
        cause: BaseException | None = error
        while cause is not None and not isinstance(cause, OSError):
            cause = cause.__context__
        if cause is None:
            raise
        raise SaveError(
            f"Can't write {path}: {cause.strerror or cause}. The files saved before are as they "
            "were. Free some space or make the folder writable, then resume from them."
        ) from cause


def _write_open(file: IO[bytes], write: Callable[[IO[bytes]], object]) -> None:
    try:
        write(file)
    except KeyboardInterrupt as interrupt:
        # torch's unfinished writer aborts the process if it is freed after its file has closed.
        traceback.clear_frames(interrupt.__traceback__)
        raise


def _write_beside(path: str, write: Callable[[IO[bytes]], object]) -> None:
    folder, name = os.path.split(path)
    # Always the same name, so that the next save clears away what a killed one left.
    partial = os.path.join(folder, f".{name}.partial")
    try:
        with open(partial, "wb") as file:
            _write_open(file, write)
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    finally:
        with suppress(OSError):
            os.remove(partial)
    # Makes the rename outlast a power cut, where the system can sync a folder.
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
