"""Hooks on a parameter's gradient that leave no cost behind."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from lit_guide.callbacks._guard.compiler import as_gradient_hook


class GradientHook:
    """Calls `function` with each gradient that reaches a parameter, until it is removed."""

    def __init__(self, parameter: Tensor, function: Callable[[Tensor], Any]) -> None:
        self._parameter = parameter
        self._handle = parameter.register_hook(as_gradient_hook(function))

    def remove(self) -> None:
        self._handle.remove()
        # Every backward pass would go on calling into Python, only to find the table empty.
        if not self._parameter._backward_hooks:
            self._parameter._backward_hooks = None
