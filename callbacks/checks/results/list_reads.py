"""Reads from a hook's bytecode, which needs no source, whether it takes all of a list."""

import dis
import inspect
import re
from collections.abc import Callable, Iterator
from typing import Any

from lit_guide.callbacks._guard.attributes import with_nested
from lit_guide.callbacks._guard.container_sizes import is_slicing
from lit_guide.callbacks.checks.results.score_keepers import (
    LOG_METHODS,
    first_attribute,
    holder_and_attribute,
)

_EDITS = ("clear", "append", "extend", "pop")
_KEYS = re.compile(r"\[[^\[\]]*\]")
_EXPORTS = re.compile(
    r"(save(?!d|_dir|_path)|write_|export|plot)\w*|dumps?|writerows|scatter"
    r"|to_(csv|json|parquet|pickle)"
)
_PLACES = re.compile(r"\w+_(path|dir|file)")
# As in `self.trainer.state.stage`.
_MOST_STEPS_OF_A_KEY = 4


def logs_and_reads_whole(owner: Any, path: str, hook: str, helper: Any) -> bool:
    """Whether the owner's hook logs anything, and takes all of the list for more than an export.

    Args:
        owner: The module or a callback.
        path: From the owner to the list, such as "meter.losses['val']".
        hook: The name of the owner's method.
        helper: The object whose attribute the list is in, or None if that is the owner.
    """
    # Helpers are often scored in a comprehension. An owner's would more likely pick a few items.
    nested = helper is not None
    steps = list(_instructions(type(owner), getattr(type(owner), hook), nested))
    names = _attributes_in(steps)
    if names.isdisjoint(LOG_METHODS) or first_attribute(path) not in names:
        return False
    for method in _methods(type(helper), names) if helper is not None else ():
        steps += _instructions(type(helper), method, nested)
    helper_path, name = holder_and_attribute(path)
    keys = _KEYS.findall(path.removeprefix(helper_path))
    return _any_load_takes_all(steps, "LOAD_ATTR", name, keys)


def _instructions(
    kind: type, method: Callable[..., Any], nested: bool, depth: int = 2
) -> Iterator[dis.Instruction]:
    """Those of a method, and of the user's other methods that it names."""
    code = inspect.unwrap(method).__code__
    parts = with_nested(code) if nested else [code]
    steps = [step for part in parts for step in dis.get_instructions(part)]
    yield from steps
    for named in _methods(kind, _attributes_in(steps)) if depth else ():
        if named.__module__ == method.__module__:
            yield from _instructions(kind, named, nested, depth - 1)


def _attributes_in(steps: list[dis.Instruction]) -> set[str]:
    return {step.argval for step in steps if step.opname in ("LOAD_ATTR", "LOAD_METHOD")}


def _methods(kind: type, names: set[str]) -> list[Callable[..., Any]]:
    members = (inspect.getattr_static(kind, name, None) for name in sorted(names))
    functions = (member.fget if type(member) is property else member for member in members)
    return [function for function in functions if inspect.isfunction(function)]


def _any_load_takes_all(
    steps: list[dis.Instruction], load: str, name: str, keys: list[str]
) -> bool:
    exporting = _exporting_lines(steps, name)
    return any(
        step.opname.startswith(load)
        and step.argval == name
        and not _is_only_counted(steps, index)
        and _line_of(step) not in exporting - {None}
        and _takes_all(steps[index + 1 :], keys)
        for index, step in enumerate(steps)
    )


def _is_only_counted(steps: list[dis.Instruction], index: int) -> bool:
    """Whether this load ends the argument of a `len`, as in `len(self.meter.values)`."""
    while steps[index].opname == "LOAD_ATTR":
        index -= 1
    return steps[index - 1].argval == "len"


def _takes_all(steps: list[dis.Instruction], keys: list[str]) -> bool:
    """Whether the steps after a load do more than test, edit or slice the list under these keys."""
    while keys and (size := _steps_of_a_key(steps)):
        if steps[0].opname == "LOAD_CONST" and keys[0] != f"[{steps[0].argval!r}]":
            return False
        steps, keys = steps[size + 1 :], keys[1:]
    following = steps[0]
    if following.opname == "STORE_FAST":
        return _any_load_takes_all(steps[1:], "LOAD_FAST", following.argval, keys)
    is_edited = following.opname.startswith("LOAD_") and following.argval in _EDITS
    is_tested = following.opname.startswith(("TO_BOOL", "UNARY_NOT", "POP_JUMP"))
    # What the caller takes of a list that is handed over isn't known.
    if is_edited or is_tested or following.opname == "RETURN_VALUE":
        return False
    line = steps[:7]
    end = next((i for i, step in enumerate(line) if step.opname.startswith("STORE")), len(line))
    return not (any(map(is_slicing, line[:end])) or _is_indexed(steps))


def _is_indexed(steps: list[dis.Instruction]) -> bool:
    if steps[0].opname == "LOAD_CONST":
        return isinstance(steps[0].argval, int)
    return steps[0].opname.startswith(("LOAD_FAST", "LOAD_DEREF")) and _steps_of_a_key(steps) > 0


def _steps_of_a_key(steps: list[dis.Instruction]) -> int:
    """How many steps load a key that is then looked up, or 0."""
    for size, step in enumerate(steps[1 : _MOST_STEPS_OF_A_KEY + 1], start=1):
        # Since Python 3.14 a subscript is one of the binary operators.
        if step.opname == "BINARY_SUBSCR" or (step.opname, step.argrepr) == ("BINARY_OP", "[]"):
            return size
        if step.opname not in ("LOAD_ATTR", "UNARY_NEGATIVE"):
            break
    return 0


def _exporting_lines(steps: list[dis.Instruction], list_name: str) -> set[int | None]:
    """Those that name an export, and those that name a place on disk and don't log."""
    named = [step for step in steps if step.opcode in dis.hasname and step.argval != list_name]
    exports = {_line_of(step) for step in named if _EXPORTS.fullmatch(step.argval)}
    places = {_line_of(step) for step in named if _PLACES.fullmatch(step.argval)}
    logs = {_line_of(step) for step in named if step.argval in LOG_METHODS}
    return exports | (places - logs)


def _line_of(step: dis.Instruction) -> int | None:
    return step.positions.lineno if step.positions else None
