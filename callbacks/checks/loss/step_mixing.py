"""Finds an evaluation step that mixes its samples on their way into a layer."""

from typing import Any, NamedTuple

from torch import Size, Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary
from typing_extensions import override

from lit_guide.callbacks._guard.call_site import calling_line
from lit_guide.callbacks._guard.events import Observer
from lit_guide.callbacks._guard.nests import is_dense, named_tensors
from lit_guide.callbacks._guard.run import Run
from lit_guide.callbacks._guard.tracing import Operation
from lit_guide.callbacks.checks.loss.calls import OutermostCalls
from lit_guide.callbacks.checks.loss.graph import names

_REDUCTIONS = names("mean std var min max amin amax median sum")
_SCALINGS = names("sub __sub__ sub_ __isub__ div __truediv__ div_ __itruediv__")
_RESHAPES = names("view reshape")
_PICKS = names("__getitem__ select unbind")
_CUTS = names("__getitem__ split chunk tensor_split narrow")
_KEEPS = names(
    "add __add__ __radd__ mul __mul__ __rmul__ sqrt clamp clamp_min relu tanh float to detach "
    "flatten unsqueeze squeeze contiguous expand expand_as"
)
# These may also pool the batch into one set, which leaves no samples to mix.
_COMBINES = names("matmul __matmul__ bmm einsum cat transpose permute")
# Each with the position of its `dim`.
_NORMALIZES = {"softmax": 1, "log_softmax": 1, "normalize": 2}
_FOLLOWED = _REDUCTIONS.union(_SCALINGS, _RESHAPES, _KEEPS, _COMBINES, _NORMALIZES)
_READS_SEQUENCES = (
    nn.RNNBase,
    nn.MultiheadAttention,
    nn.TransformerEncoderLayer,
    nn.TransformerDecoderLayer,
)


class Kind(NamedTuple):
    """What was done to a layer's input, and what to do instead."""

    account: str
    fix: str


class Mixing(NamedTuple):
    """How samples were mixed, and at which of the user's lines."""

    kind: Kind
    line: str


_SCALED = Kind(
    "scaled by a statistic of its whole batch",
    "use each sample's own statistics, or fixed ones from the training set.",
)
_NORMALIZED = Kind(
    "made from a softmax or a norm over the batch",
    "take it over time, classes or features, and not over dim=0.",
)
_RESHAPED = Kind(
    "reshaped from (batch, time) to (time, batch)",
    "swap the axes with transpose(0, 1); view and reshape deal the values out anew.",
)


