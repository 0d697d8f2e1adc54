"""Tells the buffers that a model computes with from those that only keep score."""

from typing import Any

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary
from typing_extensions import override

from lit_guide.callbacks._guard.events import Observer
from lit_guide.callbacks._guard.run import Run
from lit_guide.callbacks._guard.tracing import Operation
from lit_guide.callbacks.checks.mode.fingerprints import saved_state
from lit_guide.callbacks.checks.mode.parts import has_weights, keeps_running_statistics

_OVERWRITES = frozenset({"copy_", "zero_", "fill_"})
_TO_NUMBERS = frozenset({"item", "__float__", "__int__", "__bool__"})


class BufferUse(Observer):
    """Follows each buffer's values through a traced batch, until they meet the weights.

    Attributes:
        in_training: The names of the buffers whose earlier values fed a training pass.
        anywhere: Those that fed any pass.
    """

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.in_training: set[str] = set()
        self.anywhere: set[str] = set()
        self._sources: WeakIdKeyDictionary | None = None

    @property
    def operations(self) -> frozenset[str] | None:  # type: ignore[override]
        """All of them, but only in a model that has such buffers."""
        return None if self._followed() else frozenset()

    @override
    def on_operation(self, operation: Operation) -> None:
        sources, result = self._followed(), operation.result
        values = (*operation.args, *operation.kwargs.values())
        inputs = _tensors(values[:1] if operation.reads_only_first else values)
        if operation.name in _OVERWRITES and inputs:
            sources.pop(inputs[0], None)
        names = frozenset().union(*(sources.get(tensor, ()) for tensor in inputs))
        if not names or operation.copies_no_values:
            return
        # A number can't be followed, but one that a network reads for itself steers it.
        if operation.name in _TO_NUMBERS and any(map(has_weights, operation.modules[-1:])):
            self._note(names)
        for output in _tensors((result,)):
            # Adding a loss to a running total in place doesn't make the total part of the model.
            is_update = output is inputs[0] and output in sources
            sources[output] = names
            meets_weights = any(isinstance(tensor, nn.Parameter) for tensor in inputs)
            if not is_update and (meets_weights or output.requires_grad):
                self._note(names)
                del sources[output]

    @override
    def on_trace_end(self) -> None:
        self._sources = None

    def _note(self, names: frozenset[str]) -> None:
        self.anywhere |= names
        if self.run.activity == "training":
            self.in_training |= names

    def _followed(self) -> WeakIdKeyDictionary:
        if self._sources is None:
            self._sources = WeakIdKeyDictionary()
            if any(module._buffers for module in self.run.module.modules()):
                for name, owner, tensor in saved_state(self.run.module):
                    is_known = name in self.in_training or keeps_running_statistics(owner)
                    if not is_known and not isinstance(tensor, nn.Parameter):
                        self._sources[tensor] = frozenset({name})
        return self._sources


def _tensors(values: tuple[Any, ...]) -> list[Tensor]:
    flat = (
        v for value in values for v in (value if isinstance(value, (list, tuple)) else (value,))
    )
    return [value for value in flat if isinstance(value, Tensor)]
