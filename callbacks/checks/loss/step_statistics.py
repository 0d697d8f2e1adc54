"""Finds an evaluation step that scales a layer's input by a statistic of the whole batch."""

from typing import Any

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary
from typing_extensions import override

from lit_guide.callbacks._guard.call_site import calling_line
from lit_guide.callbacks._guard.events import Observer
from lit_guide.callbacks._guard.nests import is_dense, named_tensors
from lit_guide.callbacks._guard.run import Run
from lit_guide.callbacks._guard.tracing import Operation
from lit_guide.callbacks.checks.loss.calls import OutermostCalls
from lit_guide.callbacks.checks.loss.graph import names

_REDUCTIONS = names("mean std var min max amin amax median")
_SCALINGS = names("sub __sub__ sub_ __isub__ div __truediv__ div_ __itruediv__")
_KEEPS = names(
    "add __add__ __radd__ mul __mul__ __rmul__ sqrt clamp clamp_min relu tanh float to detach "
    "view reshape flatten unsqueeze"
)


class StepStatistics(Observer):
    """Follows what the step computes between module calls, where a side pass can't reach.

    Attributes:
        line: Where samples were mixed on their way into a layer with weights, if they were.
    """

    operations = _REDUCTIONS | _SCALINGS | _KEEPS

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.line = ""
        self._seen = run.observer(OutermostCalls)
        self._statistics = WeakIdKeyDictionary()
        self._mixed = WeakIdKeyDictionary()

    @override
    def on_operation(self, operation: Operation) -> None:
        if self.run.activity == "training" or self._seen.is_in_call:
            return
        result, values = operation.result, [v for v in operation.args if isinstance(v, Tensor)]
        if operation.name in _REDUCTIONS:
            dim = operation.argument(1, "dim", operation.kwargs.get("axis"))
            is_reduction = len(values) == 1 and "other" not in operation.kwargs
            if is_reduction and self._reduces_batch(values[0], dim):
                self._statistics[result[0] if isinstance(result, tuple) else result] = True
        elif not isinstance(result, Tensor):
            return
        elif lines := [self._mixed[value] for value in values if value in self._mixed]:
            self._mixed[result] = lines[0]
        elif values and values[-1] in self._statistics:
            if values[0] in self._statistics:
                self._statistics[result] = True
            elif operation.name in _SCALINGS and self._holds_samples(values[0]):
                self._mixed[result] = calling_line()

    @override
    def on_module_start(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        if self._mixed and args and isinstance(args[0], Tensor) and args[0] in self._mixed:
            # A loss or a metric may standardize its batch, and so may a frozen feature extractor.
            learns = any(weight.requires_grad for weight in module.parameters())
            if learns and not module.training:
                self.line = self._mixed[args[0]]

    def _reduces_batch(self, values: Tensor, dim: Any) -> bool:
        dims = dim if isinstance(dim, list | tuple) else [dim]
        return (dim is None or 0 in dims) and self._holds_samples(values)

    def _holds_samples(self, values: Tensor) -> bool:
        if not is_dense(values) or values.ndim < 2 or len(values) < 2:
            return False
        fields = [field for field in named_tensors(self._seen.batch).values() if is_dense(field)]
        is_clear = self._seen.keeps_layout or values.shape[1] != len(values)
        return is_clear and {len(field) for field in fields if field.ndim} == {len(values)}
