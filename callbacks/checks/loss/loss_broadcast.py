"""The rule loss-broadcast."""

import math
import weakref
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from typing_extensions import override

from lit_guide.callbacks._guard.call_site import calling_line
from lit_guide.callbacks._guard.check import Check
from lit_guide.callbacks._guard.nests import is_dense, named_tensors, storage_of
from lit_guide.callbacks._guard.run import Run
from lit_guide.callbacks._guard.tracing import Operation
from lit_guide.callbacks.checks.loss.batch_fields import COPIES, GRIDS, BatchFields
from lit_guide.callbacks.checks.loss.graph import loss_formula, names

_LOSSES = names(
    "mse_loss l1_loss smooth_l1_loss huber_loss poisson_nll_loss gaussian_nll_loss kl_div"
)
_DIFFERENCES = names("sub subtract __sub__ __rsub__")
_ARITHMETIC = _DIFFERENCES | names(
    "add __add__ __radd__ mul multiply __mul__ __rmul__ div divide __truediv__ __rtruediv__ "
    "__rdiv__ xlogy"
)
# Steps that treat every pair alike. After any other, such as a minimum or a kernel, pairs count.
_KEEPS_PAIRS = _ARITHMETIC | names(
    "abs absolute __abs__ neg __neg__ pow __pow__ square sqrt log log1p cosh relu softplus clamp "
    "clamp_min clip where max maximum minimum float double to view reshape flatten squeeze "
    "add_ sub_ mul_ div_ pow_ abs_ __iadd__ mean nanmean sum nansum norm linalg_norm "
    "linalg_vector_norm binary_cross_entropy_with_logits"
)
_HINGES = names("relu softplus clamp clamp_min clip where max maximum minimum")
_SINGLES_OUT_PAIRS = names(
    "eye diag diagonal triu tril fill_diagonal_ eq ne lt le gt ge __eq__ __ne__ __lt__ __le__ "
    "__gt__ __ge__"
)
_RANKS_PAIRS = names("topk kthvalue sort argsort")
_PICKS_PAIRS = _RANKS_PAIRS | names("min max amin amax argmin argmax logsumexp softmax log_softmax")


@dataclass
class _Broadcast:
    """A table of every prediction against every target.

    Attributes:
        operands: What was broadcast, in words.
        averages: The graph's nodes that reduce it to one number, or None for one without a graph.
        meant_after: The steps that show its pairs to be meant.
    """

    operands: str
    table: tuple[int, ...]
    line: str
    averages: list[Any] = field(default_factory=list)
    meant_after: frozenset[str] = frozenset()


