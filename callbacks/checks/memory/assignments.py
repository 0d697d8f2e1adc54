"""How the code that sets an attribute chooses the tensor's device.

On a CPU, a tensor that was put on the model's device looks like one that wasn't. Outside a traced
step, only the code can tell them apart.
"""

import dis
import inspect
from collections.abc import Iterable
from types import CodeType, FunctionType
from typing import Any

from lit_guide.callbacks._guard.attributes import own_classes, with_nested

_MOVES = frozenset({"device", "root_device", "to", "cuda", "type_as", "_apply"})
_FILLS = frozenset({"append", "extend", "setdefault", "update"})
_FACTORIES = frozenset(
    {"tensor", "zeros", "ones", "full", "eye", "arange", "linspace", "rand", "randn", "from_numpy"}
)


def names_where_set(attribute: str, is_container: bool, objects: Iterable[Any]) -> set[str]:
    """Every name in the objects' methods that may set the attribute after construction."""
    names: set[str] = set()
    for kind in own_classes(objects):
        for name, member in vars(kind).items():
            if type(member) is not FunctionType or name == "__init__":
                continue
            codes = list(with_nested(getattr(inspect.unwrap(member), "__code__", member.__code__)))
            used = {name, *(word for code in codes for word in _words(code))}
            if attribute in used and _may_set(name, codes, attribute, is_container):
                names |= used
    return names


def chooses_device(names: set[str]) -> bool:
    return any(n in _MOVES or n.endswith("_like") or n.startswith("new_") for n in names)


def creates_tensor(names: set[str]) -> bool:
    return not _FACTORIES.isdisjoint(names)


def _may_set(method: str, codes: list[CodeType], attribute: str, is_container: bool) -> bool:
    if method.startswith("on_") or method in ("setup", "to", "_apply"):
        return True
    return any(
        (instruction.opname == "STORE_ATTR" and instruction.argval == attribute)
        or (is_container and instruction.opname == "STORE_SUBSCR")
        or (is_container and instruction.opcode in dis.hasname and instruction.argval in _FILLS)
        for code in codes
        for instruction in dis.get_instructions(code)
    )


def _words(code: CodeType) -> tuple[str, ...]:
    return (*code.co_names, *code.co_varnames, *code.co_freevars)
