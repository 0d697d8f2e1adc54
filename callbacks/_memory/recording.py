"""One Trainer call: which batches are measured, and what has been learned so far."""

import warnings
from typing import Any

from lit_guide.callbacks._memory import internals
from lit_guide.callbacks._memory.activations import Activations
from lit_guide.callbacks._memory.batch_watch import BatchWatch
from lit_guide.callbacks._memory.breakdown import Breakdown
from lit_guide.callbacks._memory.sizes import elements_in, tensors_of
from lit_guide.callbacks._memory.usage import Usage

# A batch is also measured when it is this much larger than all before it.
_LARGER = 1.04
# Otherwise the run must be this many times as long as at the last one. An epoch's start needs less.
_LONGER, _LONGER_AT_EPOCH_START = 16, 4


class Recording:
    """Measures the first two training batches, then ever fewer.

    Attributes:
        phase: "training", "validation", "testing" or "prediction". Empty before the first.
        batch: The batch that is running, or None between batches.
        last_shapes: Those of the last measured batch.
        watch: What looks inside the running batch, if it is measured.
    """

    def __init__(self, trainer: Any, module: Any) -> None:
        self.trainer, self.module = trainer, module
        self.usage = Usage(trainer.strategy.root_device)
        self.breakdown = Breakdown()
        self.phase = ""
        self.batch: Any = None
        self.last_shapes: list[str] = []
        self.watch: BatchWatch | None = None
        self.batches = 0
        self._batch_size: int | None = None
        self._first_step: int | None = None
        self._last_measured = self._next_sample = self._most_elements = 0
        self._evaluations = 0
        self._trained: list[bool] = []
        self._is_new_phase = self._is_new_epoch = self._has_failed = self._has_stepped = False

    def enter(self, phase: str) -> None:
        self.stop_watching()
        self.phase, self._is_new_phase = phase, True
        self.usage.enter(phase)

    def start_epoch(self) -> None:
        self._is_new_epoch = True

    def start_train_batch(self, batch: Any) -> None:
        # The module's on_train_batch_start may have skipped the last one.
        self.stop_watching()
        self.batch = batch
        if self._first_step is None:
            self._first_step = self.trainer.global_step
        if self._has_failed:
            return
        try:
            if self._is_due(batch):
                with internals.unobserved():
                    self._watch_train_batch(batch)
        except Exception as error:
            self._give_up(error)

    def finish_train_batch(self) -> None:
        self.batch = None
        self.batches += 1
        if self.watch is not None:
            self.watch.read_gradients()
            self.collect()
        elif not self._has_stepped:
            # With accumulation, the optimizer's state comes later than the measured batches.
            self._has_stepped = self.trainer.global_step != self._first_step
            if self._has_stepped:
                self.collect()
        if self.batches >= self._next_sample:
            self._next_sample = self.batches + max(self.batches // 5, 1)
            self.usage.sample(self.batches)

    def start_eval_batch(self, batch: Any) -> None:
        self.batch = batch
        if self._is_new_phase and not self._has_failed:
            self._is_new_phase = False
            self._evaluations += 1
            # The first, second, fourth and so on. The others are likely to be the same.
            if self._evaluations.bit_count() == 1:
                self.watch = BatchWatch(self.module, self.usage, None)

    def finish_eval_batch(self) -> None:
        self.batch = None
        if self.watch is not None:
            self.stop_watching()
            self.usage.sample(self.batches)

    def collect(self) -> None:
        """Brings the breakdown up to date, with what has been seen of the running batch."""
        watch = self.watch
        self.stop_watching()
        if self._has_failed:
            return
        try:
            self.breakdown.read_state(self.module, self.trainer.optimizers)
            if watch is not None and watch.activations is not None:
                self.breakdown.add_gradients(self.module, watch.gradients)
                if internals.can_read_graphs():
                    self.breakdown.add_activations(watch.activations.most_held(), self._batch_size)
        except Exception as error:
            self._give_up(error)

    def stop_watching(self) -> None:
        if self.watch is not None:
            watch, self.watch = self.watch, None
            watch.close()
            if watch.error is not None:
                self._give_up(watch.error)

    def size_of(self, batch: Any) -> int | None:
        """The first tensor's first dimension, unless the loader's batch size is another of them."""
        shape = next((t.shape for _, t in tensors_of(batch) if t.ndim and not t.is_nested), ())
        loader = self.trainer.train_dataloader if self.phase == "training" else None
        stated = getattr(loader, "batch_size", None)
        return stated if not shape or stated in shape[:2] else shape[0]

    def _is_due(self, batch: Any) -> bool:
        elements = elements_in(batch)
        is_larger = elements > _LARGER * self._most_elements
        self._most_elements = elements if is_larger else self._most_elements
        longer = _LONGER
        if self._is_new_epoch:
            self._is_new_epoch = False
            longer = 0 if self._has_thawed() else _LONGER_AT_EPOCH_START
        return is_larger or self.batches >= longer * self._last_measured

    def _has_thawed(self) -> bool:
        """Whether other parameters are trained than when this was last asked."""
        before, self._trained = self._trained, [p.requires_grad for p in self.module.parameters()]
        return before != self._trained

    def _watch_train_batch(self, batch: Any) -> None:
        self._last_measured = self.batches
        self._batch_size, self.last_shapes = self.size_of(batch), shapes_of(batch)
        activations = Activations(self.module, batch, self.usage.device)
        self.watch = BatchWatch(self.module, self.usage, activations)

    def _give_up(self, error: Exception) -> None:
        self._has_failed = True
        warnings.warn(
            f"MemoryReport failed to measure a batch with {error!r}, and measures no more in this "
            "run. Training is not affected. Please report this to lit-guide.",
            stacklevel=1,
        )


def shapes_of(batch: Any) -> list[str]:
    """Each tensor as "batch['x'] float32 [32, 3, 224, 224]"."""
    return [
        f"{path} {str(t.dtype).removeprefix('torch.')} {'nested' if t.is_nested else [*t.shape]}"
        for path, t in tensors_of(batch, "batch")
    ]
