"""Which attributes the code will empty or cap. A run that is still young can't show that."""

import ast
import dis
import inspect
import re
import textwrap
from collections.abc import Iterator
from itertools import pairwise
from types import CodeType, FunctionType
from typing import Any

from lit_guide.callbacks._guard.attributes import helpers_of, own_classes
from lit_guide.callbacks._guard.run import Run
from lit_guide.callbacks.checks.results.score_keepers import kept_values

_HOOKS = ("on_train_epoch_start", "on_train_epoch_end", "on_validation_epoch_end")
_REMOVERS = ("pop", "popleft", "popitem")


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


def has_a_capacity(run: Run, path: str) -> bool:
    """Whether a method compares the container's length, and drops or overwrites its entries."""
    name = path.rpartition(".")[2].partition("[")[0]
    owners = [run.module, *(owner for _, owner in (*helpers_of(run.trainer), *kept_values(run)))]
    members = (member for kind in own_classes(owners) for member in vars(kind).values())
    methods = (inspect.unwrap(member) for member in members if inspect.isfunction(member))
    return any(
        name in method.__code__.co_names and _caps(method, name)
        for method in methods
        if inspect.isfunction(method)
    )


def _caps(method: FunctionType, name: str) -> bool:
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(method)))
    except (OSError, SyntaxError):
        return False

    def is_it(node: ast.AST) -> bool:
        return isinstance(node, ast.Attribute) and node.attr == name

    is_measured = makes_room = False
    for node in ast.walk(tree):
        match node:
            case ast.Compare(left=left, comparators=[right]):
                for side in (left, right):
                    match side:
                        case ast.Call(func=ast.Name(id="len"), args=[value]):
                            is_measured |= is_it(value)
            case ast.Subscript(value=value, ctx=ast.Store() | ast.Del()):
                makes_room |= is_it(value)
            case ast.Attribute(value=value, attr=attribute) if attribute in _REMOVERS:
                makes_room |= is_it(value)
    return is_measured and makes_room


def _emptied_by(code: CodeType) -> Iterator[str]:
    uses = [one for one in dis.get_instructions(code) if one.opcode in dis.hasname]
    yield from (use.argval for use in uses if use.opname == "STORE_ATTR")
    yield from (use.argval for use, then in pairwise(uses) if then.argval in ("clear", "reset"))
