"""Keeps the guard's code out of the compiler, where compiled code calls into it.

Whatever a compiled function calls is compiled too. Leaving the compiler splits a graph, which can
change its rounding and is an error under `fullgraph`, so it is done only where one ends anyway.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._dynamo import compiled_autograd, eval_frame
from torch.optim import Optimizer

_Function = TypeVar("_Function", bound=Callable[..., Any])
_GradientHook = Callable[[Tensor], Any]


def never_compiled(function: _Function) -> _Function:
    return torch.compiler.disable(function)


def as_gradient_hook(function: _GradientHook) -> _GradientHook:
    """A backward pass ends a graph, unless it is compiled itself."""

    def hook(tensor: Tensor) -> Any:
        if compiled_autograd.in_compiled_autograd_region:
            return function(tensor)
        return _call_uncompiled(function, tensor)

    return hook


# One wrapper for all hooks, since making one takes as long as a small model's backward pass.
@never_compiled
def _call_uncompiled(function: _GradientHook, tensor: Tensor) -> Any:
    return function(tensor)


def step_ends_a_graph(optimizer: Optimizer, kwargs: dict[str, Any]) -> bool:
    # Lightning's closure is a partial, and so is the guard's wrapper. Neither can be captured.
    if isinstance(kwargs.get("closure"), partial):
        return True
    # The decorator that reads this option breaks the graph before and after the step.
    is_torchs = str(type(optimizer).step.__module__).startswith("torch.optim.")
    return is_torchs and "differentiable" in optimizer.defaults


def is_compiler_in_use() -> bool:
    """Whether the process has called `torch.compile`, even if the result hasn't run yet."""
    return any(map(callable, [*eval_frame.cached_backends.values()]))
