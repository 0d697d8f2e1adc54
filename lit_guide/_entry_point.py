"""Called by Lightning for every Trainer on the machine, so it imports nothing until it must."""

import os
from typing import Any


def callbacks() -> list[Any]:
    """A guard that never raises if LIT_GUIDE=1, and otherwise nothing."""
    if os.environ.get("LIT_GUIDE") != "1":
        return []
    from lit_guide.callbacks import Guard

    return [Guard(raise_on=None)]
