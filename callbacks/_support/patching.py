"""Changes to Lightning's classes and objects that last for one run."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

NAMESPACES = ("lightning.pytorch", "pytorch_lightning")


def replace(undo: ExitStack, owner: Any, name: str, value: Any) -> None:
    if name in vars(owner):
        undo.callback(setattr, owner, name, vars(owner)[name])
    else:
        undo.callback(delattr, owner, name)
    setattr(owner, name, value)


def wrap(undo: ExitStack, owner: Any, name: str, around: Callable[..., Any]) -> None:
    """Sends calls to `around(original, ...)`. The signature stays, as LightningCLI reads it."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    replace(undo, owner, name, wrapper)
