"""Keeps a finished job on several CPU processes from aborting as Python shuts down."""

import atexit
import time

from torch import distributed

_GRACE_SECONDS = 0.2


def spare_gloo_at_exit() -> None:
    """May be called any number of times."""
    atexit.unregister(_let_workers_finish)
    atexit.register(_let_workers_finish)


def _let_workers_finish() -> None:
    # A thread of gloo frees a collective's tensors after the call has returned, and aborts the
    # process if Python is shutting down by then. It can't be joined: `destroy_process_group`
    # leaves it running while DDP holds the group.
    has_group = distributed.is_available() and distributed.is_initialized()
    if has_group and "gloo" in distributed.get_backend_config():
        time.sleep(_GRACE_SECONDS)
