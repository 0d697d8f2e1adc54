"""Looks inside containers, objects and closures, without running any of the user's code."""

import sys
from collections import deque
from collections.abc import Callable, Iterable
from functools import lru_cache, partial
from itertools import islice
from types import FunctionType, MemberDescriptorType, MethodType
from typing import Any, TypeVar

from torch import Tensor, nn

# The way from an attribute to something inside it, as in ("['train']", "[3]", ".loss").
Steps = tuple[str, ...]
_Answer = TypeVar("_Answer")

SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes})
TORCHS_OWN = frozenset(vars(nn.Module())) - {"_forward_hooks", "_forward_pre_hooks"}
_CONTAINERS = (list, tuple, dict, deque, set, frozenset)
_LIBRARIES = frozenset({"torch", "torchmetrics", "lightning", "pytorch_lightning", "lit_guide"})
# These lead to the whole program.
_CLOSED_CLASSES = frozenset({"Trainer", "Strategy", "Logger", "Optimizer", "type", "module"})
_CLOSED_PACKAGES = ("lit_guide.callbacks.", "lit_guide._practices.", "typing", "_pytest.", "rich.")
_TEXT = frozenset({str})
_SHORT = 64
_SAMPLE = 256
_LONGEST_DICT = 20_000
_DEEPEST = 8
_MOST_VISITS = 5_000


def is_library(module_name: Any) -> bool:
    package = str(module_name).partition(".")[0]
    return package in _LIBRARIES or (package in sys.stdlib_module_names and package != "__main__")


class Search:
    """Looks inside values, and into no object twice. Of a long container it sees a sample."""

    def __init__(
        self,
        is_wanted: Callable[[Any], bool],
        *,
        closed: tuple[type, ...] = (),
        seen: Iterable[Any] = (),
    ) -> None:
        self._is_wanted = is_wanted
        self._closed = closed
        self._seen = set(map(id, seen))
        self._visits_left = 0

    def within(self, value: Any) -> list[tuple[Steps, Any]]:
        """Everything wanted in the value, itself included, and the way to each."""
        self._visits_left = _MOST_VISITS
        return self._find(value, _DEEPEST)

    def inside(self, value: Any) -> list[tuple[Steps, Any]]:
        """The same for a value that was passed as `seen`, so that no other search entered it."""
        self._seen.discard(id(value))
        return self.within(value)

    def _find(self, value: Any, depth: int) -> list[tuple[Steps, Any]]:
        found: list[tuple[Steps, Any]] = [((), value)] if self._is_wanted(value) else []
        opener = _opener(type(value))
        self._visits_left -= 1
        if opener is None or not depth or self._visits_left < 0 or id(value) in self._seen:
            return found
        if is_of(value, self._closed):
            return found
        self._seen.add(id(value))
        label, entries = opener(value)
        if len(entries) > _SHORT and opener is not _fields:
            # Long containers hold one kind of thing, so the ends speak for the rest.
            found_at_ends = self._find_among(label, [entries[0], entries[-1]], depth)
            if not found_at_ends:
                return found
            return found + found_at_ends + self._find_among(label, entries[1:-1], depth)
        return found + self._find_among(label, entries, depth)

    def _find_among(self, label: str, entries: list[Any], depth: int) -> list[tuple[Steps, Any]]:
        return [
            ((label.format(key if type(key) in SCALARS else ...), *steps), leaf)
            for key, item in entries
            if type(item) not in SCALARS
            for steps, leaf in self._find(item, depth - 1)
        ]


def entries_of(value: Any, most: int) -> list[tuple[str, Any]]:
    """What is directly inside a container, object or closure, each with the step to it."""
    opener = _opener(type(value))
    label, entries = opener(value) if opener else ("", [])
    entries = entries if opener is _fields else entries[:most]
    return [(label.format(key if type(key) in SCALARS else ...), item) for key, item in entries]


def glance(items: Iterable[Any], most: int | None = None) -> list[Any]:
    """A container's first items, or none if another thread changes it meanwhile."""
    try:
        return list(islice(items, most))
    except (RuntimeError, IndexError):
        return []


def can_be_opened(kind: type) -> bool:
    return _opener(kind) is not None


