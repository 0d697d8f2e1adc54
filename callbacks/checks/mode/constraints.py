"""Finds the weights that a forward pass constrains, as with a mask, a clamp or a maximum norm."""

from torch import Tensor, nn
from typing_extensions import override

from lit_guide.callbacks._guard.events import Observer
from lit_guide.callbacks._guard.nests import storage_of
from lit_guide.callbacks._guard.run import Run
from lit_guide.callbacks._guard.tracing import Operation


class Constraints(Observer):
    """Evaluation applies such a constraint to the last update, just as the next step would have.

    Attributes:
        weights: The ids of the parameters that a forward pass was seen to write to.
    """

    operations = frozenset(
        {"__set__", "__setitem__", "__imul__", "__itruediv__", "copy_", "mul_", "div_", "renorm_"}
        | {"clamp_", "clip_", "clamp_min_", "clamp_max_", "masked_fill_", "fill_diagonal_"}
    )

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.weights: set[int] = set()
        self._by_storage: dict[int, nn.Parameter] | None = None

    @override
    def on_operation(self, operation: Operation) -> None:
        run, target = self.run, operation.argument(0, "input")
        # A manual step also runs its optimizers, and without training only a forward pass tells.
        if run.activity == "training":
            is_forward = bool(operation.modules) or run.module.automatic_optimization
        else:
            is_forward = bool(operation.modules) and run.command != "fit"
        if not is_forward or not isinstance(target, Tensor):
            return
        if operation.name == "__set__" and not _sets_data(*operation.args):
            return
        if isinstance(target, nn.Parameter):
            self.weights.add(id(target))
        elif not target.requires_grad and (weight := self._owner(target)) is not None:
            self.weights.add(id(weight))

    @override
    def on_trace_end(self) -> None:
        self._by_storage = None

    def _owner(self, view: Tensor) -> nn.Parameter | None:
        if self._by_storage is None:
            weights = (w for w in self.run.module.parameters() if not nn.parameter.is_lazy(w))
            self._by_storage = {storage_of(weight): weight for weight in weights}
            self._by_storage.pop(0, None)
        return self._by_storage.get(storage_of(view))


def _sets_data(target: Tensor, value: object) -> bool:
    """An assignment doesn't name its property, which may as well be `grad`."""
    if not isinstance(value, Tensor) or nn.parameter.is_lazy(target):
        return False
    return storage_of(value) == storage_of(target)
