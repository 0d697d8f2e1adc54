"""Reads the names that a function uses from its bytecode."""

import dis
import sys
from functools import lru_cache
from itertools import accumulate
from types import CodeType, ModuleType
from typing import NamedTuple

from lit_guide.callbacks._guard.attributes import with_nested

_IMPORTS_BY_NAME = frozenset({"import_module", "__import__", "modules"})


class CodeNames(NamedTuple):
    """Those of a function and of the functions inside it."""

    attributes: set[str]
    globals: set[str]
    imports: set[str]


@lru_cache(maxsize=4096)
def names_in(code: CodeType) -> CodeNames:
    """Strings count as attributes, since they may go to `getattr`."""
    names = CodeNames(set(), set(), set())
    for part in with_nested(code):
        for step in dis.get_instructions(part):
            if step.opname.endswith("_GLOBAL"):
                names.globals.add(step.argval)
            elif step.opname == "IMPORT_NAME":
                names.imports.add(step.argval)
            elif step.opcode in dis.hasname:
                names.attributes.add(step.argval)
        for constant in part.co_consts:
            # A loop over several names has them in one tuple.
            strings = constant if type(constant) in (tuple, frozenset) else [constant]
            names.attributes.update(string for string in strings if type(string) is str)
    return names


def imported_modules(used: CodeNames, package: str) -> list[ModuleType | None]:
    """What a function imports for itself, by a full name or from a package that it lies in."""
    imports = used.imports
    if _IMPORTS_BY_NAME & (used.attributes | used.globals):
        imports = imports | used.attributes
    parents = accumulate(package.split("."), "{}.{}".format)
    relative = (f"{parent}.{name}".rstrip(".") for parent in parents for name in imports)
    tops = (name.partition(".")[0] for name in imports)
    return [sys.modules.get(name) for name in (*imports, *tops, *relative)]
