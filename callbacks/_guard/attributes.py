"""Lists the places where a run's objects keep values: attributes, class attributes and globals."""

from collections import OrderedDict
from collections.abc import Iterable, Iterator
from itertools import filterfalse
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from lit_guide.callbacks._support.compiled_names import uncompiled
from lit_guide.callbacks._support.searching import (
    SCALARS,
    TORCHS_OWN,
    can_be_opened,
    copy_of_vars,
    has_fields,
    is_library,
    is_of,
)

# A growing `bytes` holds memory.
_PLAIN = SCALARS - {bytes}


class Attribute(NamedTuple):
    """A value, and where it is kept. The owner of a global is None."""

    owner: Any
    owner_path: str
    name: str
    value: Any

    @property
    def path(self) -> str:
        name = "hparams" if self.name == "_hparams" else self.name
        return f"{self.owner_path}.{name}" if self.owner_path else name


def named_parts(root: nn.Module) -> list[tuple[str, nn.Module]]:
    """Like `named_modules`, with the names that they would have had without compiling."""
    return [(uncompiled(name), part) for name, part in root.named_modules()]


def attributes_of(owners: Iterable[tuple[str, Any]]) -> Iterator[Attribute]:
    """What named objects keep, apart from registered layers, parameters and buffers."""
    for path, owner in owners:
        fields = copy_of_vars(owner)
        for name in filterfalse(TORCHS_OWN.__contains__, fields):
            if type(value := fields[name]) not in _PLAIN and _may_hold_something(value):
                yield Attribute(owner, path, name, value)


def class_constants(parts: list[tuple[str, nn.Module]]) -> list[Attribute]:
    """What the modules' classes hold, each under the first module of its class."""
    firsts = {type(part): (path, part) for path, part in reversed(parts)}
    return [
        Attribute(part, path, name, value)
        for kind, (path, part) in firsts.items()
        for name, value in constants_of(kind).items()
    ]


def constants_of(kind: type) -> dict[str, Any]:
    """The tensors and containers that a class holds, or inherits from another of the user's."""
    held = (pair for base in reversed(own_bases(kind)) for pair in vars(base).items())
    return {name: value for name, value in held if is_of(value, (Tensor, list, tuple, dict))}


def held_by(model: nn.Module) -> list[Any]:
    """The buffers and the plain attributes of all its layers."""
    kept = (value for part in model.modules() for value in copy_of_vars(part).values())
    return [*model.buffers(), *kept]


def helpers_of(trainer: Any) -> list[tuple[str, Any]]:
    """The callbacks and the data module, each under the name of its class."""
    helpers = [*trainer.callbacks, trainer.datamodule]
    return [(type(one).__name__, one) for one in helpers if has_fields(type(one))]


def own_classes(objects: Iterable[Any]) -> list[type]:
    kinds = dict.fromkeys(map(type, objects))
    return list(dict.fromkeys(base for kind in kinds for base in own_bases(kind)))


def own_bases(kind: type) -> list[type]:
    """A class and its bases, apart from those of torch, Lightning and Python."""
    return [base for base in kind.__mro__ if not is_library(base.__module__)]


def is_users_namespace(names: dict[str, Any]) -> bool:
    """Whether these globals belong to neither Python nor an installed package."""
    return "-packages" not in str(names.get("__file__")) and not is_library(names.get("__name__"))


class SharedNames:
    """The class attributes of some objects, and the globals that their methods can reach."""

    def __init__(self, objects: Iterable[Any]) -> None:
        self._classes = own_classes(objects)
        near = _namespaces(value for kind in self._classes for value in vars(kind).values())
        imported = _namespaces(value for names in near.values() for value in [*names.values()])
        self._namespaces = list({**near, **imported}.values())

    def __iter__(self) -> Iterator[Attribute]:
        owners = [(kind, kind.__name__, vars(kind)) for kind in self._classes]
        for owner, path, names in (*owners, *((None, "", names) for names in self._namespaces)):
            for name, value in dict(names).items():
                is_code = type(value) is FunctionType and not value.__closure__
                if not is_code and _may_hold_something(value) and not name.startswith("__"):
                    yield Attribute(owner, path, name, value)


def _may_hold_something(value: Any) -> bool:
    kind = type(value)
    if kind is OrderedDict:
        # Every layer has some, for its hooks.
        return bool(value)
    if not can_be_opened(kind):
        return issubclass(kind, (Tensor, np.ndarray, bytes, bytearray))
    return not (kind.__module__ in ("builtins", "collections") and not value)


def _namespaces(values: Iterable[Any]) -> dict[int, dict[str, Any]]:
    """The globals of those functions and Python modules that aren't from an installed package."""
    found = {}
    for value in values:
        if type(value) in (FunctionType, ModuleType):
            names = value.__globals__ if type(value) is FunctionType else vars(value)
            if is_users_namespace(names):
                found[id(names)] = names
    return found


def with_nested(code: CodeType) -> Iterator[CodeType]:
    """A function's code, and that of its inner functions and comprehensions."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from with_nested(constant)
