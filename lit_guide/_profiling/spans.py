"""Named stretches of time in torch.profiler's trace."""

import re
from contextlib import ExitStack

from torch.profiler import record_function

STEP = "training step"


def printable(text: str) -> str:
    """The trace's writer copies names into JSON without escaping them."""
    return re.sub(r'["\\\x00-\x1f]', "_", text)


def open_span(name: str) -> ExitStack:
    """Starts a span, which ends when the result is closed."""
    span = ExitStack()
    span.enter_context(record_function(printable(name)))
    return span