class StepMixing(Observer):
    """Follows what the step computes between module calls, where a side pass can't reach.

    Attributes:
        mixing: Set once mixed samples have gone into a layer with weights.
    """

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.mixing: Mixing | None = None
        self._seen = run.observer(OutermostCalls)
        # Weights, adjacency matrices and single samples may be as long as the batch by chance.
        self._from_batch = WeakIdKeyDictionary()
        self._statistics = WeakIdKeyDictionary()
        self._mixed = WeakIdKeyDictionary()

    @property
    @override
    def operations(self) -> frozenset[str] | None:  # type: ignore[override]
        return frozenset() if self.run.activity == "training" else None

    @override
    def on_traced_eval_start(self, batch: Any) -> None:
        self._from_batch = WeakIdKeyDictionary()
        self._note_from_batch(batch)

    @override
    def on_operation(self, operation: Operation) -> None:
        if self._seen.is_in_call:
            return
        result = operation.args[0] if operation.name == "__setitem__" else operation.result
        # Most calls only ask for a shape or a type.
        if isinstance(result, Size) or not isinstance(result, Tensor | tuple):
            return
        values = operation.tensors_read()
        if not any(value in self._from_batch for value in values):
            return
        if not (_picks_along_first(operation) and self._holds_samples(values[0])):
            self._note_from_batch(result)
        result = result[0] if isinstance(result, tuple) and result else result
        if operation.name not in _FOLLOWED or not isinstance(result, Tensor):
            return
        if self._is_statistic(operation, values):
            self._statistics[result] = True
        elif mixed := [value for value in values if value in self._mixed]:
            if self._carries_on(operation, mixed[0], result):
                self._mixed[result] = self._mixed[mixed[0]]
        elif kind := self._kind_of_mixing(operation, values):
            self._mixed[result] = Mixing(kind, calling_line())

    @override
    def on_module_start(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        if self._mixed and args and isinstance(args[0], Tensor) and args[0] in self._mixed:
            mixing = self._mixed[args[0]]
            # A loss or a metric may standardize its batch, and so may a frozen feature extractor.
            learns = any(weight.requires_grad for weight in module.parameters())
            # For other layers the view may cut windows, or be undone later.
            is_harmed = mixing.kind is not _RESHAPED or _reads_time_first(module)
            if learns and is_harmed and not module.training:
                self.mixing = mixing

    @override
    def on_module_end(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        if self.run.activity != "training" and not self._seen.is_in_call:
            inputs = named_tensors((args, kwargs)).values()
            if any(value in self._from_batch for value in inputs):
                self._note_from_batch(output)

    def _note_from_batch(self, nest: Any) -> None:
        for tensor in named_tensors(nest).values():
            self._from_batch[tensor] = True

    def _is_statistic(self, operation: Operation, values: list[Tensor]) -> bool:
        if all(value in self._statistics for value in values):
            return True
        if operation.name not in _REDUCTIONS or len(values) > 1 or "other" in operation.kwargs:
            return False
        dim = operation.argument(1, "dim", operation.kwargs.get("axis"))
        return _includes_first(dim, values[0]) and self._holds_samples(values[0])

    def _carries_on(self, operation: Operation, mixed: Tensor, result: Tensor) -> bool:
        if self._mixed[mixed].kind is _RESHAPED:
            return result.shape[:2] == mixed.shape[:2]
        may_pool = operation.name in _COMBINES or operation.name in _REDUCTIONS
        return not may_pool or result.shape[:1] == mixed.shape[:1]

    def _kind_of_mixing(self, operation: Operation, values: list[Tensor]) -> Kind | None:
        name, first, kind = operation.name, values[0], None
        if name in _SCALINGS and values[-1] in self._statistics:
            kind = _SCALED
        elif name in _NORMALIZES:
            dim = operation.argument(_NORMALIZES[name], "dim")
            kind = _NORMALIZED if dim is not None and _includes_first(dim, first) else None
        elif name in _RESHAPES and first.ndim > 2 and is_dense(first):
            samples, steps = first.shape[:2]
            is_swap = operation.result.shape[:2] == (steps, samples) and 1 < steps != samples
            kind = _RESHAPED if is_swap else None
        return kind if kind and self._holds_samples(first) else None

    def _holds_samples(self, values: Tensor) -> bool:
        is_ours = values in self._from_batch and is_dense(values)
        if not is_ours or values.ndim < 2 or len(values) < 2:
            return False
        fields = [field for field in named_tensors(self._seen.batch).values() if is_dense(field)]
        is_clear = self._seen.keeps_layout or values.shape[1] != len(values)
        return is_clear and {len(field) for field in fields if field.ndim} == {len(values)}


def _reads_time_first(layer: nn.Module) -> bool:
    return (
        isinstance(layer, _READS_SEQUENCES) and not getattr(layer, "self_attn", layer).batch_first
    )


def _picks_along_first(operation: Operation) -> bool:
    result = operation.result
    piece = result[0] if isinstance(result, tuple) and result else result
    if operation.name in _CUTS and is_dense(piece) and piece.shape[:1] == (1,):
        # One sample that keeps its batch axis, unless the axis is new, as in `x[None]`.
        return piece.ndim <= operation.argument(0, "input", piece).ndim
    if operation.name not in _PICKS:
        return False
    if operation.name != "__getitem__":
        return operation.argument(1, "dim", 0) == 0
    index = operation.args[1]
    index = index[0] if isinstance(index, tuple) and index else index
    return isinstance(index, int) or (isinstance(index, Tensor) and not index.ndim)


def _includes_first(dim: Any, values: Tensor) -> bool:
    dims = dim if isinstance(dim, list | tuple) else [dim]
    return dim is None or 0 in dims or -values.ndim in dims
