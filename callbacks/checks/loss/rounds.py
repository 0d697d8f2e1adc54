"""When batch-mixing repeats its side passes, which cost too much for every probe."""

from torch import nn

from lit_guide.callbacks._guard.run import Run
from lit_guide.callbacks.checks.gradients.reading import is_ordinary, sample

_FIRST_ROUTINE_STEP = 512
# A gate such as LayerScale's hides its block at first, and has mostly opened after this long.
_STEPS_TO_OPEN_A_GATE = 128
_CLOSED_GATE = 0.01


class Rounds:
    """A round tries every outermost module anew."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._first_step = self._timed_step = self._timed_epoch = self._operations_known = 0
        self._has_closed_gate = False

    def start(self) -> None:
        self._first_step = self._timed_step = self._run.step
        self._timed_epoch = self._run.trainer.current_epoch

    def note_gates(self, module: nn.Module) -> None:
        """Only the weights that a run starts with count."""
        if self._run.batches_started <= 1:
            self._has_closed_gate |= _has_closed_gate(module)

    def take(self) -> bool:
        """Whether one begins now. A mistake that begins late mostly brings new operations."""
        known, self._operations_known = self._operations_known, len(self._run.operations_seen)
        if is_due := self._is_due():
            self._timed_step, self._timed_epoch = self._run.step, self._run.trainer.current_epoch
        return is_due or self._operations_known > known

    def _is_due(self) -> bool:
        """For mixing that brings no new operation, or that small weights have hidden so far."""
        trainer, step = self._run.trainer, self._run.step
        earliest = _STEPS_TO_OPEN_A_GATE if self._has_closed_gate else _FIRST_ROUTINE_STEP
        return (
            self._timed_step == self._first_step < step
            or step >= max(4 * self._timed_step, earliest)
            or self._timed_epoch < trainer.current_epoch == (trainer.max_epochs or 0) - 1
            or self._timed_step < trainer.max_steps - 2 <= step
        )


def _has_closed_gate(module: nn.Module) -> bool:
    """Whether some trainable weight other than a bias is close to zero throughout."""
    return any(
        bool((sample(weight).float().abs() < _CLOSED_GATE).all())
        for name, weight in module.named_parameters()
        if is_ordinary(weight) and weight.requires_grad and "bias" not in name
    )
