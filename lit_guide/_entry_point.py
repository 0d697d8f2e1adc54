"""Called by Lightning for every Trainer on the machine, so it imports nothing until it must."""

import os
import sys
from typing import Any


def callbacks() -> list[Any]:
    """A guard that never raises if LIT_GUIDE=1 and the Trainer has none. Otherwise nothing."""
    if os.environ.get("LIT_GUIDE") != "1":
        return []
    try:
        from lit_guide.callbacks import Guard

        if any(isinstance(callback, Guard) for callback in _callbacks_so_far()):
            return []
        guard = Guard(raise_on=None)
    except Exception as error:
        print(f"LIT_GUIDE=1 is ignored, as the guard failed to load: {error!r}", file=sys.stderr)
        return []
    guard._gives_way = True
    return [guard]


def _callbacks_so_far() -> list[Any]:
    """Lightning passes a factory nothing, so this looks for the Trainer that is being built.

    Should it find none, a second guard still steps aside when the run starts.
    """
    frame = sys._getframe().f_back
    while frame is not None and frame.f_code.co_name != "on_trainer_init":
        frame = frame.f_back
    trainer = getattr(frame and frame.f_locals.get("self"), "trainer", None)
    return getattr(trainer, "callbacks", [])
