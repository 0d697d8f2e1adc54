"""Whether training goes on with weights that were put in place as a validation began."""

from collections.abc import Callable

from torch import Tensor
from torch.optim import Optimizer

from lit_guide.callbacks._guard.run import Run
from lit_guide.callbacks.checks.mode.fingerprints import changed, saved_state
from lit_guide.callbacks.checks.mode.parts import trained_by
from lit_guide.callbacks.checks.mode.state_changes import State, state_of


class LastingSwap:
    """Follows such weights to the next update, and then for one more batch as a control.

    What is edited between ordinary steps too, as by a mask or a renormalization, was no swap.

    Attributes:
        swapped_in: The weights that changed as the latest validation began, as they were then.
        step: The step at which training went on with them.
    """

    def __init__(self, run: Run, is_excused: Callable[[str, Tensor], bool]) -> None:
        self._run, self._is_excused = run, is_excused
        self.swapped_in: State = {}
        self.step = self._batch = 0
        self._suspects: list[str] = []
        self._after_update: State = {}

    @property
    def is_open(self) -> bool:
        return bool(self.swapped_in or self._suspects)

    def before_update(self, optimizer: Optimizer) -> list[str]:
        """Returns the weights' names, once the swap is proven."""
        root = self._run.module
        if self._suspects and self._run.batches_started > self._batch:
            edited = changed(self._after_update, state_of(root, set(self._suspects)))
            return [name for name in self.close() if name not in edited]
        if self.swapped_in:
            swapped_in, self.swapped_in, trained = self.swapped_in, {}, trained_by(optimizer)
            names = [
                name
                for name, _, weight in saved_state(root)
                if name in swapped_in and id(weight) in trained
                if not self._is_excused(name, weight)
            ]
            if names and not changed(swapped_in, state_of(root, set(names))):
                self._suspects = names
                self.step, self._batch = self._run.step, self._run.batches_started
        return []

    def after_update(self) -> None:
        if self._suspects:
            self._after_update = state_of(self._run.module, set(self._suspects))

    def close(self) -> list[str]:
        """Returns the suspects, for when no ordinary step is left that could clear them."""
        suspects, self._suspects, self._after_update = self._suspects, [], {}
        return suspects
