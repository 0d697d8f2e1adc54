"""Which attributes the code empties between epochs. A long first epoch can't show that yet."""

import dis
import inspect
import re
from collections.abc import Iterator
from itertools import pairwise
from types import CodeType
from typing import Any

_HOOKS = ("on_train_epoch_start", "on_train_epoch_end", "on_validation_epoch_end")


def is_emptied_between_epochs(trainer: Any, path: str) -> bool:
    """Whether an epoch's hook assigns, clears or resets one of the attributes along the path."""
    names = set(re.findall(r"\w+", path))
    owners = (trainer.lightning_module, *trainer.callbacks)
    hooks = (inspect.unwrap(getattr(type(owner), hook)) for owner in owners for hook in _HOOKS)
    return any(
        not names.isdisjoint(_emptied_by(hook.__code__))
        for hook in hooks
        if inspect.isfunction(hook)
    )


def _emptied_by(code: CodeType) -> Iterator[str]:
    uses = [one for one in dis.get_instructions(code) if one.opcode in dis.hasname]
    yield from (use.argval for use in uses if use.opname == "STORE_ATTR")
    yield from (use.argval for use, then in pairwise(uses) if then.argval in ("clear", "reset"))
