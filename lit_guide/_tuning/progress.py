"""Shows what is being measured, and how much of the budget has gone."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.live import Live
from rich.text import Text


@contextmanager
def progress(started: float, budget_seconds: float) -> Iterator[Callable[[str], None]]:
    """Yields a function that names the current task: one live line, or a line each in a log."""
    task = "starting"

    def line() -> str:
        return f"[{time.monotonic() - started:3.0f} of {budget_seconds:g} s] {task}"

    def announce(text: str) -> None:
        nonlocal task
        task = text
        if not console.is_terminal:
            print(line(), file=sys.stderr, flush=True)

    console = Console(stderr=True)
    if not console.is_terminal:
        yield announce
        return
    # Rarely, because drawing takes time from the trials.
    live = Live(
        console=console, get_renderable=lambda: Text(line()), refresh_per_second=1, transient=True
    )
    with live:
        yield announce
