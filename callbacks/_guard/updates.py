"""Sees every optimizer apply its gradients, whoever steps it."""

from collections.abc import Callable
from typing import Any

from torch.compiler import is_dynamo_compiling
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from lit_guide.callbacks._guard.run import Run


class UpdateHooks:
    """Sends `on_before_update` and `on_after_update`, through torch's global hooks.

    An optimizer that another one wraps stays out of sight, so each update is seen once.
    """

    def __init__(self, run: Run, may_stop: Callable[[Optimizer], None]) -> None:
        self._run = run
        self._may_stop = may_stop
        self._depth = 0
        self._has_updated = False
        self._handles = (
            register_optimizer_step_pre_hook(self._before),
            register_optimizer_step_post_hook(self._after),
        )

    def start_batch(self) -> None:
        # A step that raised, in code that caught the exception, never came back up.
        self._depth = 0
        if self._has_updated:
            self._has_updated = False
            self._run.losses.clear()

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()

    def _before(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        if is_dynamo_compiling() or self._run.activity != "training":
            return None
        self._depth += 1
        if self._depth > 1:
            return None
        # This hook fires before the closure, in which Lightning runs the whole training step.
        if callable(kwargs.get("closure")):
            return args, {**kwargs, "closure": self._followed(kwargs["closure"], optimizer)}
        if len(args) == 2 and callable(args[1]):
            return (args[0], self._followed(args[1], optimizer)), kwargs
        self._gradients_are_final(optimizer)
        return None

    def _after(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if is_dynamo_compiling() or not self._depth:
            return
        self._depth -= 1
        if not self._depth and self._run.handlers["on_after_update"]:
            self._run.send("on_after_update", optimizer)

    def _followed(self, closure: Callable[..., Any], optimizer: Optimizer) -> Callable[..., Any]:
        is_first = True

        def closure_then_event(*args: Any, **kwargs: Any) -> Any:
            nonlocal is_first
            # An optimizer that steps inside the closure is one of its own, not a wrapped one.
            depth, self._depth = self._depth, 0
            loss = closure(*args, **kwargs)
            self._depth = depth
            if is_first:
                is_first = False
                self._gradients_are_final(optimizer)
            return loss

        return closure_then_event

    def _gradients_are_final(self, optimizer: Optimizer) -> None:
        self._has_updated = True
        self._run.send("on_before_update", optimizer)
        self._may_stop(optimizer)
