"""Steps of a hand-written loss that got the wrong kind of scores."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from lit_guide.callbacks._guard.call_site import calling_line
from lit_guide.callbacks._guard.nests import is_dense
from lit_guide.callbacks._guard.tracing import Operation
from lit_guide.callbacks.checks.loss import graph
from lit_guide.callbacks.checks.loss.scores import (
    LOG_PROBABILITIES,
    LOGITS,
    PROBABILITIES,
    cannot_be_logarithms,
    is_cut_to_probabilities,
    is_normalized,
    kind_of,
)

LOGARITHMS = frozenset({"log", "log2", "log10"})
_TAKE_LOGITS = frozenset({"log_softmax", "logsumexp", "log_sigmoid", "softmax", "sigmoid"})
_PICKS = frozenset({"gather", "take_along_dim", "__getitem__", "mul", "__mul__", "__rmul__"})
FORMULA_STEPS = LOGARITHMS | _TAKE_LOGITS | _PICKS


@dataclass(frozen=True)
class Suspect:
    """A step that is a mistake if it turns out to be part of the loss.

    Attributes:
        node: Its place in the graph.
        source: For a pick of the target's score, the node that made the scores.
    """

    name: str
    got: str
    expected: str
    line: str
    node: Any
    source: Any = None

    def is_part_of(self, loss: Tensor, formula: dict[Any, list[Any]]) -> bool:
        if self.node not in formula:
            return False
        if self.source is None:
            # A gate may squash twice. In a loss, a logarithm follows.
            is_gate = self.name in ("softmax", "sigmoid")
            return not is_gate or any(
                graph.name_of(node) in ("Log", "BinaryCrossEntropy", "NllLoss")
                and graph.origin(graph.inputs_of(node)[0], through_arithmetic=True) is self.node
                for node in formula
            )
        # Any other use of the scores may be the normalizer, and any other term may balance them.
        terms = graph.summed_terms(loss)
        names = [graph.name_of(node) for node in terms]
        forks = any(len(users) > 1 for users in formula.values())
        layers = sum(graph.name_of(node) in graph.LAYERS | graph.OPAQUE for node in formula)
        signs = sum(name in ("Neg", "NllLoss", "NllLoss2D") for name in names)
        is_alone = not forks and layers <= 1 and "Sub" not in names
        return self.node in terms and is_alone and signs == 1


def suspect_in(operation: Operation) -> Suspect | None:
    name, node = operation.name, getattr(operation.result, "grad_fn", None)
    if node is None:
        return None
    if name in _PICKS:
        return _picked_scores(operation, node)
    scores = operation.argument(0, "input")
    if not is_dense(scores) or not scores.is_floating_point() or not scores.numel():
        return None
    source = graph.name_of(graph.origin(scores.grad_fn))
    if name in LOGARITHMS:
        source = graph.name_of(graph.origin(scores.grad_fn, through_arithmetic=True))
        is_clamped = graph.name_of(scores.grad_fn).startswith("Clamp")
        if source in ("LogSoftmax", "LogSigmoid") and (is_clamped or scores.min() < 0):
            return Suspect(name, LOG_PROBABILITIES, PROBABILITIES, calling_line(), node)
        if is_cut_to_probabilities(scores):
            return Suspect(name, LOGITS, PROBABILITIES, calling_line(), node)
        if source in graph.LAYERS | graph.OPAQUE and scores.min() < 0:
            got = kind_of(scores, -1) or LOGITS
            return Suspect(name, got, PROBABILITIES, calling_line(), node)
        return None
    # Attention and activations come straight from a product, and aren't worth reading.
    if source not in {"Softmax", "Sigmoid", "Div", "Exp", "Mean", *graph.OPAQUE}:
        return None
    if source == "Div" and _is_scaled_product(scores):
        return None
    dim = operation.argument(1, "dim", -1)
    if kind_of(scores, dim if isinstance(dim, int) else -1) == PROBABILITIES:
        return Suspect(name, PROBABILITIES, LOGITS, calling_line(), node)
    return None


def _is_scaled_product(scores: Tensor) -> bool:
    return graph.name_of(graph.origin(scores.grad_fn, through_arithmetic=True)) in ("Mm", "Bmm")


def _picked_scores(operation: Operation, node: Any) -> Suspect | None:
    """The target's score, taken by its index or by a product with one-hot or soft labels."""
    scores, other = operation.argument(0, "input"), operation.argument(1, "other")
    # Inside the network these are features, and there are too many to look at.
    for module in operation.modules[-1:]:
        if not hasattr(module, "training_step") and next(module.parameters(), None) is not None:
            return None
    is_product = graph.name_of(node) == "Mul"
    if is_product:
        if not is_dense(scores) or not is_dense(other) or scores.shape != other.shape:
            return None
        if other.requires_grad:
            scores, other = other, scores
        if other.requires_grad or other.is_complex():
            return None
    elif graph.name_of(node) not in ("Gather", "Index") or not is_dense(scores):
        return None
    if scores.ndim < 2 or not scores.is_floating_point() or not scores.numel():
        return None
    if is_product and not any(is_normalized(other.float().abs(), dim) for dim in (1, -1)):
        return None
    if not is_product and operation.result.numel() * scores.shape[-1] != scores.numel():
        return None
    source = graph.origin(scores.grad_fn)
    got = kind_of(scores, -1)
    if got is None and graph.name_of(source) in graph.OPAQUE and cannot_be_logarithms(scores):
        got = LOGITS
    if got not in (LOGITS, PROBABILITIES):
        return None
    return Suspect("A likelihood", got, LOG_PROBABILITIES, calling_line(), node, source)
