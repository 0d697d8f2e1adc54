"""Reads the user's methods without running them."""

import ast
import inspect
import textwrap
from collections.abc import Sequence
from types import FunctionType
from typing import Any

from lit_guide.callbacks._guard.attributes import own_bases


def own_methods(owner: Any) -> list[FunctionType]:
    members = (member for kind in own_bases(type(owner)) for member in vars(kind).values())
    return [member for member in members if inspect.isfunction(member)]


def definition_of(method: FunctionType) -> ast.FunctionDef | None:
    """None without the source, as in a shell."""
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(method)))
    except (OSError, SyntaxError, TypeError):
        return None
    definition = tree.body[0] if tree.body else None
    return definition if isinstance(definition, ast.FunctionDef) else None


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
