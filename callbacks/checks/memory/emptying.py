"""Which attributes the code will empty or cap. A run that is still young can't show that."""

import ast
import dis
import inspect
import re
from collections import OrderedDict, deque
from collections.abc import Iterator
from itertools import pairwise
from types import CodeType, FunctionType
from typing import Any

from lit_guide.callbacks._guard.attributes import helpers_of
from lit_guide.callbacks._guard.methods import (
    definition_of,
    name_of_self,
    number_named,
    own_methods,
)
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


def is_below_its_capacity(run: Run, path: str) -> bool:
    """Whether a method makes room in the container at a length that it has yet to pass."""
    name = path.rpartition(".")[2].partition("[")[0]
    for owner in (run.module, *(one for _, one in (*helpers_of(run.trainer), *kept_values(run)))):
        held = inspect.getattr_static(owner, name, None)
        if type(held) in (list, dict, deque, OrderedDict) and any(
            len(held) <= _capacity(owner, method, name) for method in own_methods(owner)
        ):
            return True
    return False


def _capacity(owner: Any, method: FunctionType, name: str) -> float:
    """What the method compares the length with, if it also drops or overwrites entries."""
    if (definition := definition_of(method)) is None:
        return -1
    bounds: list[float] = [-1]
    makes_room, container = False, f"{name_of_self(method)}.{name}"
    for node in ast.walk(definition):
        match node:
            case ast.Compare(left=left, comparators=[right]):
                for length, bound in ((left, right), (right, left)):
                    if ast.unparse(length) == f"len({container})":
                        bounds.append(_number_in(bound, owner, method) or -1)
            case ast.Subscript(value=value, ctx=ast.Store() | ast.Del()):
                makes_room |= ast.unparse(value) == container
            case ast.Attribute(value=value, attr=attribute) if attribute in _REMOVERS:
                makes_room |= ast.unparse(value) == container
    return max(bounds) if makes_room else -1


def _number_in(node: ast.expr, owner: Any, method: FunctionType) -> float | None:
    if isinstance(node, ast.Constant):
        return node.value if isinstance(node.value, int | float) else None
    return number_named(ast.unparse(node).split("."), owner, method)


def _emptied_by(code: CodeType) -> Iterator[str]:
    uses = [one for one in dis.get_instructions(code) if one.opcode in dis.hasname]
    yield from (use.argval for use in uses if use.opname == "STORE_ATTR")
    yield from (use.argval for use, then in pairwise(uses) if then.argval in ("clear", "reset"))
