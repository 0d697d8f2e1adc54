"""Reads from a function's bytecode which names a failing line computes with."""

import dis
import re
from itertools import takewhile
from types import CodeType, TracebackType

_DEVICE = re.compile(r"dev|cuda|mps|gpu", re.IGNORECASE)
# What these give is on another device than their tensor, or on none.
_LEAVE_THE_DEVICE = frozenset(
    {"cuda", "type_as", "shape", "size", "ndim", "numel", "dtype", "tolist"}
)

_Steps = list[dis.Instruction]


def failing_words(entry: TracebackType) -> list[str]:
    """The names, keys and indices that were read on the lines of the expression that failed."""
    steps = [s for s in dis.get_instructions(entry.tb_frame.f_code) if s.offset <= entry.tb_lasti]
    # The frame that Cython makes up has no instructions.
    span = steps[-1].positions if steps else None
    first = (span and span.lineno) or entry.tb_lineno
    last = (span and span.end_lineno) or first
    return _words([s for s in steps if s.positions and first <= (s.positions.lineno or 0) <= last])


def words_behind(variable: str, code: CodeType) -> set[str]:
    """Those of the statements that set a variable, and in turn of the variables that they read."""
    sources: dict[str, list[str]] = {}
    statement: _Steps = []
    words: list[str] = []
    for step in dis.get_instructions(code):
        if is_end := step.opname.startswith(("STORE_", "POP_TOP")):
            # Unpacking stores several names in a row.
            words, statement = _words(statement) if statement else words, []
            # Newer Pythons join a store with the next store or load.
            stores = step.opname.count("STORE_FAST") + (step.opname == "STORE_DEREF")
            for name in _arguments(step)[:stores]:
                sources.setdefault(name, []).extend(words)
        if "LOAD" in step.opname or not is_end:
            statement.append(step)
    found, waiting = set(), [variable]
    while waiting:
        words = sources.pop(waiting.pop(), [])
        found.update(words)
        waiting += words
    return found


def _words(steps: _Steps) -> list[str]:
    """Leaves out a tensor that is moved there, or of which only a shape or a number is taken."""
    read: _Steps = []
    for index, step in enumerate(steps):
        is_attribute = step.opname in ("LOAD_ATTR", "LOAD_METHOD")
        if (is_attribute and _leaves_the_device(steps[index:])) or _calls_len(step, read):
            read = [earlier for earlier in read if not _encloses(step, earlier)]
        elif "LOAD" in step.opname:
            read.append(step)
    return list(dict.fromkeys(word for step in read for word in _arguments(step)))


def _leaves_the_device(steps: _Steps) -> bool:
    attribute, *later = steps
    if attribute.argval != "to":
        return attribute.argval in _LEAVE_THE_DEVICE
    # It may change only the dtype. Its arguments end at the call, which encloses it.
    arguments = takewhile(lambda step: not _encloses(step, attribute), later)
    return any(_DEVICE.search(word) for step in arguments for word in _arguments(step))


def _calls_len(step: dis.Instruction, read: _Steps) -> bool:
    starts = (_place(earlier)[0] for earlier in read if earlier.argval == "len")
    return step.opname == "CALL" and _place(step)[0] in starts


def _encloses(outer: dis.Instruction, inner: dis.Instruction) -> bool:
    """In the source. An attribute's place there includes the expression before its dot."""
    (start, end), (inner_start, inner_end) = _place(outer), _place(inner)
    return start <= inner_start < inner_end <= end


def _place(step: dis.Instruction) -> tuple[tuple[int, int], tuple[int, int]]:
    line, end_line, column, end_column = (number or 0 for number in step.positions or (0,) * 4)
    return (line, column), (end_line, end_column)


def _arguments(step: dis.Instruction) -> list[str]:
    # Newer Pythons handle two variables in one instruction.
    values = step.argval if isinstance(step.argval, tuple) else (step.argval,)
    return [str(value) for value in values if isinstance(value, str | int)]
