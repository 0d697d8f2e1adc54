"""The one value that the guard reads on every step: whether all gradients are finite."""

import math

import torch
from torch import Tensor
from torch.optim import Optimizer

from lit_guide.callbacks.checks.gradients.reading import stored_values


class FiniteFlag:
    """Tests all of an optimizer's gradients in one call, and waits for a device once.

    The norm from clipping can't stand in: hooks, plugins and wrappers may edit gradients after it.
    """

    def __init__(self) -> None:
        self._found = torch.zeros((), dtype=torch.float32, device="cpu")
        self._one = torch.ones_like(self._found)
        # The same memory, read without a call into torch.
        self._found_values = self._found.numpy().reshape(1).data
        self._suits_the_scalers_test = True

    def is_surely_finite(self, optimizer: Optimizer) -> bool:
        """Huge finite gradients may overflow here too, so False proves nothing."""
        gradients = []
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                if (gradient := parameter.grad) is not None:
                    gradients.append(gradient)
        if not gradients:
            return True
        if self._suits_the_scalers_test and gradients[0].is_cpu:
            try:
                # GradScaler's own test, in half the time of any reduction. A scale of one leaves
                # every bit and every version counter as it is.
                torch._amp_foreach_non_finite_check_and_unscale_(gradients, self._found, self._one)
            except RuntimeError:
                # Some gradient is sparse, complex, expanded or on another device.
                self._suits_the_scalers_test = False
            else:
                if not self._found_values[0]:
                    return True
                self._found_values[0] = 0
                return False
        return _has_finite_norm(gradients)


def _has_finite_norm(gradients: list[Tensor]) -> bool:
    dense = [each if each.layout is torch.strided else stored_values(each) for each in gradients]
    norms = list(torch._foreach_norm(dense))
    try:
        stacked = torch.stack(norms)
    except RuntimeError:
        # The model is spread over several devices.
        stacked = torch.stack([norm.to(norms[0].device) for norm in norms])
    return math.isfinite(stacked.detach().sum().item())
