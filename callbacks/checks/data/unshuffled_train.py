"""The rule unshuffled-train."""

from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from typing_extensions import override

from lit_guide.callbacks._guard.check import Check
from lit_guide.callbacks._support.searching import copy_of_vars
from lit_guide.callbacks.checks.data import structure
from lit_guide.callbacks.checks.data.batches import Batches, Pass

if TYPE_CHECKING:
    from lit_guide.callbacks._guard.run import Run

_LABEL_NAMES = ("targets", "labels", "y", "tensors[1]")


class UnshuffledTrain(Check):
    """Training data is never shuffled, and is ordered by label.

    Why it matters:
        Each batch then holds one class, so the model swings towards whichever came last and
        forgets the others. Batch normalization can even read the label from the batch.

    Failing:
        inputs, labels = samples(64).tensors
        order = labels.argsort()
        fit(Base(), DataLoader(TensorDataset(inputs[order], labels[order]), batch_size=8))

    Fixed:
        inputs, labels = samples(64).tensors
        order = labels.argsort()
        data = TensorDataset(inputs[order], labels[order])
        fit(Base(), DataLoader(data, batch_size=8, shuffle=True))

    Stays quiet on:
        Streams, custom samplers, datasets that shuffle themselves, a single batch and
        `overfit_batches`. Unshuffled data that isn't ordered by label gets a hint.

    Known false alarms and misses:
        It warns of classes that come one after another on purpose. The label is a batch's second
        item or one named like a label; with any other, there is only the hint.
    """

    rule = "unshuffled-train"

    def __init__(self, run: "Run") -> None:
        super().__init__(run)
        self._batches = self.observer(Batches)

    @override
    def on_train_epoch_end(self) -> None:
        # Only the second epoch shows whether a dataset shuffles itself.
        if self._batches.earlier_training:
            passes = zip(self._batches.earlier_training, self._batches.training, strict=False)
            for first, second in passes:
                if _is_sequential(second.loader) and _has_same_order(first, second):
                    self._judge(first)
            self.retire()

    @override
    def on_end(self) -> None:
        for reading in self._batches.training:
            self._judge(reading)

    def _judge(self, reading: Pass) -> None:
        if self.run.trainer.overfit_batches or not _is_sequential(reading.loader):
            return
        labels = np.asarray(reading.labels, dtype=float)
        # The first batches of a large set may all hold its first class.
        if len(np.unique(labels)) == 1:
            labels = _stored_labels(reading.loader)
        name, is_ordered = structure.name_of(reading.loader), _is_ordered(labels)
        self.report(
            name,
            f"The training samples of {name} are never shuffled"
            + (
                ", and are ordered by label.\n"
                "Batches hold one kind of label, so the model swings towards the latest."
                if is_ordered
                else ".\nEvery epoch has the same batches, which tends to generalize worse."
            ),
            "pass shuffle=True to the training DataLoader, or to its DistributedSampler.",
            severity=None if is_ordered else "hint",
        )


def _is_sequential(loader: Any) -> bool:
    return structure.is_in_order(structure.sampler_of(loader)) and len(loader) > 1


def _has_same_order(first: Pass, second: Pass) -> bool:
    """Augmentation changes the inputs, so one tensor that varies and comes again is enough."""
    batches = slice(min(len(first.ordered), len(second.ordered)))
    repeated = [
        first.sequence(path)
        for path in first.forms
        if np.array_equal(first.sequence(path, batches), second.sequence(path, batches))
    ]
    is_one_class = len(set(first.labels)) == 1
    return not first.forms or any(is_one_class or len(np.unique(same)) > 1 for same in repeated)


def _stored_labels(loader: Any) -> np.ndarray:
    found = [np.zeros(0)]
    for part in structure.parts_of(loader):
        held = {**copy_of_vars(part.dataset), **structure.stored_arrays(part.dataset)}
        labels = next((held[name] for name in _LABEL_NAMES if name in held), None)
        if isinstance(labels, torch.Tensor):
            labels = labels.detach().cpu().float().numpy()
        is_listed = isinstance(labels, list | np.ndarray) and len(labels) == len(part.dataset)
        if labels is not None and is_listed and isinstance(labels[0], int | float | np.number):
            found.append(np.asarray(labels, dtype=float)[part.indices])
    return np.concatenate(found)


def _is_ordered(labels: np.ndarray) -> bool:
    if len(labels) < 16 or not np.isfinite(labels).all():
        return False
    counts, steps = np.unique(labels, return_counts=True)[1], np.diff(labels)
    if len(counts) > len(labels) / 2:
        # Whole numbers that all differ are more likely an index than a target.
        is_measured = (labels != labels.round()).any()
        return bool(is_measured and ((steps >= 0).all() or (steps <= 0).all()))
    changes_if_shuffled = len(labels) * (1 - ((counts / len(labels)) ** 2).sum())
    changes = np.count_nonzero(steps)
    return bool(
        changes_if_shuffled >= 7 and changes <= min(changes_if_shuffled / 3, 3 * len(counts))
    )
