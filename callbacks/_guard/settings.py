"""Looks up a number that a method refers to by name, without running the user's code."""

import inspect
from collections.abc import Sequence
from typing import Any


def name_of_self(method: Any) -> str:
    return next(iter(inspect.signature(method).parameters), "self")


def number_named(names: Sequence[str], owner: Any, method: Any) -> float | None:
    """The value of a global, or of a chain such as `self.hparams.capacity`, if it is a number."""
    is_own = names[0] == name_of_self(method)
    namespace = getattr(inspect.unwrap(method), "__globals__", {})
    value: Any = owner if is_own else namespace.get(names[0])
    for name in names[1:]:
        if issubclass(type(value), dict):
            value = dict.get(value, name)
        else:
            value = inspect.getattr_static(value, "_hparams" if name == "hparams" else name, None)
    return value if type(value) in (int, float) else None
