"""Follows one parameter's gradient from one step of an optimizer to its next."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from lit_guide.callbacks._guard.compiler import as_gradient_hook
from lit_guide.callbacks._support.module_hooks import is_capturing
from lit_guide.callbacks.checks.gradients.gradient_hook import GradientHook
from lit_guide.callbacks.checks.gradients.reading import sample

# Fewer values than this can be in proportion by chance, as in the bias of two classes.
_VALUES_FOR_A_PROPORTION = 4


class Trail:
    """Knows whether anything but backward passes has touched a gradient.

    It compares values, because writes through `.data` leave no other mark, and it uses tensor
    hooks, because Lightning sends no hook for a bare `loss.backward()`.

    Attributes:
        values: A sample of the gradient as it was last left, or None once it was touched.
        backward_passes: How many have added to it.
    """

    def __init__(self, parameter: Tensor, values: Tensor, safely: Callable[..., Any]) -> None:
        self.parameter = parameter
        self.values: Tensor | None = values
        self.backward_passes = 0
        self._safely = safely
        self._before = GradientHook(parameter, lambda _: safely(self._before_adding))
        self._after: RemovableHandle | None = None

    def remove(self) -> None:
        self._before.remove()
        if self._after is not None:
            self._after.remove()

    def accept_current_values(self) -> None:
        if self.values is not None and self.backward_passes:
            self.values = self._current()

    def share_kept(self, loss_scale: float) -> float | None:
        """How much of the summed gradient is left: 1 if all, None if it was set by hand."""
        now, then = self._current(), self.values
        if now is None or then is None or now.shape != then.shape or not now.any():
            return None
        limit = now.abs().max()
        for summed in (then, then / loss_scale):
            if torch.equal(now, summed):
                return 1.0
        if (factor := proportion(now, then)) is not None:
            return factor
        is_clamped = torch.equal(now, (then / loss_scale).clamp(-limit, limit))
        return 1.0 if is_clamped and _is_varied(then) else None

    def _current(self) -> Tensor | None:
        return None if self.parameter.grad is None else sample(self.parameter.grad)

    def _before_adding(self) -> None:
        if self.values is not None and not is_capturing():
            now = self._current()
            if now is None or not torch.equal(now, self.values) or not now.any():
                self.values = None
            elif self._after is None and self.parameter.requires_grad:
                # Only now, because such a hook slows every backward pass even once it is removed.
                self._after = self.parameter.register_post_accumulate_grad_hook(
                    as_gradient_hook(lambda _: self._safely(self._after_adding))
                )

    def _after_adding(self) -> None:
        if not is_capturing():
            self.backward_passes += 1
            self.accept_current_values()


def proportion(now: Tensor, then: Tensor) -> float | None:
    """The positive factor that turns `then` into `now`, if there clearly is one."""
    if now.shape != then.shape or not _is_varied(then):
        return None
    tolerance = max(4 * torch.finfo(now.dtype).eps, 1e-5)
    now, then = now.float(), then.float()
    factor = float(now.norm() / then.norm())
    return factor if factor > 0 and torch.allclose(now, then * factor, tolerance, 0) else None


def _is_varied(values: Tensor) -> bool:
    return len(values.abs().unique()) >= _VALUES_FOR_A_PROPORTION
