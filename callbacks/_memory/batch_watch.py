"""Looks inside one batch, through global module hooks."""

import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from lit_guide.callbacks._memory import internals
from lit_guide.callbacks._memory.activations import Activations
from lit_guide.callbacks._memory.breakdown import gradients_by_parameter
from lit_guide.callbacks._memory.usage import Usage
from lit_guide.callbacks._support.module_hooks import ModuleHooks

_SECONDS_BETWEEN_GLANCES = 0.003


class BatchWatch:
    """Samples memory between layers, and in a training batch counts what it holds.

    Attributes:
        gradients: By parameter, the most bytes seen. Optimizers may take turns to have them.
        error: The first thing that went wrong in here. It must not reach the training.
    """

    def __init__(self, root: nn.Module, usage: Usage, activations: Activations | None) -> None:
        self.activations = activations
        self.gradients: Counter[str] = Counter()
        self.error: Exception | None = None
        self._root, self._usage = root, usage
        self._next_glance = 0.0
        hooks = ModuleHooks(self._safely(self._before), self._safely(self._after))
        self.before_backward = self._safely(self._before_backward)
        self.read_gradients = self._safely(self._read_gradients)
        self._cleanup = ExitStack()
        self._cleanup.callback(hooks.remove)
        # Code that is compiled while hooks are on is compiled again once they are off.
        self._cleanup.enter_context(internals.around_compiling(hooks.switch_off, hooks.switch_on))
        if activations is not None:
            self._cleanup.callback(activations.close)
        hooks.switch_on()

    def close(self) -> None:
        self._cleanup.close()

    def _safely(self, action: Callable[..., None]) -> Callable[..., None]:
        def call(*arguments: Any) -> None:
            if self.error is None and internals.is_plain_forward():
                try:
                    with internals.unobserved():
                        action(*arguments)
                except Exception as error:
                    self.error = error
                    if self.activations is not None:
                        self.activations.close()

        # After a graph break, hooks run amid compiled code.
        return torch.compiler.disable(call)

    def _before(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        if self.activations is not None:
            self.activations.enter(module, args)

    def _after(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        if self.activations is not None:
            self.activations.leave(output)
        if time.perf_counter() >= self._next_glance:
            self._usage.glance()
            self._next_glance = time.perf_counter() + _SECONDS_BETWEEN_GLANCES

    def _before_backward(self, loss: torch.Tensor) -> None:
        if self.activations is not None:
            self.activations.follow(loss)
        self._usage.glance()

    def _read_gradients(self) -> None:
        self.gradients |= gradients_by_parameter(self._root)
        self._usage.glance()
