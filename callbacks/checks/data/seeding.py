"""Reads from a dataset's bytecode which global generators it seeds, where it can't be run."""

import dis
from collections.abc import Iterator
from types import CodeType

from lit_guide.callbacks._guard.attributes import with_nested
from lit_guide.callbacks.checks.data.rehearsal import NUMPY, PYTHON, TORCH

_SEEDED = {
    "seed_everything": (TORCH, NUMPY, PYTHON),
    "manual_seed": (TORCH,),
    "seed": (NUMPY, PYTHON),
}


def seeded_for_each_sample(functions: list[CodeType]) -> set[str]:
    """A stream that seeds before its loop does so for each epoch, which doesn't count."""
    codes = [code for function in functions for code in with_nested(function)]
    openings = [code for code in codes if code.co_name == "__iter__"]
    run_once = {"__iter__", *(step.argval for code in openings for step in _outside_loops(code))}
    seeded: set[str] = set()
    for code in codes:
        once = {step.offset for step in _outside_loops(code)} if code.co_name in run_once else ()
        for step in _outer_names(code):
            if step.offset not in once:
                seeded.update(_SEEDED.get(step.argval, ()))
    return seeded


def _outside_loops(code: CodeType) -> list[dis.Instruction]:
    """The instructions there that use a name."""
    steps = list(dis.get_instructions(code))
    loops = [range(step.argval, step.offset) for step in steps if "BACKWARD" in step.opname]
    named = (step for step in steps if isinstance(step.argval, str))
    return [step for step in named if not any(step.offset in loop for loop in loops)]


def _outer_names(code: CodeType) -> Iterator[dis.Instruction]:
    """The parts of names like `np.random.seed`, and not of `self.seed` or `Random().seed`."""
    steps = list(dis.get_instructions(code))
    imports = any(step.opname == "IMPORT_NAME" for step in steps)
    is_outer = False
    for step in steps:
        if step.opname not in ("LOAD_ATTR", "LOAD_METHOD", "EXTENDED_ARG"):
            is_outer = step.opname in ("LOAD_GLOBAL", "LOAD_DEREF") or (
                # A function's own import may have any name.
                imports and step.opname.startswith("LOAD_FAST")
            )
        if is_outer:
            yield step
