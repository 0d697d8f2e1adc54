"""Printing beside a progress bar."""

import sys

from lightning.pytorch import Trainer
from tqdm import tqdm


def say(trainer: Trainer, text: str) -> None:
    """Prints plain text once per run, above whichever progress bar is showing."""
    if not trainer.is_global_zero:
        return
    # A narrow encoding, such as a redirected Windows console, must not end a run.
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    # tqdm lifts its own bars first. Rich's bar captures sys.stdout and does the same.
    tqdm.write(text.encode(encoding, errors="replace").decode(encoding), file=sys.stdout)
    sys.stdout.flush()


def counted(number: int, noun: str) -> str:
    """Returns "1 layer" or "2 layers"."""
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"


def shortlist(names: list[str], most: int = 3) -> str:
    """Joins the first few names, and counts the rest."""
    shown = ", ".join(names[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most} more"
