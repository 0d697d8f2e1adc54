"""Keeps the guard's code out of the compiler, where compiled code calls into it.

Whatever a compiled function calls is compiled too. Leaving the compiler splits a graph, which can
change its rounding and is an error under `fullgraph`, so it is done only where one ends anyway.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch._dynamo import compiled_autograd, eval_frame
from torch.optim import Optimizer

from lit_guide.callbacks._guard.attributes import with_nested
from lit_guide.callbacks._support import internals

_Function = TypeVar("_Function", bound=Callable[..., Any])
_GradientHook = Callable[[Tensor], Any]


def compiled_only_inline(function: _Function) -> _Function:
    """It can be part of a caller's graph, but gets none of its own, which would often recompile.

    That goes for its inner functions too, since marking one whenever it is made would be slow.
    """
    for code in with_nested(function.__code__):
        eval_frame.skip_code(code)
    return function


def never_compiled(function: _Function) -> _Function:
    """Like `torch.compiler.disable`, without its wrapper, which would slow every step."""
    if not hasattr(eval_frame, "set_code_exec_strategy"):
        # Before torch 2.7, no mark on a function covers the functions that it calls.
        return cast(_Function, torch.compiler.disable(function))
    # The first mark ends a caller's graph. The second then keeps the compiler out of the call.
    vars(function)["_torchdynamo_disable"] = True
    skip = eval_frame.FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame.FrameExecStrategy(skip, skip))
    return function


def as_gradient_hook(function: _GradientHook) -> _GradientHook:
    return partial(_gradient_hook, function)


@compiled_only_inline
def _gradient_hook(function: _GradientHook, tensor: Tensor) -> Any:
    # A backward pass ends a graph, unless it is compiled itself.
    if compiled_autograd.in_compiled_autograd_region:
        return function(tensor)
    return _call_uncompiled(function, tensor)


@never_compiled
def _call_uncompiled(function: _GradientHook, tensor: Tensor) -> Any:
    return function(tensor)


def step_ends_a_graph(optimizer: Optimizer, kwargs: dict[str, Any]) -> bool:
    if internals.is_lightnings_closure(kwargs.get("closure")):
        return True
    # This decorator, on most of torch's optimizers, breaks the graph before and after the step.
    code = getattr(getattr(type(optimizer).step, "__wrapped__", None), "__code__", None)
    return code is not None and code.co_name == "_use_grad"


def is_compiler_in_use() -> bool:
    """Whether the process has called `torch.compile`, even if the result hasn't run yet."""
    return any(map(callable, [*eval_frame.cached_backends.values()]))
