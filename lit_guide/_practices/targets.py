"""Matching a task model's output to its target."""

from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch.core.hooks import DataHooks
from torch import Tensor, nn
from torch.nn import functional

from lit_guide.callbacks._support import internals
from lit_guide.callbacks._support.errors import InputError
from lit_guide.step_output import StepOutput

IGNORED = -100
# Python finds the extremes of this many sooner than torch does.
_FEW_LABELS = 256
Loss = Callable[[Tensor, Tensor], Tensor]


def score_values(output: Tensor, target: Tensor, loss: Loss | None) -> StepOutput:
    """Scores a regression. Shapes may differ only by dimensions of size 1."""
    if output.squeeze().shape != target.squeeze().shape:
        raise InputError(
            f"The model's output has shape {list(output.shape)} and the target "
            f"{list(target.shape)}, which would broadcast to a wrong loss or fail. Give the model "
            "one output per target value."
        )
    output, target = output.reshape(target.shape), target.to(output.dtype)
    return StepOutput((loss or functional.mse_loss)(output, target), output, target, len(target))


def moves_batches_plainly(module: Any) -> bool:
    """Whether batches reach the device unchanged, as they may not through a user's own hook."""
    data = module.trainer.datamodule if internals.has_trainer(module) else None
    owners = (type(owner) for owner in (module, data) if owner is not None)
    return all(o.transfer_batch_to_device is DataHooks.transfer_batch_to_device for o in owners)


class HostCopy:
    """Keeps a batch's target as it was on the CPU, so that checking it needn't wait for a GPU."""

    def __init__(self) -> None:
        self._pair: tuple[Tensor, Tensor, int] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {"_pair": None}

    def keep(self, on_host: Any, moved: Any) -> None:
        is_moved = isinstance(on_host, Tensor) and on_host.is_cpu and moved is not on_host
        # A tensor from inference mode doesn't count its edits, so its copy can't be trusted.
        is_trusted = is_moved and not moved.is_inference()
        self._pair = (on_host, moved, moved._version) if is_trusted else None

    def of(self, target: Tensor) -> Tensor:
        """The copy, or else the target itself, as after a hook has replaced or edited it."""
        if self._pair is None or self._pair[1] is not target or self._pair[2] != target._version:
            return target
        return self._pair[0]