class LossBroadcast(Check):
    """Prediction and target broadcast against each other on the way to the loss.

    Why it matters:
        Shapes such as (N, 1) and (N,) give an (N, N) table that compares every prediction with
        every target. Its mean is lowest when the model predicts the average target for all inputs.

    Failing:
        class Model(Base):
            def loss(self, batch):
                return (self(batch[0])[:, :1] - batch[1]).square().mean()

        fit(Model())

    Fixed:
        class Model(Base):
            def loss(self, batch):
                return (self(batch[0])[:, 0] - batch[1]).square().mean()

        fit(Model())

    Stays quiet on:
        Pairwise and contrastive terms: tables whose two axes were both spelled out, that are
        masked, that go through a minimum, a softmax or a kernel, or that stand beside a table of
        one tensor against itself. Also several quantiles or ensemble members against one target.

    Known false alarms and misses:
        It warns of a plain mean over all pairs that is meant but relies on implicit broadcasting.
        It misses a loss inside compiled code unless the sanity check runs it. Parts of a prediction
        that broadcast against each other are found in training, if the table goes into one of
        torch's losses or a target is subtracted from it just as the batch delivered it, and no
        hinge such as relu follows.
    """

    rule = "loss-broadcast"
    commands = ("fit", "validate", "test")
    operations = _LOSSES.union(_KEEPS_PAIRS, _SINGLES_OUT_PAIRS, _PICKS_PAIRS, COPIES, GRIDS) | {
        "broadcast_tensors",
        "backward",
    }

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._fields: BatchFields | None = None
        self._broadcasts: list[_Broadcast] = []
        self._followed: dict[int, tuple[weakref.ref[Tensor], _Broadcast]] = {}
        self._meant: set[tuple[int, ...]] = set()
        # Tables of two learned vectors, by shape. They are mistakes only if one meets a target.
        self._slips: dict[tuple[int, ...], _Broadcast] = {}

    @override
    def on_traced_eval_start(self, batch: Any) -> None:
        self._fields = BatchFields(batch, self.run.module)

    @override
    def on_operation(self, operation: Operation) -> None:
        name, result = operation.name, operation.result
        if name == "backward":
            self.on_before_backward(operation.args[0])
        elif name == "broadcast_tensors" and len(result) == 2:
            # Distributions line up their parameters with the observed value in this way.
            first, second = operation.args if len(operation.args) == 2 else operation.args[0]
            if result[0].numel() > max(first.numel(), second.numel()):
                self._judge_table(first, second, result[0], is_arithmetic=True)
        elif name in _PICKS_PAIRS and self._fields is not None:
            # No graph tells here whether a mean beside such a pick is the loss or a statistic.
            broadcast = self._behind(pairs := operation.argument(0, "input"))
            is_along_an_axis = name in _RANKS_PAIRS or isinstance(operation.argument(1, "dim"), int)
            if broadcast is not None and is_along_an_axis and pairs.ndim > 1:
                self._meant.add(broadcast.table[:2])
        if not is_dense(result):
            return
        if self._fields is not None:
            self._fields.follow(operation)
        if name in COPIES or name in GRIDS:
            return
        first, second = operation.argument(0, "input"), operation.argument(1, "target")
        if is_dense(first) and is_dense(second) and first.shape != second.shape:
            if self._slips and (name in _LOSSES or name in _DIFFERENCES):
                self._judge_slip(operation, first, second)
            if name in _LOSSES:
                self._judge_loss(operation, first, second)
            elif result.numel() > max(first.numel(), second.numel()):
                self._judge_table(first, second, result, name in _ARITHMETIC)
        if name in ("eye", "triu", "tril", "fill_diagonal_"):
            self._meant.add(tuple(result.shape))
        elif name in ("diag", "diagonal") and is_dense(first):
            self._meant.add(tuple(first.shape))
        elif self._followed and (name in _KEEPS_PAIRS or name in _LOSSES):
            self._pass_on(operation)

    @override
    def on_before_backward(self, loss: Tensor) -> None:
        # A table's mean may only be logged, while the loss makes proper use of the pairs.
        if self._broadcasts and isinstance(loss, Tensor):
            self._report_those_in(loss_formula(loss).keys() - {None})

    @override
    def on_train_batch_end(self, outputs: Any, batch: Any) -> None:
        self.close()

    @override
    def on_traced_eval_end(self, outputs: Any, batch: Any) -> None:
        self._report_those_in({None})
        self.close()

    @override
    def close(self) -> None:
        self._fields, self._broadcasts, self._followed, self._meant = None, [], {}, set()
        self._slips = {}

    def _report_those_in(self, loss: set[Any]) -> None:
        for broadcast in self._broadcasts:
            if loss.intersection(broadcast.averages) and broadcast.table[:2] not in self._meant:
                self._report(broadcast)

    def _judge_loss(self, operation: Operation, prediction: Tensor, target: Tensor) -> None:
        if target.requires_grad and not prediction.requires_grad:
            prediction, target = target, prediction
        table = _broadcast_shape(prediction, target)
        is_stretched = prediction.numel() < math.prod(table)
        is_reduced = operation.result.ndim == 0
        # One target may serve several predictions, and explicit axes ask for pairs.
        if not is_stretched or prediction.numel() < 2:
            return
        if not is_reduced and prediction.ndim == target.ndim:
            return
        # One prediction may meet several targets, unless those are a table from an earlier slip.
        is_table = len(table) > 1 and table[0] == table[1] == len(prediction)
        if _squeezed(prediction) != _squeezed(target) and not is_table:
            return
        self._start(prediction, target, table, operation.result)

    def _judge_table(
        self, first: Tensor, second: Tensor, result: Tensor, is_arithmetic: bool
    ) -> None:
        table = tuple(result.shape)
        if storage_of(first) == storage_of(second):
            self._meant.add(table[:2])
            return
        if not is_arithmetic or first.ndim == second.ndim:
            return
        if _squeezed(first) != _squeezed(second):
            return
        if self._is_target(first, second):
            first, second = second, first
        if self._is_target(second, first):
            self._start(first, second, table, result)
        elif first.requires_grad and second.requires_grad and len(_squeezed(first)) == 1:
            shapes = f"{tuple(first.shape)} and {tuple(second.shape)}"
            operands = f"Two parts of a prediction, of shapes {shapes},"
            # A ranking or triplet loss may take each sample's margin from the batch.
            slip = _Broadcast(operands, table, calling_line(), meant_after=_HINGES)
            self._slips.setdefault(table, slip)

    def _judge_slip(self, operation: Operation, prediction: Tensor, target: Tensor) -> None:
        if target.requires_grad:
            prediction, target = target, prediction
        slip = self._slips.get(tuple(prediction.shape))
        if slip is None or target.requires_grad or _squeezed(target) != _squeezed(prediction)[:1]:
            return
        # A contrastive loss subtracts each row's maximum from its table of distances.
        delivered = map(storage_of, named_tensors(self.run.batch).values())
        if operation.name in _LOSSES or storage_of(target) in delivered:
            self._broadcasts.append(slip)
            self._follow(operation.result, slip)

    def _is_target(self, tensor: Tensor, other: Tensor) -> bool:
        if self._fields is not None and not other.requires_grad:
            # Without a graph, a mean of distances between vectors may be a mere statistic.
            return len(_squeezed(tensor)) == 1 and self._fields.is_target_for(tensor, other)
        if tensor.requires_grad or other.grad_fn is None:
            return False
        # A grid of quantiles or bins may be as long as the batch by chance.
        return all(storage_of(tensor) != storage_of(grid) for grid in self.run.module.buffers())

    def _start(
        self, prediction: Tensor, target: Tensor, table: tuple[int, ...], result: Tensor
    ) -> None:
        shapes = f"{tuple(prediction.shape)} and a target of shape {tuple(target.shape)}"
        broadcast = _Broadcast(f"A prediction of shape {shapes}", table, calling_line())
        self._broadcasts.append(broadcast)
        self._follow(result, broadcast)

    def _pass_on(self, operation: Operation) -> None:
        # With one argument, max picks a pair. With two, it is elementwise.
        if operation.name == "max" and not is_dense(operation.argument(1, "other")):
            return
        for value in operation.args:
            broadcast = self._behind(value)
            if broadcast is not None and operation.name not in broadcast.meant_after:
                self._follow(operation.result, broadcast)

    def _behind(self, value: Any) -> _Broadcast | None:
        reference, broadcast = self._followed.get(id(value), (None, None))
        return broadcast if reference is not None and reference() is value else None

    def _follow(self, result: Tensor, broadcast: _Broadcast) -> None:
        if result.numel() == 1:
            broadcast.averages.append(result.grad_fn)
        else:
            self._followed[id(result)] = (weakref.ref(result), broadcast)

    def _report(self, broadcast: _Broadcast) -> None:
        self.report(
            broadcast.line,
            f"{broadcast.operands} broadcast to {broadcast.table} at {broadcast.line}, at step "
            f"{self.run.step}.\nEach prediction is compared with other samples' targets, so the "
            "model learns their average.",
            "give both the same shape, with squeeze(-1) on one or unsqueeze(-1) on the other.",
        )


def _squeezed(tensor: Tensor) -> list[int]:
    return [length for length in tensor.shape if length != 1]


def _broadcast_shape(first: Tensor, second: Tensor) -> tuple[int, ...]:
    rank = max(first.ndim, second.ndim)
    padded = [(1,) * (rank - tensor.ndim) + tuple(tensor.shape) for tensor in (first, second)]
    return tuple(map(max, *padded))
