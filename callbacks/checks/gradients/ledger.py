"""Whether each trainable parameter has had a gradient, an optimizer and a change."""

import weakref
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from typing_extensions import override

from lit_guide.callbacks._guard.events import Observer
from lit_guide.callbacks._guard.run import Run
from lit_guide.callbacks._support.module_hooks import is_capturing
from lit_guide.callbacks.checks.gradients.gradient_hook import GradientHook
from lit_guide.callbacks.checks.gradients.reading import (
    is_nonzero,
    is_ordinary,
    named_parameters,
    parameters_of,
    sample,
    stored_values,
)

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def fingerprint(parameter: Tensor) -> Tensor:
    """The sum of the bits shows a change anywhere, and a sample shows changes that cancel in it."""
    values = stored_values(parameter)
    bits = values.view(_INTEGERS[values.element_size()])
    return torch.cat([sample(bits), bits.sum(dtype=bits.dtype).reshape(1)])


def has_fingerprint(parameter: Tensor, earlier: Tensor) -> bool:
    now = fingerprint(parameter)
    return torch.equal(now, earlier.to(now.device))


@dataclass(eq=False)
class Entry:
    """One parameter's history since it became trainable.

    Attributes:
        since: The ledger's step at which it was first seen.
        start: The fingerprint that it had then, or None once it has changed.
        was_reached: Whether a backward pass came by, if only with zeros.
        has_gradient: Whether it has had one that isn't zero.
        unread: The same, while that is still on the device.
        was_offered: Whether it had such a gradient when its optimizer stepped. None if not seen.
        has_optimizer: Whether it has been seen in one.
    """

    parameter: Tensor
    name: str
    since: int
    start: Tensor | None
    was_reached: bool = False
    has_gradient: bool = False
    unread: Tensor | None = None
    was_offered: bool | None = None
    has_optimizer: bool = False
    hook: GradientHook | None = None

    @property
    def has_changed(self) -> bool:
        return self.start is None

    def unhook(self) -> None:
        if self.hook is not None:
            self.hook.remove()
            self.hook = self.unread = None


class Ledger(Observer):
    """Keeps an entry for each parameter. One that has had a gradient and changed costs no more.

    A hook stays on each parameter until its first gradient, so that none is missed between probes.
    """

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.entries: dict[Tensor, Entry] = {}
        self.stepped: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self.epochs = self._batches = 0
        self._first_batch: int | None = None

    @property
    def steps(self) -> int:
        """Unlike `global_step`, this goes on when no optimizer steps."""
        return self._batches // self.run.trainer.accumulate_grad_batches

    @override
    def on_train_batch_start(self, batch: Any) -> None:
        if self._first_batch is None:
            self._first_batch = self.run.trainer.fit_loop.total_batch_idx
        self._count_batches(unfinished=1)
        earlier, self.entries = self.entries, {}
        for parameter, name in named_parameters(self.run.module).items():
            if parameter in earlier:
                self.entries[parameter] = earlier.pop(parameter)
            elif parameter.requires_grad and is_ordinary(parameter):
                entry = Entry(parameter, name, self.steps, fingerprint(parameter))
                entry.hook = GradientHook(
                    parameter, partial(self.run.call, self, self._note, entry)
                )
                self.entries[parameter] = entry
        for replaced in earlier.values():
            replaced.unhook()

    @override
    def on_before_update(self, optimizer: Optimizer) -> None:
        if optimizer in self.stepped and not self.run.is_probed:
            return
        self.stepped.add(optimizer)
        for parameter in parameters_of(optimizer):
            if (entry := self.entries.get(parameter)) is not None:
                entry.has_optimizer = True
                # This also sees gradients that were set by hand or came from another rank.
                if self.run.is_probed and not entry.was_offered:
                    entry.was_offered = is_nonzero(parameter.grad)
                    entry.has_gradient |= entry.was_offered
                    entry.was_reached |= parameter.grad is not None

    @override
    def on_train_batch_end(self, outputs: Any, batch: Any) -> None:
        self._catch_up()

    @override
    def on_train_epoch_end(self) -> None:
        self.epochs += 1
        self._count_batches()

    @override
    def on_end(self) -> None:
        self._catch_up()

    @override
    def close(self) -> None:
        for entry in self.entries.values():
            entry.unhook()

    def groups(self) -> dict[Tensor, tuple[Optimizer, dict[str, Any]]]:
        """Each parameter's optimizer and group, with a preference for one that has stepped."""
        return {
            parameter: (optimizer, group)
            for optimizer in (*self.run.trainer.optimizers, *self.stepped)
            for group in optimizer.param_groups
            for parameter in group["params"]
        }

    def _note(self, entry: Entry, gradient: Tensor | None) -> None:
        if gradient is None or not self.run.trainer.training:
            return
        entry.was_reached = True
        if is_capturing() or _is_batched(gradient):
            entry.has_gradient = True
        else:
            found = stored_values(gradient).any()
            entry.unread = found if entry.unread is None else entry.unread | found

    def _count_batches(self, unfinished: int = 0) -> None:
        if self._first_batch is not None:
            begun = self.run.trainer.fit_loop.total_batch_idx + 1 - self._first_batch
            self._batches = begun - unfinished

    def _catch_up(self) -> None:
        self._count_batches()
        for entry in self.entries.values():
            if entry.unread is not None:
                entry.has_gradient |= bool(entry.unread)
                entry.unread = None
            if entry.has_gradient:
                entry.unhook()
            if entry.start is not None and not has_fingerprint(entry.parameter, entry.start):
                entry.start = None
        # An optimizer that steps only between probes matters for what hasn't changed yet.
        is_settled = all(entry.has_changed for entry in self.entries.values())
        self.listen_on_every_step(*(() if is_settled else ("on_before_update",)))


def _is_batched(gradient: Tensor) -> bool:
    """Under vmap, as in a vectorized Jacobian, values can't leave the transform."""
    return (
        torch._C._are_functorch_transforms_active()
        or torch._C._functorch.is_legacy_batchedtensor(gradient)
    )
