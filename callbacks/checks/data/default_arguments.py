"""A class's mutable default arguments, and whether they are still as they were written."""

import ast
import dis
import inspect
from collections import deque
from dataclasses import dataclass, is_dataclass
from enum import Enum
from itertools import pairwise
from types import FunctionType, SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor, nn

from lit_guide.callbacks._guard.methods import definition_of
from lit_guide.callbacks._support.searching import fields_of, glance, is_library

CONTAINERS = (list, dict, set, deque, bytearray, nn.ModuleList, nn.ModuleDict, nn.Sequential)
_ADDERS = ("append", "extend", "insert", "add", "update", "setdefault")
_MOST_ITEMS = 64
_DEEPEST = 3


@dataclass(frozen=True, eq=False)
class Default:
    """One default argument of a constructor."""

    function: FunctionType
    name: str
    value: Any

    def differs_from_source(self) -> bool:
        """Most changes come before the run, when only the source still has the first value."""
        definition = definition_of(self.function)
        if definition is None:
            return self._is_filled_by_constructor()
        arguments = definition.args
        positional = [*arguments.posonlyargs, *arguments.args]
        written = [
            *zip(reversed(positional), reversed(arguments.defaults), strict=False),
            *zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True),
        ]
        return any(_differs(node, self.value) for name, node in written if name.arg == self.name)

    def is_set_by_each_instance(self) -> bool:
        """Whether the constructor always stores one of its other arguments in it."""
        definition = definition_of(self.function)
        code = self.function.__code__
        others = set(code.co_varnames[1 : code.co_argcount + code.co_kwonlyargcount]) - {self.name}
        for statement in definition.body if definition else ():
            match statement:
                case ast.Assign(targets=[ast.Subscript(value=target)], value=value):
                    read = {node.id for node in ast.walk(value) if isinstance(node, ast.Name)}
                    if ast.unparse(target).rpartition(".")[2] == self.name and read & others:
                        return True
        return False

    def _is_filled_by_constructor(self) -> bool:
        """Whether it has items, and the constructor adds to something of its name."""
        steps = pairwise(dis.get_instructions(self.function))
        adds = any(one.argval == self.name and other.argval in _ADDERS for one, other in steps)
        return adds and isinstance(self.value, CONTAINERS) and len(self.value) > 0


def mutable_defaults(kind: type) -> list[Default]:
    """Those of the class's own constructor."""
    function = vars(kind).get("__init__")
    function = inspect.unwrap(function) if type(function) is FunctionType else None
    if type(function) is not FunctionType:
        return []
    names = function.__code__.co_varnames[: function.__code__.co_argcount]
    values = dict(zip(reversed(names), reversed(function.__defaults__ or ()), strict=False))
    values.update(function.__kwdefaults__ or {})
    return [Default(function, name, value) for name, value in values.items() if _is_mutable(value)]


def state_of(value: Any, depth: int = _DEEPEST) -> Any:
    """A small summary that changes when the value does. It reads nothing from a device."""
    if value is None or isinstance(value, (bool, int, float, str, bytes)):
        return repr(value)
    if isinstance(value, Tensor):
        return id(value) if value.is_inference() else value._version
    if isinstance(value, np.ndarray):
        return value.flat[:_MOST_ITEMS].tobytes()
    if isinstance(value, nn.Module):
        # A loss or a metric changes its other state with no harm to the next holder.
        return [
            state_of(weight) for weight in value.parameters() if not nn.parameter.is_lazy(weight)
        ]
    if depth and isinstance(value, (list, tuple, dict, set, deque, bytearray)):
        items = value.items() if isinstance(value, dict) else value
        return len(value), [state_of(item, depth - 1) for item in glance(items, _MOST_ITEMS)]
    if depth and _is_record(value):
        return state_of(fields_of(value), depth)
    return id(type(value))


def _is_mutable(value: Any) -> bool:
    return isinstance(value, (*CONTAINERS, Tensor, np.ndarray, nn.Module)) or _is_record(value)


def _is_record(value: Any) -> bool:
    if isinstance(value, (type, Enum)):
        return False
    is_users = not is_library(type(value).__module__)
    return is_users or is_dataclass(value) or isinstance(value, SimpleNamespace)


def _differs(node: ast.expr | None, value: Any) -> bool:
    if isinstance(node, ast.Constant):
        return type(value) is not type(node.value) or value != node.value
    if isinstance(node, (ast.List, ast.Tuple)) and isinstance(value, (list, tuple)):
        if any(isinstance(item, ast.Starred) for item in node.elts):
            return False
        return len(node.elts) != len(value) or any(map(_differs, node.elts, value))
    if isinstance(node, ast.Dict) and isinstance(value, dict):
        keys = [key.value for key in node.keys if isinstance(key, ast.Constant)]
        if len(set(keys)) != len(node.keys):
            return False
        return set(keys) != set(value) or any(map(_differs, node.values, map(value.get, keys)))
    if isinstance(node, ast.Set) and isinstance(value, set):
        return len(value) > len(node.elts)
    if isinstance(node, ast.Call) and isinstance(value, CONTAINERS):
        called = ast.unparse(node.func).rpartition(".")[2]
        is_empty = len(node.args) == (called == "defaultdict") and not node.keywords
        # Any other function, and a subclass, may fill what it returns.
        is_plain = called == type(value).__name__ and is_library(type(value).__module__)
        if is_plain and called == "dict" and not node.args and all(k.arg for k in node.keywords):
            names = [ast.Constant(keyword.arg) for keyword in node.keywords]
            return _differs(ast.Dict([*names], [keyword.value for keyword in node.keywords]), value)
        return is_plain and is_empty and len(value) > 0
    return False
