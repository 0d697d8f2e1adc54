"""Reads the user's methods without running them."""

import ast
import inspect
from types import FunctionType
from typing import Any

from lit_guide.callbacks._guard.attributes import own_bases
from lit_guide.callbacks._support.searching import entries_of


def own_methods(kind: type) -> list[FunctionType]:
    members = (member for base in own_bases(kind) for member in vars(base).values())
    functions = (member.fget if type(member) is property else member for member in members)
    unwrapped = (inspect.unwrap(one) for one in functions if inspect.isfunction(one))
    # A decorator without `functools.wraps` keeps the method only in its closure.
    found = (part for one in unwrapped for part in (one, *(v for _, v in entries_of(one, 8))))
    return [function for function in found if inspect.isfunction(function)]


def definition_of(method: FunctionType) -> ast.FunctionDef | None:
    """None without the source, as in a shell."""
    try:
        source = inspect.getsource(method)
        # A comment or a string may begin further left than the method, so it can't be dedented.
        is_indented = source[:1].isspace()
        tree: Any = ast.parse(f"if 1:\n{source}").body[0] if is_indented else ast.parse(source)
    except (OSError, SyntaxError, TypeError):
        return None
    definition = tree.body[0] if tree.body else None
    # If the file was edited since its import, another method may stand on that line.
    is_it = isinstance(definition, ast.FunctionDef) and definition.name == method.__code__.co_name
    return definition if is_it else None
