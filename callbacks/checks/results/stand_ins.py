"""Taking a wrapper off one object's method when a run ends."""

from collections.abc import Callable
from typing import Any


def restore(owner: object, name: str, stand_in: Any) -> None:
    """Takes a wrapper off. Two guards may have wrapped the same method, and end in any order."""
    stand_in.is_withdrawn = True
    method: Callable[..., Any] = getattr(owner, name)
    while getattr(method, "is_withdrawn", False):
        method = method.__wrapped__  # type: ignore[attr-defined]
    if getattr(method, "__self__", None) is owner and method.__name__ == name:
        vars(owner).pop(name, None)
    else:
        vars(owner)[name] = method
