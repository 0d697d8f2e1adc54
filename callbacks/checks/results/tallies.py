"""Reads from the user's methods which arrays they add to, and whether those reach a log call.

No formula could be guessed from an array's sum, as it can for a single total.
"""

import ast
import re
from collections.abc import Callable, Iterator
from typing import Any

from lit_guide.callbacks._guard.methods import definition_of, own_methods
from lit_guide.callbacks._support.searching import per_class
from lit_guide.callbacks.checks.results.score_keepers import LOG_METHODS, holder_and_attribute

_ADDERS = ("add_", "index_add_", "scatter_add_")
_MATHEMATICS = ("torch", "np", "numpy", "math")
_MOST_CALLS = 2


def reaches_a_log(path: str, users: list[Any], stage: str) -> bool:
    """Whether a hook of the stage, "validation" or "test", logs what is made from this array."""
    # Of a method that is overridden, the subclass's counts.
    by_user = ({m.__name__: m for m in reversed(own_methods(type(user)))} for user in users)
    found = (definition_of(method) for methods in by_user for method in methods.values())
    definitions = [definition for definition in found if definition is not None]
    helper_path, attribute = holder_and_attribute(path)
    names, holders = {attribute}, {"", *re.findall(r"\w+", helper_path)}
    scorers = [one for one in definitions if re.match(f"on_{stage}_|{stage}_step", one.name)]
    for _ in range(_MOST_CALLS):
        names |= {one.name for one in definitions if _gives(one, names, holders, _is_return)}
        called = {getattr(node, "attr", None) for one in scorers for node in ast.walk(one)}
        scorers = [one for one in definitions if one in scorers or one.name in called]
    return any(_gives(definition, names, holders, _is_log) for definition in scorers)


@per_class
def added_to(kind: type) -> frozenset[str]:
    """The names of the attributes that this class's methods add to."""
    definitions = filter(None, map(definition_of, own_methods(kind)))
    sums = (target for definition in definitions for target in _sums_in(definition))
    return frozenset(name for target in sums if (name := _attribute_of(target)))


def _sums_in(definition: ast.AST) -> Iterator[ast.expr]:
    for node in ast.walk(definition):
        match node:
            case ast.AugAssign(target=target, op=ast.Add()):
                yield target
            case ast.Assign(targets=[target], value=ast.BinOp(left, ast.Add(), right)):
                if ast.unparse(target) in (ast.unparse(left), ast.unparse(right)):
                    yield target
            case ast.Call(func=ast.Attribute(value=target, attr=name), args=arguments):
                if name in _ADDERS:
                    yield target
                elif ast.unparse(node.func).endswith("add.at"):
                    yield from arguments[:1]


def _attribute_of(target: ast.expr) -> str:
    while isinstance(target, ast.Subscript):
        target = target.value
    return target.attr if isinstance(target, ast.Attribute) else ""


def _gives(
    definition: ast.AST, names: set[str], holders: set[str], is_exit: Callable[[ast.AST], bool]
) -> bool:
    """Whether something that is made from these holders' attributes leaves the method this way."""
    made: set[str] = set()

    def is_made_from_them(node: ast.AST) -> bool:
        return any(
            part.attr in names and _attribute_of(part.value) in holders
            if isinstance(part, ast.Attribute)
            else getattr(part, "id", None) in made
            for part in ast.walk(node)
        )

    for node in sorted(ast.walk(definition), key=lambda node: getattr(node, "lineno", 0)):
        match node:
            case ast.Assign(targets=[target, *_], value=value) | ast.For(target=target, iter=value):
                if is_made_from_them(value):
                    made |= _variables_set_by(target)
            case _ if is_exit(node) and is_made_from_them(node):
                return True
    return False


def _is_return(node: ast.AST) -> bool:
    return isinstance(node, ast.Return)


def _is_log(node: ast.AST) -> bool:
    match node:
        # A tensor's own log() has no arguments.
        case ast.Call(func=ast.Attribute(value=owner, attr=name)) if node.args or node.keywords:
            return name in LOG_METHODS and ast.unparse(owner) not in _MATHEMATICS
    return False


def _variables_set_by(target: ast.expr) -> set[str]:
    match target:
        case ast.Name(id=name) | ast.Subscript(value=ast.Name(id=name)):
            return {name}
        case ast.Tuple(elts=parts):
            return {name for part in parts for name in _variables_set_by(part)}
    return set()
