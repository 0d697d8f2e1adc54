"""Whether training goes on with weights that were put in place as a validation began."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from lit_guide.callbacks._guard.check import Check
from lit_guide.callbacks._guard.stand_ins import Tap
from lit_guide.callbacks.checks.mode.fingerprints import changed, saved_state
from lit_guide.callbacks.checks.mode.parts import trained_by
from lit_guide.callbacks.checks.mode.state_changes import State, state_of

# Several, since a clamp doesn't move a weight in every step.
_CONTROL_STEPS = 3


class Swap(NamedTuple):
    """Weights that training went on with, and whether an ordinary step ruled out a constraint."""

    names: list[str]
    step: int
    is_proven: bool


class LastingSwap:
    """Follows such weights to the next update, and then for a few more steps as a control.

    What is edited ahead of ordinary steps too, as by a mask or a renormalization, was no swap.

    Attributes:
        swapped_in: The weights that changed as the latest validation began, as they were then.
    """

    def __init__(self, check: Check, is_excused: Callable[[str, Tensor], bool]) -> None:
        self._check, self._run, self._is_excused = check, check.run, is_excused
        self.swapped_in: State = {}
        self._suspects: list[str] = []
        self._step = self._controls = 0
        self._after_batch: State = {}
        self._has_seen_a_constraint = False
        self._tap: Tap | None = None

    @property
    def is_open(self) -> bool:
        return bool(self.swapped_in or self._suspects)

    def before_update(self, optimizer: Optimizer) -> Swap | None:
        root = self._run.module
        if self._after_batch:
            before, self._after_batch = self._after_batch, {}
            self._controls += 1
            if changed(before, state_of(root, set(self._suspects))):
                self._has_seen_a_constraint = True
                self.close()
            elif self._controls == _CONTROL_STEPS:
                return self.close()
        elif self.swapped_in:
            swapped_in, self.swapped_in, trained = self.swapped_in, {}, trained_by(optimizer)
            names = [
                name
                for name, _, weight in saved_state(root)
                if name in swapped_in and id(weight) in trained
                if not self._is_excused(name, weight)
            ]
            if names and not changed(swapped_in, state_of(root, set(names))):
                self._suspect(names)
        return None

    def close(self) -> Swap | None:
        """Ends the control, as when no ordinary step is left that could clear the suspects."""
        names, self._suspects, self._after_batch = self._suspects, [], {}
        if self._tap is not None:
            self._tap.remove()
            self._tap = None
        if not names or (self._has_seen_a_constraint and self._controls < _CONTROL_STEPS):
            return None
        return Swap(names, self._step, is_proven=self._controls > 0)

    def _suspect(self, names: list[str]) -> None:
        self.close()
        self._suspects, self._step, self._controls = names, self._run.step, 0
        # Edits in a batch's own hooks, such as a decay by hand, come before a validation too.
        self._tap = Tap(
            self._run.trainer.fit_loop.epoch_loop,
            "on_advance_end",
            lambda *_: self._run.call(self._check, self._after_batch_hooks),
        )

    def _after_batch_hooks(self) -> None:
        if self._suspects and not self._after_batch:
            self._after_batch = state_of(self._run.module, set(self._suspects))
