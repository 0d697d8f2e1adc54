"""Printing beside a progress bar."""

import sys
from typing import Any, TextIO

from lightning.pytorch import Trainer
from tqdm import tqdm


def say(trainer: Trainer, text: str) -> None:
    """Prints plain text once per run, above whichever progress bar is showing."""
    if not trainer.is_global_zero:
        return
    stream = _stdout()
    lines = encodable(f"{text}\n", stream)
    # tqdm lifts its own bars first. Rich's bar captures sys.stdout and does the same, but in a
    # notebook it recurses without end on a write that stops in mid-line.
    tqdm.write(lines, file=stream, end="")
    stream.flush()


def encodable(text: str, stream: TextIO) -> str:
    """A narrow encoding, such as a redirected Windows console's, must not end a run."""
    encoding = getattr(stream, "encoding", None) or "utf-8"
    return text.encode(encoding, errors="replace").decode(encoding)


def _stdout() -> TextIO:
    """In a notebook, Rich's bar would fold our lines and put each print in a box of its own."""
    captured: Any = getattr(sys.stdout, "rich_proxied_file", None)
    return captured if type(captured).__module__.startswith("ipykernel.") else sys.stdout


def counted(number: int, noun: str) -> str:
    """Returns "1 layer" or "2 layers"."""
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"


def shortlist(names: list[str], most: int = 3) -> str:
    """Joins the first few names, and counts the rest."""
    shown = ", ".join(names[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most} more"
