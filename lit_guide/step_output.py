"""What a module's `step` returns."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor


@dataclass(frozen=True)
class StepOutput:
    """One batch's loss, and what its metrics need.

    Attributes:
        loss: The batch's mean loss, as a scalar tensor.
        preds: The first argument of each metric's `update`.
        target: The second argument of each metric's `update`.
        count: What the loss is a mean over, such as samples or tokens. None is the batch size.
            Epoch losses and accumulated gradients are weighted by it.
    """

    loss: Tensor
    preds: Any = None
    target: Any = None
    count: float | Tensor | None = None
