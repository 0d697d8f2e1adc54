"""Sees every optimizer apply its gradients, whoever steps it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lit_guide.callbacks._guard import step_hooks
from lit_guide.callbacks._guard.compiler import compiled_only_inline, never_compiled
from lit_guide.callbacks._guard.run import Run


class UpdateHooks:
    """Sends `on_before_update` and `on_after_update`, through torch's global hooks.

    An optimizer that another one wraps stays out of sight, so each update is seen once.

    Attributes:
        depth: How many optimizers' steps are running inside each other.
        has_missed_a_step: Whether one ran in the middle of a compiled graph.
    """

    def __init__(self, run: Run, may_stop: Callable[[Optimizer], None]) -> None:
        self._run = run
        self._may_stop = may_stop
        self.depth = 0
        self.has_missed_a_step = False
        self._withheld: list[tuple[Tensor, Tensor | None]] = []
        self._weight_ids: set[int] = set()
        step_hooks.add(self)

    def note_weights(self) -> None:
        """For `owns`, which runs on threads that can't safely walk the module."""
        self._weight_ids = {id(weight) for weight in self._run.module.parameters()}

    def withhold_gradients(self, optimizer: Optimizer) -> None:
        """Makes the update that is about to run skip every weight. They are back after it."""
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                self._withheld.append((parameter, parameter.grad))
                parameter.grad = None

    def remove(self) -> None:
        step_hooks.remove(self)

    def owns(self, optimizer: Optimizer) -> bool:
        if optimizer in self._run.trainer.optimizers:
            return True
        # A gradient hook may step one, and on a GPU the backward pass has threads of its own.
        return torch._C._current_graph_task_id() != -1 and any(
            id(weight) in self._weight_ids
            for group in optimizer.param_groups
            for weight in group["params"]
        )

    def before(self, optimizer: Optimizer, args: Any, kwargs: Any) -> step_hooks.StepArguments:
        if self._run.activity != "training":
            return args, kwargs
        self.depth += 1
        if self.depth > 1:
            return args, kwargs
        is_named = callable(closure := kwargs.get("closure"))
        if not is_named and not (len(args) == 2 and callable(closure := args[1])):
            self._gradients_are_final(optimizer)
            return args, kwargs
        # This hook fires before the closure, in which Lightning runs the whole training step.
        closure = self._with_event(closure, optimizer)
        if is_named:
            return args, {**kwargs, "closure": closure}
        return (args[0], closure), kwargs

    def after(self, optimizer: Optimizer) -> None:
        if not self.depth:
            return
        self.depth -= 1
        while self._withheld and not self.depth:
            parameter, gradient = self._withheld.pop()
            parameter.grad = gradient
        if not self.depth and self._run.handlers["on_after_update"]:
            self._run.send("on_after_update", optimizer)

    def miss(self) -> None:
        if not self.depth:
            self.has_missed_a_step = True

    @compiled_only_inline
    def _with_event(self, closure: Callable[..., Any], optimizer: Optimizer) -> Callable[..., Any]:
        is_first = True

        # A plain function, since the compiler can't put `torch.enable_grad()` around a partial.
        def closure_then_event(*args: Any, **kwargs: Any) -> Any:
            nonlocal is_first
            # An optimizer that steps inside the closure is one of its own, not a wrapped one.
            depth, self.depth = self.depth, 0
            loss = closure(*args, **kwargs)
            self.depth = depth
            if is_first:
                is_first = False
                self._gradients_are_final(optimizer)
            return loss

        return closure_then_event

    @never_compiled
    def _gradients_are_final(self, optimizer: Optimizer) -> None:
        run = self._run
        run.send("on_before_update", optimizer)
        run.last_update = run.batches_started
        if run.unannounced or run.is_distributed:
            self._may_stop(optimizer)
