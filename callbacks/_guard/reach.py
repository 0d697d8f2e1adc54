"""Finds what a forward pass can get at, by following the names in its code."""

import io
import sys
import weakref
from collections import ChainMap, UserDict, UserList, defaultdict, deque
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property, lru_cache, partial
from types import (
    BuiltinMethodType,
    CellType,
    FunctionType,
    MethodType,
    MethodWrapperType,
    ModuleType,
)
from typing import Any

from torch import nn
from torch.jit import ScriptModule
from torch.utils.data import DataLoader

from lit_guide.callbacks._guard.attributes import is_users_namespace, own_bases
from lit_guide.callbacks._guard.code_names import imported_modules, names_in
from lit_guide.callbacks._support import internals
from lit_guide.callbacks._support.searching import (
    SCALARS,
    container_base,
    fields_of,
    glance,
    has_fields,
    is_library,
    is_of,
    per_class,
)

CONTAINERS = (dict, list, set, deque, tuple)
# Longer containers are data, such as a vocabulary, and going through them would cost too much.
LONGEST_CONTAINER = 10_000
_MOST_VALUES = 50_000
# torch's and Python's own code isn't read. By these names it comes back to the user's.
_USED_BY_LIBRARIES = ("forward", "activation", "__wrapped__")
_WRAPS_A_CONTAINER = (
    *(UserDict, UserList, ChainMap),
    *(weakref.WeakKeyDictionary, weakref.WeakValueDictionary, weakref.WeakSet),
)
_NOT_IN_A_PASS = frozenset(
    {"__init__", "__new__", "__del__", "__repr__", "__getstate__", "__setstate__"}
)
_CONCURRENT = frozenset({"threading", "queue", "_queue", "multiprocessing", "concurrent", "socket"})
_PARTS: dict[type, tuple[str, ...]] = {
    MethodType: ("__self__", "__func__"),
    BuiltinMethodType: ("__self__",),
    MethodWrapperType: ("__self__",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset"),
    cached_property: ("func",),
    partial: ("func", "args", "keywords"),
    CellType: ("cell_contents",),
}


class Reach:
    """Runs none of the user's code. An attribute counts once any code in reach has its name.

    A global counts only for the functions that use it, or as an attribute of its module.

    Attributes:
        values: The objects, containers, functions and closure cells in reach, by id.
        classes: Their classes and those named, apart from torch's and Python's, by id.
        names: Every attribute name and string in the code in reach.
        global_names: Every global that it uses.
        namespaces: The user's globals that such code runs in or imports, by id.
        obstacle: Something in reach whose state can't be put back, as "an iterator", or "".
    """

    def __init__(self, start: Iterable[Any], root: Any) -> None:
        self.values: dict[int, Any] = {}
        self.classes: dict[int, type] = {}
        self.names = set(_USED_BY_LIBRARIES)
        self.global_names: set[str] = set()
        self.namespaces: dict[int, dict[str, Any]] = {}
        self.obstacle = ""
        self._unnamed: dict[str, list[Any]] = defaultdict(list)
        self._queue = deque(start)
        trainer = root.trainer if internals.has_trainer(root) else None
        self._offer({name: getattr(trainer, name, None) for name in ("datamodule", "callbacks")})
        while self._queue and len(self.values) < _MOST_VALUES and not self.obstacle:
            value = self._queue.popleft()
            if id(value) not in self.values and not _has_no_effect(value):
                self.values[id(value)] = value
                self._enter(value)

    @property
    def modules(self) -> list[nn.Module]:
        return [value for value in self.values.values() if is_of(value, nn.Module)]

    def _enter(self, value: Any) -> None:
        kind: Any = type(value)
        if kind in weakref.ProxyTypes:
            # A method is bound to the object behind the proxy.
            with suppress(ReferenceError, AttributeError):
                self._queue.append(value.__init__.__self__)
        elif obstacle := _obstacle(kind):
            self.obstacle = obstacle
        elif kind in _PARTS:
            # A cell may still be empty.
            with suppress(ValueError):
                self._queue += [getattr(value, name) for name in _PARTS[kind]]
        elif kind is weakref.ref:
            self._queue.append(value())
        elif kind is FunctionType:
            self._enter_function(value)
        elif kind is ModuleType:
            self._open_namespace(vars(value))
        elif issubclass(kind, type):
            # A pass names the class of a layer that it has for `super` or `isinstance`.
            if not (issubclass(value, nn.Module) and id(value) in self.classes):
                self._queue += [vars(base).get("__init__") for base in own_bases(value)]
            self._enter_class(value)
        elif issubclass(kind, CONTAINERS) or has_fields(kind):
            self._enter_class(kind)
            self._offer(fields := fields_of(value))
            if any(base in _WRAPS_A_CONTAINER for base in kind.__mro__):
                self._queue += (fields.get("data"), fields.get("maps"))
            self._queue += value._modules.values() if issubclass(kind, nn.Module) else _items(value)

    def _enter_function(self, function: FunctionType) -> None:
        self._offer(vars(function))
        namespace = function.__globals__
        if is_library(namespace.get("__name__")):
            return
        used = names_in(function.__code__)
        self._queue += (function.__closure__, function.__defaults__, function.__kwdefaults__)
        for name in used.attributes - self.names:
            self.names.add(name)
            self._queue += self._unnamed.pop(name, ())
        if is_users_namespace(namespace):
            self.namespaces[id(namespace)] = namespace
            self.global_names |= used.globals
            self._queue += map(namespace.get, used.globals)
            self._queue += imported_modules(used, namespace.get("__package__") or "")
            if "globals" in used.globals:
                self._queue += map(namespace.get, used.attributes)

    def _open_namespace(self, names: dict[str, Any]) -> None:
        if is_users_namespace(names):
            self.namespaces[id(names)] = names
            self._offer({name: value for name, value in names.items() if name[:2] != "__"})

    def _enter_class(self, kind: type) -> None:
        for base in own_bases(kind):
            if id(base) not in self.classes:
                self.classes[id(base)] = base
                self._offer(dict(vars(base)))

    def _offer(self, named: dict[str, Any]) -> None:
        for name, value in named.items():
            is_operator = type(value) is FunctionType and name[:2] == name[-2:] == "__"
            if name in self.names or (is_operator and name not in _NOT_IN_A_PASS):
                self._queue.append(value)
            elif type(value) not in SCALARS:
                self._unnamed[name].append(value)


def _items(value: Any) -> list[Any]:
    base = container_base(value)
    if base is None or base.__len__(value) > LONGEST_CONTAINER:
        return []
    return glance(dict.values(value) if base is dict else base.__iter__(value))


def _has_no_effect(value: Any) -> bool:
    """Whether no use of it can change a result, as with a closed file or a progress bar."""
    kind = type(value)
    if kind in SCALARS:
        return True
    if io.IOBase.__base__ in kind.__mro__:
        terminal = (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__)
        with suppress(ValueError, AttributeError):
            return any(value is stream for stream in terminal) or bool(value.closed)
    origin = value if kind is FunctionType or issubclass(kind, type) else kind
    return str(origin.__module__).partition(".")[0] == "tqdm"


@per_class
def is_concurrent(kind: type) -> bool:
    """Whether it is a thread, or something that threads share, such as a queue or an event."""
    return any(str(base.__module__).partition(".")[0] in _CONCURRENT for base in kind.__mro__)


@lru_cache(maxsize=1024)
def _obstacle(kind: type) -> str:
    if issubclass(kind, ScriptModule):
        return "a scripted module"
    if is_concurrent(kind):
        return "a queue or a thread"
    advance = next((vars(b)["__next__"] for b in kind.__mro__ if "__next__" in vars(b)), None)
    # One that the user wrote keeps its place in attributes, like any other object.
    is_own = type(advance) is FunctionType and not is_library(advance.__module__)
    is_opaque = (advance is not None and not is_own) or issubclass(kind, DataLoader)
    return "an iterator or a file" if is_opaque else ""
