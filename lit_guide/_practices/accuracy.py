"""The accuracy that ClassificationModule logs."""

import torch
from torch import Tensor
from torchmetrics import Metric
from typing_extensions import override


class ShareCorrect(Metric):
    """The share of labels whose class has the highest score.

    It equals torchmetrics' micro-averaged accuracy, whose update also counts false positives and
    negatives, on every training step.
    """

    higher_is_better = True
    full_state_update = False
    correct: Tensor
    labels: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.add_state("correct", torch.tensor(0), dist_reduce_fx="sum")
        self.add_state("labels", torch.tensor(0), dist_reduce_fx="sum")

    @override
    def update(self, preds: Tensor, target: Tensor) -> None:
        self._count(preds, target)

    def update_quickly(self, preds: Tensor, target: Tensor) -> None:
        """For a caller that computes only at the end. It skips torchmetrics' costly wrapper."""
        if self.update_called:
            self._count(preds, target)
        else:
            self.update(preds, target)

    @override
    def compute(self) -> Tensor:
        return self.correct / self.labels

    def _count(self, preds: Tensor, target: Tensor) -> None:
        classes = preds.argmax(1) if preds.ndim > target.ndim else preds
        self.correct.add_(classes.eq(target).count_nonzero())
        self.labels.add_(target.numel())