class ClassScorer:
    """Scores a classification of samples, tokens or pixels."""

    def __init__(self, num_classes: int) -> None:
        self._num_classes = num_classes
        self._classes_come_last: bool | None = None

    def score(
        self, logits: Tensor, target: Tensor, readable: Tensor, loss: Any, prefer_last: bool
    ) -> StepOutput:
        """`readable` equals `target`. The checks read it, which waits unless it is on the CPU."""
        has_two_scores = logits.ndim > 1 and 2 in (logits.shape[1], logits.shape[-1])
        one_per_label = logits.numel() == target.numel() and not has_two_scores
        if loss is not None and self._num_classes == 2 and one_per_label:
            return self._score_one_logit(logits.reshape(-1), target.reshape(-1), readable, loss)
        criterion = functional.cross_entropy if loss is None else loss
        if target.is_floating_point() and target.shape == logits.shape:
            # Soft labels, as from mixup.
            logits = self._classes_second(logits, None, prefer_last)
            target = self._classes_second(target, None, prefer_last).to(logits.dtype)
            readable = self._classes_second(readable, None, prefer_last)
            if not bool(((readable.sum(1) - 1).abs() < 0.05).all()):
                raise InputError(
                    "Each sample has a label per class, and they don't add up to 1. For several "
                    "classes per sample, subclass GuideModule with a multilabel metric."
                )
            labels = target.argmax(1)
            return StepOutput(criterion(logits, target), logits, labels, labels.numel())

        if target.ndim == logits.ndim and target.ndim > 1:
            target = target.squeeze(-1 if target.shape[-1] == 1 else 1)
        logits = self._classes_second(logits, target.shape, prefer_last)
        labels = target.long()
        kept = self._check_labels(readable, getattr(loss, "ignore_index", IGNORED), labels.device)
        if kept is not None:
            logits, labels = logits.movedim(1, -1).flatten(0, -2)[kept], labels.flatten()[kept]
        count: float | Tensor = labels.numel()
        if not count:
            return StepOutput(logits.sum(), count=0)
        if isinstance(loss, nn.CrossEntropyLoss | nn.NLLLoss) and loss.weight is not None:
            # With class weights, torch's mean is over the labels' weights.
            count = loss.weight[labels].sum()
        return StepOutput(criterion(logits, labels), logits, labels, count)

    def _score_one_logit(
        self, logits: Tensor, target: Tensor, readable: Tensor, loss: Loss
    ) -> StepOutput:
        """For a binary loss such as BCEWithLogitsLoss. Metrics get a score for both classes."""
        labels = target.long()
        kept = self._check_labels(readable, IGNORED, labels.device)
        if kept is not None:
            logits, labels = logits[kept], labels[kept]
        takes_probability = isinstance(loss, nn.BCELoss) or loss is functional.binary_cross_entropy
        other = 1 - logits if takes_probability else torch.zeros_like(logits)
        both = torch.stack([other, logits], dim=1)
        return StepOutput(loss(logits, labels.to(logits.dtype)), both, labels, labels.numel())

    def _classes_second(
        self, logits: Tensor, labels: torch.Size | None, prefer_last: bool
    ) -> Tensor:
        """Takes [N, C, ...] as torch has it, or [N, ..., C] as token models have it."""
        shape, classes = logits.shape, self._num_classes
        second = len(shape) > 1 and shape[1] == classes and labels in (None, shape[:1] + shape[2:])
        last = len(shape) > 1 and shape[-1] == classes and labels in (None, shape[:-1])
        if not second and not last:
            given = "" if labels is None else f" and labels of shape {list(labels)}"
            raise InputError(
                f"The model's output has shape {list(shape)}, which doesn't fit "
                f"num_classes={classes}{given}. The model must give {classes} scores per label; "
                "correct its last layer or num_classes."
            )
        if second != last:
            self._classes_come_last = last
        # Both fit when a sequence happens to be as long as there are classes.
        elif self._classes_come_last is None:
            last = prefer_last and len(shape) == 3
        else:
            last = self._classes_come_last
        return logits.movedim(-1, 1) if last else logits

    def _check_labels(
        self, target: Tensor, also_ignored: int, device: torch.device
    ) -> Tensor | None:
        """Returns the flat places of the labels that count, or None if all do."""
        labels = _as_labels(target)
        if labels.is_cpu and labels.ndim == 1 and 0 < len(labels) <= _FEW_LABELS:
            values = labels.tolist()
            lowest, highest = min(values), max(values)
        else:
            lowest, highest = map(int, torch.aminmax(labels))
        if lowest >= 0 and highest < self._num_classes and not lowest <= also_ignored <= highest:
            return None
        kept = (labels != IGNORED) & (labels != also_ignored)
        outside = labels[kept & ((labels < 0) | (labels >= self._num_classes))]
        if len(outside):
            raise InputError(
                f"The label {int(outside[0])} is outside num_classes={self._num_classes}. Labels "
                f"must run from 0 to {self._num_classes - 1}, or be {IGNORED} to be ignored. "
                "Renumber them, raise num_classes, or give the loss an ignore_index."
            )
        return kept.flatten().nonzero()[:, 0].to(device, non_blocking=kept.is_cpu)


def _as_labels(target: Tensor) -> Tensor:
    if target.is_floating_point() and not torch.equal(target, target.round()):
        raise InputError(
            "The labels aren't whole numbers. Give class indices or one probability per class, "
            "or use RegressionModule."
        )
    return target.long()
