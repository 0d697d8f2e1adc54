"""Notes the Python state that a forward pass may change, and puts it back afterwards."""

import random
from collections.abc import Collection, Iterable
from contextlib import ExitStack, suppress
from functools import partial
from operator import call, is_
from types import CellType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lit_guide.callbacks._guard.nests import storage_of
from lit_guide.callbacks._guard.reach import CONTAINERS, LONGEST_CONTAINER, Reach, is_concurrent
from lit_guide.callbacks._support.searching import SCALARS, glance, has_fields, slots_of

_MODULE_FIELDS = frozenset(vars(nn.Module())) - {"_parameters", "_buffers", "_modules"}
_UNSET: Any = object()


def keep_random_state(undo: ExitStack, root: Any) -> None:
    undo.callback(random.setstate, random.getstate())
    undo.callback(np.random.set_state, np.random.get_state())
    undo.callback(torch.set_rng_state, torch.get_rng_state())
    devices = {root.device, *(weight.device for weight in root.parameters())}
    for device in devices:
        if device.type == "cuda":
            # Setting a state, even the same one, would reseed the dropout of cuDNN's RNNs.
            index = torch.cuda.current_device() if device.index is None else device.index
            generator = torch.cuda.default_generators[index]
            undo.callback(generator.graphsafe_set_state, generator.graphsafe_get_state())
            generator.graphsafe_set_state(generator.clone_state())
        elif device.type not in ("cpu", "meta"):
            backend = torch.get_device_module(device)
            undo.callback(backend.set_rng_state, backend.get_rng_state(device), device)


def keep_module(undo: ExitStack, module: nn.Module) -> None:
    """Takes every attribute, since code may get at one without spelling out its name."""
    content = dict(vars(module))
    undo.callback(_refill, vars(module), content)
    for name, value in content.items():
        if name not in _MODULE_FIELDS and name not in ("_trainer", "_fabric"):
            _keep(undo, value, depth=3)


def keep_reached(undo: ExitStack, reach: Reach) -> None:
    used = reach.names | reach.global_names
    for names in reach.namespaces.values():
        undo.callback(_restore_globals, names, {name: names.get(name, _UNSET) for name in used})
    for kind in reach.classes.values():
        undo.callback(_restore_class, kind, dict(vars(kind)))
    for value in reach.values.values():
        kind = type(value)
        if kind is CellType:
            with suppress(ValueError):
                undo.callback(setattr, value, "cell_contents", value.cell_contents)
        elif not issubclass(kind, nn.Module):
            _keep(undo, value, depth=1)
            if kind is FunctionType or has_fields(kind) or issubclass(kind, CONTAINERS):
                _keep_fields(undo, value)


def _keep(undo: ExitStack, value: Any, depth: int) -> None:
    """Notes what a value holds now, down to the helpers and lists inside it."""
    kind = type(value)
    if kind in SCALARS or issubclass(kind, nn.Module) or not depth:
        return
    if issubclass(kind, Tensor):
        if not nn.parameter.is_lazy(value) and value.is_leaf:
            undo.callback(_rebind, value, value.data, value.grad)
    elif issubclass(kind, random.Random):
        # The system's generator has no state.
        with suppress(NotImplementedError):
            undo.callback(value.setstate, value.getstate())
    elif issubclass(kind, np.random.RandomState | torch.Generator):
        undo.callback(value.set_state, value.get_state())
    elif issubclass(kind, np.random.Generator):
        undo.callback(setattr, value.bit_generator, "state", value.bit_generator.state)
    elif issubclass(kind, np.ndarray):
        if value.size <= LONGEST_CONTAINER and value.flags.writeable:
            undo.callback(np.copyto, value, value.copy())
    elif issubclass(kind, list) and len(value) > LONGEST_CONTAINER:
        undo.callback(value.__delitem__, slice(len(value), None))
    elif issubclass(kind, CONTAINERS):
        if len(value) <= LONGEST_CONTAINER:
            content = dict(value) if isinstance(value, dict) else [*value]
            if not isinstance(value, tuple):
                undo.callback(_refill, value, content)
            for item in content.values() if isinstance(content, dict) else content:
                _keep(undo, item, depth - 1)
    elif depth > 1 and _is_passive_helper(value):
        _keep(undo, vars(value), depth - 1)


def _is_passive_helper(value: Any) -> bool:
    """What changes in a background writer or a prefetcher is its thread's work, and must stand."""
    try:
        fields = None if callable(value) else getattr(value, "__dict__", None)
    except Exception:
        # A weak proxy has outlived its object, or a `__getattr__` raises errors of its own.
        return False
    return isinstance(fields, dict) and not any(
        is_concurrent(type(part)) for part in (value, *fields.values())
    )


def _keep_fields(undo: ExitStack, value: Any) -> None:
    if type(value).__dictoffset__:
        _keep(undo, object.__getattribute__(value, "__dict__"), depth=1)
    for slot in slots_of(type(value)):
        undo.callback(_restore_slot, value, slot, _in_slot(value, slot))


def _in_slot(owner: Any, slot: Any) -> Any:
    try:
        return slot.__get__(owner)
    except AttributeError:
        return _UNSET


def _restore_slot(owner: Any, slot: Any, content: Any) -> None:
    if _in_slot(owner, slot) is content:
        return
    if content is _UNSET:
        slot.__delete__(owner)
    else:
        slot.__set__(owner, content)


def _restore_class(kind: Any, content: dict[str, Any]) -> None:
    for name in vars(kind).keys() - content.keys():
        type.__delattr__(kind, name)
    for name, value in content.items():
        if vars(kind).get(name, _UNSET) is not value:
            type.__setattr__(kind, name, value)


def _restore_globals(names: dict[str, Any], content: dict[str, Any]) -> None:
    for name, value in content.items():
        now = names.get(name, _UNSET)
        # Python binds a submodule to its package only when it is first imported.
        if now is value or type(now) is ModuleType:
            continue
        if value is _UNSET:
            names.pop(name, None)
        else:
            names[name] = value


def _rebind(tensor: Tensor, data: Tensor, grad: Tensor | None) -> None:
    if storage_of(tensor) != storage_of(data):
        tensor.data = data
    if tensor.grad is not grad:
        tensor.grad = grad


def _refill(container: Any, content: Any) -> None:
    # An unchanged container stays untouched, since it may be read-only or watched by the compiler.
    if _holds_the_same(container, content):
        return
    if isinstance(container, dict):
        _refill_dict(container, content)
    else:
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(content)


def _refill_dict(container: dict[Any, Any], content: dict[Any, Any]) -> None:
    for key in container.keys() - content.keys():
        with suppress(KeyError):
            del container[key]
    # A cache drops its entries by their order.
    if list(container) != list(content)[: len(container)]:
        if type(container) is dict:
            # Within one call no other thread runs, so none finds an object without attributes.
            steps: list[Any] = [container.clear, partial(container.update, content)]
            list(map(call, steps))
        else:
            container.clear()
    for key, value in content.items():
        container[key] = value


def _holds_the_same(container: Any, content: Any) -> bool:
    if not _are_the_same(container, content):
        return False
    return not isinstance(content, dict) or _are_the_same(container.values(), content.values())


def _are_the_same(current: Iterable[Any], earlier: Collection[Any]) -> bool:
    # A subclass's `len` may count something other than its items.
    items = glance(current)
    return len(items) == len(earlier) and all(map(is_, items, earlier))
