"""Wrapping one object's method, and taking the wrapper off when a run ends."""

from collections.abc import Callable
from typing import Any


class Tap:
    """Shows each call of a method before it runs. In a copy of the owner, it is gone."""

    def __init__(self, owner: object, name: str, show: Callable[..., Any]) -> None:
        self._owner, self._name, self._show = owner, name, show
        self.__wrapped__ = getattr(owner, name)
        setattr(owner, name, self)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._show(*args, **kwargs)
        return self.__wrapped__(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self._owner, self._name)

    def remove(self) -> None:
        restore(self._owner, self._name, self)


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
