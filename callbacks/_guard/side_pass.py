"""Forward passes of the guard's own, which leave nothing behind."""

import random
import warnings
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_modules
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from lit_guide.callbacks._support.module_hooks import eagerly

_STEPS = ("training_step", "validation_step", "test_step", "predict_step")
_MODULE_FIELDS = frozenset(vars(nn.Module())) - {"_parameters", "_buffers", "_modules"}
# Longer containers are data, such as a vocabulary, and copying them would cost too much.
_LONGEST_COPIED = 10_000

# Gets one of torch's lowest-level operators, its arguments and its result.
OperatorHandler = Callable[[Any, tuple[Any, ...], Any], None]


@contextmanager
def side_pass(
    root: nn.Module, modules: Iterable[nn.Module], on_operator: OperatorHandler | None = None
) -> Iterator[None]:
    """Lets `modules` run uncompiled, without gradients or hooks, and undoes all that they change.

    That covers their attributes and modes, writes to any tensor, and the random state. Enter
    `suppress(Exception)` first: the user's forward may run out of memory or miss its hooks, and
    a call of a step or of another rank raises.
    """
    parts = dict.fromkeys([root, *(part for module in modules for part in module.modules())])
    with ExitStack() as undo:
        undo.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        undo.enter_context(torch.inference_mode(False))
        undo.enter_context(torch.no_grad())
        undo.enter_context(eagerly())
        _keep_random_state(undo, root)
        for part in parts:
            _keep_state(undo, part)
            vars(part).update(_forward_hooks=OrderedDict(), _forward_pre_hooks=OrderedDict())
        for shared in (
            torch_modules._global_forward_hooks,
            torch_modules._global_forward_pre_hooks,
        ):
            undo.callback(shared.update, dict(shared))
            shared.clear()
        vars(root).update(dict.fromkeys(_STEPS, _refuse), log=_do_nothing, print=_do_nothing)
        with _Journal(undo, on_operator):
            yield


def can_run_aside(module: nn.Module) -> bool:
    """A scripted module keeps its state where it can't be put back."""
    return not any(isinstance(part, torch.jit.ScriptModule) for part in module.modules())


def is_random(operator: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in operator.tags


def is_new_tensor(operator: Any, result: Any) -> bool:
    """Whether the result is neither a view of an argument nor an argument that was written to."""
    returns = operator._schema.returns
    return isinstance(result, Tensor) and bool(returns) and returns[0].alias_info is None


def storage_of(tensor: Tensor) -> int:
    """The same for a tensor and its views. Zero for one that has no memory of its own."""
    try:
        return tensor.untyped_storage().data_ptr()
    except (RuntimeError, NotImplementedError):
        return 0


class _Journal(TorchDispatchMode):
    """Notes how to undo each write to a tensor from before the pass, and stops collective calls."""

    def __init__(self, undo: ExitStack, on_operator: OperatorHandler | None) -> None:
        super().__init__()
        self._undo, self._on_operator = undo, on_operator
        self._made: set[int] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if "c10d" in func.namespace:
            _refuse()
        schema = func._schema
        if schema.is_mutable or is_random(func) or "batch_norm" in schema.name:
            given = {**dict(zip((a.name for a in schema.arguments), args, strict=False)), **kwargs}
            self._before_change(schema, given)
        result = func(*args, **kwargs)
        if is_new_tensor(func, result):
            self._made.add(storage_of(result))
        if self._on_operator is not None:
            self._on_operator(func, args, result)
        return result

    def _before_change(self, schema: Any, given: dict[str, Any]) -> None:
        if (generator := given.get("generator")) is not None:
            self._undo.callback(generator.set_state, generator.get_state())
        for argument in schema.arguments:
            is_written = argument.alias_info is not None and argument.alias_info.is_write
            # Batch norm's schema doesn't admit that it writes.
            if is_written or (argument.name.startswith("running_") and given.get("training")):
                for tensor in tree_leaves(given.get(argument.name)):
                    if isinstance(tensor, Tensor) and storage_of(tensor) not in self._made:
                        self._undo.callback(_write_back, tensor, tensor.detach().clone())


def _write_back(tensor: Tensor, values: Tensor) -> None:
    if tensor.shape == values.shape:
        tensor.data.copy_(values)
    else:
        tensor.data = values


def _keep_random_state(undo: ExitStack, root: Any) -> None:
    undo.callback(random.setstate, random.getstate())
    undo.callback(np.random.set_state, np.random.get_state())
    undo.callback(torch.set_rng_state, torch.get_rng_state())
    devices = {root.device, *(weight.device for weight in root.parameters())}
    for device in (device for device in devices if device.type not in ("cpu", "meta")):
        backend = torch.get_device_module(device)
        undo.callback(backend.set_rng_state, backend.get_rng_state(device), device)


def _keep_state(undo: ExitStack, module: nn.Module) -> None:
    undo.callback(_refill, vars(module), dict(vars(module)))
    for name, value in vars(module).items():
        if name not in _MODULE_FIELDS and name not in ("_trainer", "_fabric"):
            _keep(undo, value, depth=3)


def _keep(undo: ExitStack, value: Any, depth: int) -> None:
    """Notes what an attribute holds now, down to the helpers and lists inside it."""
    if value is None or isinstance(value, int | float | str | nn.Module) or not depth:
        return
    if isinstance(value, Tensor):
        if not nn.parameter.is_lazy(value) and value.is_leaf:
            undo.callback(_rebind, value, value.data, value.grad)
    elif isinstance(value, random.Random):
        undo.callback(value.setstate, value.getstate())
    elif isinstance(value, np.random.RandomState):
        undo.callback(value.set_state, value.get_state())
    elif isinstance(value, np.random.Generator):
        undo.callback(setattr, value.bit_generator, "state", value.bit_generator.state)
    elif isinstance(value, np.ndarray):
        if value.size <= _LONGEST_COPIED and value.flags.writeable:
            undo.callback(np.copyto, value, value.copy())
    elif isinstance(value, list) and len(value) > _LONGEST_COPIED:
        undo.callback(value.__delitem__, slice(len(value), None))
    elif isinstance(value, dict | list | set | deque | tuple):
        if len(value) <= _LONGEST_COPIED:
            if not isinstance(value, tuple):
                undo.callback(_refill, value, dict(value) if isinstance(value, dict) else [*value])
            for item in value.values() if isinstance(value, dict) else value:
                _keep(undo, item, depth - 1)
    elif not callable(value) and isinstance(getattr(value, "__dict__", None), dict):
        _keep(undo, vars(value), depth - 1)


def _rebind(tensor: Tensor, data: Tensor, grad: Tensor | None) -> None:
    if storage_of(tensor) != storage_of(data):
        tensor.data = data
    if tensor.grad is not grad:
        tensor.grad = grad


def _refill(container: Any, content: Any) -> None:
    def items(holder: Any) -> list[int]:
        return [*map(id, holder), *map(id, holder.values() if isinstance(holder, dict) else ())]

    # An unchanged container stays untouched, since it may be read-only or watched by the compiler.
    if items(container) == items(content):
        return
    if isinstance(container, dict):
        for key in container.keys() - content.keys():
            del container[key]
        for key, value in content.items():
            container[key] = value
    else:
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(content)


def _refuse(*args: Any, **kwargs: Any) -> None:
    raise RuntimeError("A side pass calls no step and no other rank.")


def _do_nothing(*args: Any, **kwargs: Any) -> None:
    pass
