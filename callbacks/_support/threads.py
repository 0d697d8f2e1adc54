"""Tells the Trainer's thread from the others, whose calls torch's global hooks also show."""

import sys
from collections.abc import Iterator
from threading import get_ident
from traceback import walk_stack
from types import FrameType

import torch


def runs_on(thread: int) -> bool:
    """A backward pass counts as the thread's work, since on a GPU it has threads of its own."""
    return get_ident() == thread or torch._C._current_graph_task_id() != -1


def frames_of_other_threads() -> Iterator[FrameType]:
    for thread, innermost in sys._current_frames().items():
        if thread != get_ident():
            yield from (frame for frame, _ in walk_stack(innermost))
