"""Finding the user's line behind a module call or an operation."""

import dis
import os
import sys
from dataclasses import dataclass
from types import CodeType, FrameType

FRAMEWORK = ("lightning.", "pytorch_lightning.", "lit_guide.")
_LIBRARIES = (*FRAMEWORK, "torch.", "contextlib")


@dataclass(frozen=True)
class CallSite:
    """The line that started a forward pass."""

    text: str
    discards_result: bool


def find_call_site() -> CallSite | None:
    """Returns the user's frame just outside the outermost module call on the stack."""
    caller: FrameType | None = None
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        if module.endswith(("trainer.call", "strategies.strategy")):
            break
        if module == "torch.nn.modules.module":
            caller = None
        elif caller is None and not module.startswith(_LIBRARIES):
            caller = frame
        frame = frame.f_back
    if caller is None:
        return None
    code = caller.f_code
    following = next((i for i in dis.get_instructions(code) if i.offset > caller.f_lasti), None)
    return CallSite(
        text=_describe(caller),
        discards_result=following is not None and _discards(following),
    )


def calling_line() -> str:
    """The innermost line on the stack outside torch, Lightning and the guard."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and f"{frame.f_globals.get('__name__', '')}.".startswith(_LIBRARIES):
        frame = frame.f_back
    return "an unknown line" if frame is None else _describe(frame)


def describe_line(code: CodeType, line: int) -> str:
    """Returns "model.py:12, in forward", or in a notebook "cell In[3], line 12, in forward"."""
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    # A cell's file name is a hash that its user never sees. IPython's tracebacks ask the same way.
    name_cell = getattr(getattr(shell, "compile", None), "format_code_name", lambda _: None)
    if cell := name_cell(code.co_filename):
        return f"cell {cell[1]}, line {line}, in {code.co_name}"
    return f"{os.path.basename(code.co_filename)}:{line}, in {code.co_name}"


def _describe(frame: FrameType) -> str:
    return describe_line(frame.f_code, frame.f_lineno)


def _discards(instruction: dis.Instruction) -> bool:
    stores = instruction.opname.startswith("STORE_")
    return instruction.opname == "POP_TOP" or (stores and instruction.argval == "_")
