"""Forward passes of the guard's own, which leave nothing behind."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from lit_guide.callbacks._guard.nests import storage_of
from lit_guide.callbacks._guard.reach import Reach
from lit_guide.callbacks._guard.snapshot import keep_module, keep_random_state, keep_reached
from lit_guide.callbacks._support.module_hooks import eagerly, without_global_hooks
from lit_guide.callbacks._support.quiet import ignoring

_STEPS = ("training_step", "validation_step", "test_step", "predict_step")

# Gets one of torch's lowest-level operators, its arguments and its result.
OperatorHandler = Callable[[Any, tuple[Any, ...], Any], None]


@contextmanager
def side_pass(
    root: nn.Module, reach: Reach, on_operator: OperatorHandler | None = None
) -> Iterator[None]:
    """Lets modules run uncompiled, without gradients or hooks, and undoes all that they change.

    That covers whatever is in their reach, writes to any tensor, and the random state. Enter
    `suppress(Exception)` first: the user's forward may run out of memory or miss its hooks, and
    an obstacle, or a call of a step or of another rank, raises.
    """
    if reach.obstacle:
        raise RuntimeError(f"A side pass can't undo its use of {reach.obstacle}.")
    with ExitStack() as undo:
        undo.enter_context(ignoring(".*"))
        undo.enter_context(torch.inference_mode(False))
        undo.enter_context(torch.no_grad())
        undo.enter_context(eagerly())
        keep_random_state(undo, root)
        _spare_cudnn(undo, reach)
        keep_reached(undo, reach)
        for part in dict.fromkeys([root, *reach.modules]):
            keep_module(undo, part)
            vars(part).update(_forward_hooks=OrderedDict(), _forward_pre_hooks=OrderedDict())
        undo.enter_context(without_global_hooks())
        vars(root).update(dict.fromkeys(_STEPS, _refuse), log=_do_nothing, print=_do_nothing)
        with _Journal(undo, on_operator):
            yield


def _spare_cudnn(undo: ExitStack, reach: Reach) -> None:
    cudnn = torch.backends.cudnn
    # It would time every algorithm for each shape that only a side pass has.
    if cudnn.benchmark:
        undo.callback(setattr, cudnn, "benchmark", True)
        cudnn.benchmark = False
    # Its RNNs draw dropout from a generator of their own, which can't be put back.
    if cudnn.enabled and any(isinstance(m, nn.RNNBase) and m.dropout for m in reach.modules):
        undo.callback(setattr, cudnn, "enabled", True)
        cudnn.enabled = False


def is_random(operator: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in operator.tags


def is_new_tensor(operator: Any, result: Any) -> bool:
    """Whether the result is neither a view of an argument nor an argument that was written to."""
    returns = operator._schema.returns
    return isinstance(result, Tensor) and bool(returns) and returns[0].alias_info is None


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


def _refuse(*args: Any, **kwargs: Any) -> None:
    raise RuntimeError("A side pass calls no step and no other rank.")


def _do_nothing(*args: Any, **kwargs: Any) -> None:
    pass
