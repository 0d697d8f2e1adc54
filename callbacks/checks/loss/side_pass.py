"""A forward pass in eval mode that leaves nothing behind."""

import random
import warnings
from collections import OrderedDict, deque
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_modules
from torch.utils._python_dispatch import TorchDispatchMode

from lit_guide.callbacks._support.module_hooks import eagerly
from lit_guide.callbacks.checks.loss.calls import Call
from lit_guide.callbacks.checks.loss.tensors import map_tensors, named_tensors, storage_of

_STEPS = ("training_step", "validation_step", "test_step", "predict_step")
_PRODUCTS = ("mm", "bmm", "_cdist_forward", "_euclidean_dist")
_MODULE_FIELDS = frozenset(vars(nn.Module())) - {"_parameters", "_buffers", "_modules"}
# Longer containers are data, such as a vocabulary, and copying them would cost too much.
_LONGEST_COPIED = 10_000


@dataclass
class Pass:
    """What a side pass gave.

    Attributes:
        outputs: The output's tensors, by path.
        layers: If asked for, each layer's input and output tensors, in the order they returned.
        draws: The name and shape of each random draw.
        compared_pairs: Whether it built a square table from two sets of activations.
        last_layer_output: What the last linear layer returned.
    """

    outputs: dict[str, Tensor] = field(default_factory=dict)
    layers: list[tuple[nn.Module, dict[str, Tensor], dict[str, Tensor]]] = field(
        default_factory=list
    )
    draws: list[tuple[str, Any]] = field(default_factory=list)
    compared_pairs: bool = False
    last_layer_output: Tensor | None = None


def side_pass(
    root: nn.Module,
    call: Call,
    change: Callable[[Tensor], Tensor] = lambda tensor: tensor,
    *,
    with_layers: bool = False,
    with_graph: bool = False,
) -> Pass | None:
    """Repeats a call on changed copies of its inputs. Returns None if that can't be done."""
    parts = list(call.module.modules())
    # A scripted module keeps its state where it can't be put back.
    if any(isinstance(part, torch.jit.ScriptModule) for part in parts):
        return None
    result = Pass()
    is_single = all(
        p.dtype not in (torch.float16, torch.bfloat16) for p in call.module.parameters()
    )

    def prepare(tensor: Tensor) -> Tensor:
        # Autocast is off here, so what it made half precise wouldn't suit the weights.
        is_half = tensor.dtype in (torch.float16, torch.bfloat16)
        return change(tensor).to(
            torch.float32 if is_half and is_single else tensor.dtype, copy=True
        )

    def record(layer: nn.Module, args: Any, output: Any) -> None:
        result.layers.append((layer, named_tensors(args), named_tensors(output)))

    with ExitStack() as undo:
        undo.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        undo.enter_context(torch.inference_mode(False))
        undo.enter_context(torch.set_grad_enabled(with_graph))
        undo.enter_context(eagerly())
        _keep_random_state(undo, call)
        for part in dict.fromkeys([root, *parts]):
            _keep_state(undo, part)
            hooks = OrderedDict({-1: record} if with_layers else {})
            vars(part).update(training=False, _forward_hooks=hooks, _forward_pre_hooks={})
        for shared in (
            torch_modules._global_forward_hooks,
            torch_modules._global_forward_pre_hooks,
        ):
            undo.callback(shared.update, dict(shared))
            shared.clear()
        vars(root).update(dict.fromkeys(_STEPS, _refuse), log=_do_nothing, print=_do_nothing)
        try:
            args, kwargs = map_tensors((call.args, call.kwargs), prepare)
            weights = {storage_of(weight) for weight in call.module.parameters()}
            with _Journal(undo, result, weights):
                result.outputs = named_tensors(call.module(*args, **kwargs))
        except Exception:
            # Out of memory, or a forward pass that needs its hooks, its mode or its batch size.
            return None
    return result


class _Journal(TorchDispatchMode):
    """Notes how to undo each write to a tensor from before the pass, and stops collective calls."""

    def __init__(self, undo: ExitStack, result: Pass, weights: set[int]) -> None:
        super().__init__()
        self._undo, self._result, self._weights = undo, result, weights
        self._made: set[int] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if "c10d" in func.namespace:
            _refuse()
        name, schema = func.overloadpacket.__name__, func._schema
        is_random = torch.Tag.nondeterministic_seeded in func.tags
        if schema.is_mutable or is_random or "batch_norm" in name:
            given = {**dict(zip((a.name for a in schema.arguments), args, strict=False)), **kwargs}
            self._before_change(schema, given)
        output = func(*args, **kwargs)
        if is_random:
            self._result.draws.append((name, getattr(output, "shape", None)))
        if isinstance(output, Tensor) and schema.returns and schema.returns[0].alias_info is None:
            self._made.add(storage_of(output))
            if name == "addmm":
                self._result.last_layer_output = output
            self._result.compared_pairs |= self._is_pairwise(name, args, output)
        return output

    def _before_change(self, schema: Any, given: dict[str, Any]) -> None:
        if (generator := given.get("generator")) is not None:
            self._undo.callback(generator.set_state, generator.get_state())
        for argument in schema.arguments:
            is_written = argument.alias_info is not None and argument.alias_info.is_write
            # Batch norm's schema doesn't admit that it writes.
            if is_written or (argument.name.startswith("running_") and given.get("training")):
                for tensor in named_tensors(given.get(argument.name)).values():
                    if storage_of(tensor) not in self._made:
                        self._undo.callback(_write_back, tensor, tensor.detach().clone())

    def _is_pairwise(self, name: str, args: Any, output: Tensor) -> bool:
        if name not in (*_PRODUCTS, "sub", "mul") or output.is_nested or output.ndim < 2:
            return False
        if any(not isinstance(a, Tensor) or storage_of(a) in self._weights for a in args[:2]):
            return False
        if name in _PRODUCTS:
            return output.shape[-1] == output.shape[-2]
        is_outer = output.numel() > max(args[0].numel(), args[1].numel())
        return is_outer and output.shape[0] == output.shape[1]


def _write_back(tensor: Tensor, values: Tensor) -> None:
    if tensor.shape == values.shape:
        tensor.data.copy_(values)
    else:
        tensor.data = values


def _keep_random_state(undo: ExitStack, call: Call) -> None:
    undo.callback(random.setstate, random.getstate())
    undo.callback(np.random.set_state, np.random.get_state())
    undo.callback(torch.set_rng_state, torch.get_rng_state())
    tensors = [*named_tensors((call.args, call.kwargs)).values(), *call.module.parameters()]
    for device in {
        tensor.device for tensor in tensors if tensor.device.type not in ("cpu", "meta")
    }:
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