def has_fields(kind: type) -> bool:
    """Whether it is an ordinary object that a search may enter, and no container or function."""
    return _opener(kind) is _fields


def is_of(value: Any, kinds: Any) -> bool:
    """Unlike `isinstance`, this neither wakes a lazy proxy nor fails on a dead weak one."""
    return issubclass(type(value), kinds)


def starts_with(items: Iterable[Any], kinds: Any) -> bool:
    return any(is_of(first, kinds) for first in glance(items, 1))


def container_base(value: Any) -> Any:
    """The built-in container whose methods read the value without running a subclass's, or None."""
    return next((base for base in _CONTAINERS if is_of(value, base)), None)


def is_tensor(value: Any) -> bool:
    return is_of(value, Tensor)


def copy_of_vars(value: Any) -> dict[str, Any]:
    """Safe to go through while another thread sets an attribute. It runs no `__getattr__`."""
    try:
        fields = dict(object.__getattribute__(value, "__dict__"))
    except AttributeError:
        return {}
    if _TEXT.issuperset(map(type, fields)):
        return fields
    # A config that fills its `__dict__` from a file may have numbers as keys.
    return {name: field for name, field in fields.items() if isinstance(name, str)}


def fields_of(value: Any) -> dict[str, Any]:
    """An object's attributes and slots. Of a module, also what it has registered."""
    fields = copy_of_vars(value)
    for slot in slots_of(type(value)):
        try:
            fields[slot.__name__] = slot.__get__(value)
        except AttributeError:
            continue
    if is_of(value, nn.Module):
        for registry in ("_modules", "_parameters", "_buffers"):
            fields.update(fields.get(registry, {}).items())
        return {name: field for name, field in fields.items() if name not in TORCHS_OWN}
    return fields


def per_class(function: Callable[[type], _Answer]) -> Callable[[type], _Answer]:
    return lru_cache(maxsize=1024)(function)


@per_class
def slots_of(kind: type) -> list[Any]:
    members = (m for base in kind.__mro__ if "__slots__" in vars(base) for m in vars(base).values())
    return [member for member in members if type(member) is MemberDescriptorType]


@per_class
def _opener(kind: type) -> Callable[[Any], tuple[str, list[Any]]] | None:
    """How to list what is inside: a format for the keys, and pairs of key and value."""
    if issubclass(kind, dict):
        return _items
    if issubclass(kind, _CONTAINERS):
        return _elements
    if kind in (FunctionType, MethodType, partial):
        return _captured
    is_closed = any(base.__name__ in _CLOSED_CLASSES for base in kind.__mro__)
    is_closed |= str(kind.__module__).startswith(_CLOSED_PACKAGES) or issubclass(kind, Tensor)
    return _fields if not is_closed and (kind.__dictoffset__ or slots_of(kind)) else None


def _items(value: dict[Any, Any]) -> tuple[str, list[Any]]:
    stride = min(dict.__len__(value), _LONGEST_DICT) // _SAMPLE + 1
    return "[{!r}]", glance(islice(dict.items(value), 0, _LONGEST_DICT, stride))


def _elements(value: Any) -> tuple[str, list[Any]]:
    base = container_base(value)
    size = base.__len__(value)
    if size > _SAMPLE and base in (list, tuple):
        indices = (*range(0, size - 1, size // _SAMPLE + 1), size - 1)
        return "[{}]", glance((index, base.__getitem__(value, index)) for index in indices)
    return "[{}]", glance(enumerate(base.__iter__(value)), _SAMPLE)


def _fields(value: Any) -> tuple[str, list[Any]]:
    # Lightning keeps a second copy of a loader's arguments under such names.
    return ".{}", [entry for entry in fields_of(value).items() if not entry[0].startswith("__")]


def _captured(function: Any) -> tuple[str, list[Any]]:
    if type(function) is MethodType:
        return ".{}", [("__self__", function.__self__)]
    if type(function) is partial:
        return ".{}", [("func", function.func), ("args", function.args), *function.keywords.items()]
    captured = []
    if not is_library(function.__globals__.get("__name__")):
        names = function.__code__.co_freevars
        for name, cell in zip(names, function.__closure__ or (), strict=True):
            try:
                captured.append((name, cell.cell_contents))
            except ValueError:
                continue
    return ".{}", captured
