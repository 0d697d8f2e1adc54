"""Whether a parameter that gets no gradient nevertheless affects a result."""

from typing import Any

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary
from typing_extensions import override

from lit_guide.callbacks._guard.events import Observer
from lit_guide.callbacks._guard.nests import named_tensors
from lit_guide.callbacks._guard.run import Run
from lit_guide.callbacks._guard.tracing import Operation
from lit_guide.callbacks._support import internals
from lit_guide.callbacks.checks.gradients.ledger import Ledger
from lit_guide.callbacks.checks.loss.graph import leaves_behind

_MOST_TRACES = 8
_LEAVE_TORCH = frozenset({"backward", "item", "__float__", "numpy", "__array__", "tolist"})


class Influence(Observer):
    """Follows the values of parameters without a gradient through a traced batch.

    This tells a layer that is cut off from the loss from one whose output is only dropped.

    Attributes:
        ran: Those that a module computed with.
        ran_in_train_mode: Those that it did so with in train mode.
        mattered: Those whose values reached a loss, a logged number or NumPy.
    """

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._ledger = run.observer(Ledger)
        self.ran: set[Tensor] = set()
        self.ran_in_train_mode: set[Tensor] = set()
        self.mattered: set[Tensor] = set()
        self._suspects: list[Tensor] = []
        # For each tensor: a bit for each suspect behind it, and whether it has met other data.
        self._marks = WeakIdKeyDictionary()
        self._loss_bits = self._read_bits = self._dropped_bits = 0
        self._traces = 0
        self._is_first_batch = True

    @property
    def operations(self) -> frozenset[str] | None:  # type: ignore[override]
        return None if self._suspects else frozenset()

    @override
    def on_train_batch_start(self, batch: Any) -> None:
        if self._is_first_batch or self._traces >= _MOST_TRACES:
            self._is_first_batch = False
            return
        self._suspects = [
            parameter
            for parameter, entry in self._ledger.entries.items()
            if not entry.has_gradient and parameter not in self.mattered
        ]
        for index, parameter in enumerate(self._suspects):
            self._marks[parameter] = (1 << index, parameter.numel() == 1)

    @override
    def on_operation(self, operation: Operation) -> None:
        name, inputs = operation.name, operation.tensors_read()
        bits, met_data = 0, bool(operation.modules)
        for tensor in inputs:
            own_bits, own_met_data = self._marks.get(tensor, (0, True))
            bits, met_data = bits | own_bits, met_data or own_met_data
        if not bits:
            return
        if name == "grad" and operation.kwargs.get("create_graph"):
            dropped = self._dropped_by(operation)
            bits &= ~dropped
            self._dropped_bits |= dropped
        outputs = inputs[:1] if name == "__setitem__" else operation.result
        for output in named_tensors(outputs).values():
            self._marks[output] = (bits, met_data)
        if operation.modules and isinstance(operation.result, Tensor | tuple):
            self._note_use(operation.modules[-1], inputs)
        # Lightning detaches each loss and each logged value.
        if met_data and (name in _LEAVE_TORCH or (name == "detach" and inputs[0].numel() == 1)):
            self._read_bits |= bits
            if name == "backward" or internals.running_hook(self.run.module) != "training_step":
                self._loss_bits |= bits

    @override
    def on_trace_end(self) -> None:
        self._traces += bool(self._suspects)
        # An energy may be logged while only its slope is trained.
        bits = self._loss_bits | self._read_bits & ~self._dropped_bits
        self.mattered.update(p for i, p in enumerate(self._suspects) if bits >> i & 1)
        self._forget()

    @override
    def on_train_batch_end(self, outputs: Any, batch: Any) -> None:
        self._forget()

    def _note_use(self, module: nn.Module, inputs: list[Tensor]) -> None:
        """Leaves out an expert that is given no samples, and `0 * p.sum()` for DDP's sake."""
        if not all(tensor.numel() for tensor in inputs):
            return
        if len(inputs) > 1 or any(inputs[0] is own for own in module.parameters(recurse=False)):
            used = [tensor for tensor in inputs if tensor in self._ledger.entries]
            self.ran.update(used)
            if module.training:
                self.ran_in_train_mode.update(used)

    def _dropped_by(self, derivative: Operation) -> int:
        """The suspects that it doesn't depend on, though nothing cuts them off: added constants."""
        before = leaves_behind(named_tensors(derivative.args[0]).values())
        dropped = before - leaves_behind(named_tensors(derivative.result).values())
        return sum(1 << i for i, p in enumerate(self._suspects) if p in dropped)

    def _forget(self) -> None:
        if self._suspects:
            self._suspects, self._marks = [], WeakIdKeyDictionary()
            self._loss_bits = self._read_bits = self._dropped_bits = 0
