"""Reads from a hook's bytecode, which needs no source, whether it takes all of a list."""

import dis
import inspect
import re
from collections.abc import Callable, Iterator
from typing import Any

from lit_guide.callbacks._guard.container_sizes import is_slicing

_EDITS = ("clear", "append", "extend", "pop")
_PATH_STEPS = re.compile(r"\[[^\[\]]*\]|\.\w+")


def logs_and_reads_whole(kind: type, hook: str, attribute: str, inner: str) -> bool:
    """The list is the attribute itself, or lies inside it at a path such as "['val'].losses"."""
    steps = list(_instructions(kind, getattr(kind, hook), depth=2))
    logs = any(step.argval in ("log", "log_dict") for step in steps)
    return logs and _any_load_takes_all(steps, "LOAD_ATTR", attribute, inner)


def _any_load_takes_all(steps: list[dis.Instruction], load: str, name: str, inner: str) -> bool:
    return any(
        step.opname.startswith(load)
        and step.argval == name
        and steps[index - 2].argval != "len"
        and _takes_all(steps[index + 1 :], inner)
        for index, step in enumerate(steps)
    )


def _instructions(kind: type, method: Callable[..., Any], depth: int) -> Iterator[dis.Instruction]:
    """Those of a method, and of the user's other methods that it names."""
    steps = list(dis.get_instructions(inspect.unwrap(method)))
    yield from steps
    for name in {step.argval for step in steps if step.opname in ("LOAD_ATTR", "LOAD_METHOD")}:
        helper = inspect.getattr_static(kind, name, None)
        if depth and inspect.isfunction(helper) and helper.__module__ == method.__module__:
            yield from _instructions(kind, helper, depth - 1)


def _takes_all(steps: list[dis.Instruction], inner: str) -> bool:
    """Whether the steps after the attribute's load do more than test, edit or slice the list."""
    for part in _PATH_STEPS.findall(inner):
        first = steps[0]
        if first.opname == "LOAD_ATTR" and part == f".{first.argval}":
            steps = steps[1:]
        elif part[0] == "[" and any(map(_is_subscript, steps[1:2])):
            if first.opname == "LOAD_CONST" and part != f"[{first.argval!r}]":
                return False
            steps = steps[2:]
    following = steps[0]
    if following.opname == "STORE_FAST":
        return _any_load_takes_all(steps[1:], "LOAD_FAST", following.argval, inner)
    is_edited = following.opname.startswith("LOAD_") and following.argval in _EDITS
    is_tested = following.opname.startswith(("TO_BOOL", "UNARY_NOT", "POP_JUMP"))
    if is_edited or is_tested:
        return False
    line = steps[:7]
    end = next((i for i, step in enumerate(line) if step.opname.startswith("STORE")), len(line))
    is_indexed = line and line[0].opname == "LOAD_CONST" and isinstance(line[0].argval, int)
    return not (any(map(is_slicing, line[:end])) or is_indexed)


def _is_subscript(step: dis.Instruction) -> bool:
    # Since Python 3.14 it is one of the binary operators.
    return step.opname == "BINARY_SUBSCR" or (step.opname, step.argrepr) == ("BINARY_OP", "[]")
