"""The memory report's uses of torch's private attributes. Each function has a test of its own."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch._C._autograd import SavedTensor
from torch._dynamo.callback import callback_handler
from torch.utils._pytree import tree_leaves

# The nodes that stand for parameters all have a number above this.
_NO_NUMBER = 2**63


def can_read_graphs() -> bool:
    """Whether this torch shows saved tensors as they are. Unpacking one may rerun its layers."""
    return hasattr(SavedTensor, "data")


def next_node_number() -> int:
    """Autograd numbers its nodes in the order in which they are made."""
    return torch.autograd._get_sequence_nr()


def node_number(node: Any) -> int | None:
    """None for a node that only accumulates a leaf's gradient."""
    number = node._sequence_nr()
    return number if number < _NO_NUMBER else None


def base_of(tensor: Tensor) -> Tensor:
    """The tensor that this is a view of, or else itself."""
    return tensor if tensor._base is None else tensor._base


def saved_by(node: Any) -> Iterator[Tensor]:
    """The tensors that one node of the autograd graph keeps for the backward pass."""
    kind: Any = type(node)
    for name in _saved_names(kind):
        # A custom function refuses once a backward pass has freed its tensors.
        with suppress(RuntimeError):
            yield from _unwrap(getattr(node, name))
    # Custom functions may also keep tensors as attributes of their context.
    for value in getattr(node, "__dict__", {}).values():
        if isinstance(value, Tensor):
            yield value


@lru_cache(maxsize=1024)
def _saved_names(kind: Any) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def _unwrap(saved: Any) -> Iterator[Tensor]:
    for entry in saved if isinstance(saved, (tuple, list)) else [saved]:
        if not isinstance(entry, SavedTensor):
            continue
        data = entry.data  # type: ignore[attr-defined]
        if isinstance(data, Tensor):
            yield data
        elif data is not None:
            yield from (leaf for leaf in tree_leaves(data) if isinstance(leaf, Tensor))
            yield from _checkpoint_inputs(entry.unpack_hook)  # type: ignore[attr-defined]


def _checkpoint_inputs(unpack: Any) -> Iterator[Tensor]:
    """A checkpointed region keeps only its inputs, in a frame that its unpack hook captures."""
    if getattr(unpack, "__module__", "") == "torch.utils.checkpoint":
        for cell in unpack.__closure__ or ():
            frame = cell.cell_contents
            yield from _unwrap(getattr(frame, "saved_args", ()))
            # Where earlier versions of torch kept them.
            if (saver := getattr(frame, "input_saver", None)) is not None:
                yield from saved_by(saver.grad_fn)


def may_hook_saved_tensors() -> bool:
    """Whether a saved-tensor hook is allowed here, and would displace no other."""
    autograd = torch._C._autograd
    if autograd._saved_tensors_hooks_get_disabled_error_message() is not None:
        return False
    top = getattr(autograd, "_top_saved_tensors_default_hooks", None)
    return top is not None and top(True) is None


def is_plain_forward() -> bool:
    """False under `torch.func`, and while a backward pass repeats checkpointed layers."""
    return not torch._C._are_functorch_transforms_active() and (
        torch._C._current_graph_task_id() == -1
    )


def unobserved() -> AbstractContextManager[Any]:
    """Hides what is done to tensors from tensor subclasses and from the guard's tracer."""
    return torch._C.DisableTorchFunction()


def inner_tensors(tensor: Tensor) -> list[Tensor]:
    """The dense tensors that a sparse, jagged or sharded tensor is made of."""
    if tensor.layout == torch.sparse_coo:
        return [tensor._indices(), tensor._values()]
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.crow_indices(), tensor.col_indices(), tensor.detach().values()]
    if tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        return [tensor.ccol_indices(), tensor.row_indices(), tensor.detach().values()]
    if hasattr(tensor, "__tensor_flatten__"):
        inner = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
        return [part for part in inner if isinstance(part, Tensor)]
    return []


@contextmanager
def around_compiling(start: Callable[[], None], end: Callable[[], None]) -> Iterator[None]:
    """Calls these whenever `torch.compile` starts and ends work on a function."""
    first = callback_handler.register_start_callback(lambda *_: start())
    last = callback_handler.register_end_callback(lambda *_: end())
    try:
        yield
    finally:
        # torch.compiler.reset() may have removed them.
        with suppress(ValueError):
            callback_handler.remove_start_callback(first)
            callback_handler.remove_end_callback(last)


def records_allocations() -> bool:
    """Whether the user has switched on the CUDA allocator's history."""
    return getattr(torch._C, "_cuda_isHistoryEnabled", lambda: False)()


def dump_allocator_snapshot(path: str) -> None:
    torch.cuda.memory._dump_snapshot(path)
