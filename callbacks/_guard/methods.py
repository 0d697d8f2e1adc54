"""Reads the user's methods without running them."""

import ast
import inspect
import textwrap
from types import FunctionType

from lit_guide.callbacks._guard.attributes import own_bases


def own_methods(kind: type) -> list[FunctionType]:
    members = (member for base in own_bases(kind) for member in vars(base).values())
    functions = (member.fget if type(member) is property else member for member in members)
    unwrapped = (inspect.unwrap(one) for one in functions if inspect.isfunction(one))
    return [function for function in unwrapped if inspect.isfunction(function)]


def definition_of(method: FunctionType) -> ast.FunctionDef | None:
    """None without the source, as in a shell."""
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(method)))
    except (OSError, SyntaxError, TypeError):
        return None
    definition = tree.body[0] if tree.body else None
    return definition if isinstance(definition, ast.FunctionDef) else None
