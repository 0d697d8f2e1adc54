"""Reads from the user's methods how long a container may grow, and how much of it they take."""

import ast
import dis
import inspect
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

from lit_guide.callbacks._guard.attributes import is_users_namespace, with_nested
from lit_guide.callbacks._guard.methods import definition_of, own_methods
from lit_guide.callbacks._support.searching import fields_of, is_of

_REMOVERS = ("pop", "popleft", "popitem", "remove")


def capacity(holder: Any, name: str, users: Iterable[Any]) -> float:
    """The length at which a method of the holder or the users makes room in this attribute.

    It is -1 if none does, and infinite if the length can't be read.
    """
    return max((use.capacity() for use in _uses(holder, name, users)), default=-1)


def longest_window(holder: Any, name: str, users: Iterable[Any]) -> float:
    """The same for the longest slice of it that they take."""
    return max((use.window() for use in _uses(holder, name, users)), default=-1)


def is_slicing(step: dis.Instruction) -> bool:
    return "SLICE" in step.opname or isinstance(step.argval, slice)


def _uses(holder: Any, name: str, users: Iterable[Any]) -> Iterator["_Use"]:
    for owner in {id(one): one for one in (holder, *users)}.values():
        for method in own_methods(type(owner)):
            if any(name in code.co_names for code in with_nested(method.__code__)):
                definition = definition_of(method)
                nodes = list(ast.walk(definition)) if definition else []
                yield _Use(holder, name, owner, method, nodes)


@dataclass
class _Use:
    """A method of `owner` that may use the holder's attribute. Without source it has no nodes."""

    holder: Any
    name: str
    owner: Any
    method: FunctionType
    nodes: list[ast.AST]
    # The local variables that are made from the attribute.
    derived: set[str] = field(default_factory=set)
    # Those among them that are the container itself, or an entry of it.
    aliases: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        for node in self.nodes:
            if isinstance(node, ast.Assign) and self._is_in(node.value):
                names = {one.id for one in node.targets if isinstance(one, ast.Name)}
                self.derived |= names
                if self._is_part(node.value):
                    self.aliases |= names
            elif isinstance(node, ast.For | ast.comprehension) and self._is_in(node.iter):
                self.derived |= {one.id for one in ast.walk(node.target) if type(one) is ast.Name}

    def window(self) -> float:
        if not self.nodes:
            return math.inf if _may_cut(self.method) else -1
        is_handed_on = any(
            any(map(self._is_in, (*call.args, *call.keywords))) and _may_cut(self._value(call.func))
            for call in self.nodes
            if isinstance(call, ast.Call)
        )
        return math.inf if is_handed_on else max(self._windows(self.nodes), default=-1)

    def capacity(self) -> float:
        if not self.nodes:
            return math.inf if self.owner is self.holder and _may_cut(self.method) else -1
        is_list = type(fields_of(self.holder).get(self.name)) is list
        # Filling a dict or starting afresh makes room only if it depends on the length.
        drops = changes = False
        bounds: list[float] = []
        windows: list[float] = []
        for node in self.nodes:
            match node:
                case ast.Compare(left=left, comparators=[right]):
                    for length, bound in ((left, right), (right, left)):
                        if ast.unparse(length).startswith("len(") and self._is_in(length):
                            bounds.append(self._number(bound))
                case ast.Attribute(value=value, attr=attribute) if self._is_part(value):
                    drops |= attribute in _REMOVERS
                    changes |= attribute == "clear"
                case ast.Subscript(ctx=ast.Del()) if self._is_part(node):
                    drops |= ast.unparse(node.slice) != ":"
                    changes = True
                    windows += self._windows([node])
                case ast.Assign(targets=[target], value=value) if self._is_part(target):
                    if not isinstance(target, ast.Name):
                        windows += self._windows(ast.walk(value))
                        changes = True
                    if isinstance(target, ast.Subscript) and self._is_it(target.value):
                        drops |= is_list and not isinstance(target.slice, ast.Slice)
        # A comparison with 0 or 1 only asks whether there is anything.
        bounds = [bound for bound in bounds if bound > 1]
        if drops or windows:
            return max(bounds + windows, default=math.inf)
        # Without either, it may still stop adding at a length that it names.
        return max((bound for bound in bounds if changes or bound < math.inf), default=-1)

    def _windows(self, nodes: Iterable[ast.AST]) -> Iterator[float]:
        for node in nodes:
            if not (isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Slice)):
                continue
            if not self._is_in(node.value):
                continue
            match node.slice.lower, node.slice.upper:
                case None, None:
                    pass
                case (ast.UnaryOp(operand=size), _) | (None, ast.UnaryOp(operand=size)):
                    yield self._number(size)
                case None, ast.expr() as size if isinstance(node.ctx, ast.Load):
                    yield self._number(size)
                case _:
                    yield math.inf

    def _is_it(self, node: ast.AST) -> bool:
        """An attribute of this name is taken for it, unless it is known to be another object's."""
        if isinstance(node, ast.Attribute) and node.attr == self.name:
            return (base := self._value(node.value)) is None or base is self.holder
        return isinstance(node, ast.Name) and node.id in self.aliases

    def _is_part(self, node: ast.AST) -> bool:
        return self._is_part(node.value) if isinstance(node, ast.Subscript) else self._is_it(node)

    def _is_in(self, node: ast.AST) -> bool:
        return any(
            self._is_it(part) or getattr(part, "id", None) in self.derived
            for part in ast.walk(node)
        )

    def _number(self, node: ast.AST) -> float:
        value = self._value(node)
        return value if type(value) in (int, float) else math.inf

    def _value(self, node: ast.AST) -> Any:
        """Of a constant, a global or a chain such as `self.hparams.size`, and otherwise None."""
        code = self.method.__code__
        match node:
            case ast.Constant(value=value):
                return value
            case ast.Name(id=name) if code.co_argcount and name == code.co_varnames[0]:
                return self.owner
            case ast.Name(id=name):
                is_local = name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars)
                return None if is_local else self.method.__globals__.get(name)
            case ast.Attribute(value=parent, attr=name):
                if is_of(base := self._value(parent), dict):
                    return dict.get(base, name)
                found = inspect.getattr_static(
                    base, "_hparams" if name == "hparams" else name, None
                )
                return None if type(found) is property else found
        return None


def _may_cut(function: Any) -> bool:
    """Whether this is a function of the user's that slices anything, or removes from it."""
    function = function.__func__ if type(function) in (staticmethod, classmethod) else function
    if type(function) is not FunctionType or not is_users_namespace(function.__globals__):
        return False
    return any(
        is_slicing(step) or step.opname == "DELETE_SUBSCR" or step.argval in _REMOVERS
        for code in with_nested(function.__code__)
        for step in dis.get_instructions(code)
    )
