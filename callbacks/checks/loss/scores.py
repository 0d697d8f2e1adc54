"""Tells logits, probabilities and log-probabilities apart, by their values and their graph."""

from typing import Any

import torch
from torch import Tensor

from lit_guide.callbacks.checks.loss.graph import (
    LAYERS,
    inputs_of,
    name_of,
    origin,
    origin_before_resampling,
)

LOGITS, PROBABILITIES, LOG_PROBABILITIES = "logits", "probabilities", "log-probabilities"


def is_normalized(values: Tensor, dim: int) -> bool:
    """Whether the values are a distribution along `dim`, give or take half precision."""
    if values.ndim == 0 or values.shape[dim] < 2:
        return False
    return bool(((values.sum(dim) - 1).abs() < 0.02).all() and values.min() >= 0)


def kind_of(scores: Tensor, dim: int) -> str | None:
    """Which of the three the scores clearly are, with classes along `dim`, or None."""
    source = name_of(origin(scores.grad_fn))
    values = scores.detach().float()
    if source in ("Softmax", "Sigmoid"):
        return PROBABILITIES
    if source in ("LogSoftmax", "LogSigmoid"):
        return LOG_PROBABILITIES
    if source in LAYERS:
        # A fixed linear layer may also pool probabilities, or log-probabilities.
        is_plain = values.min() < 0 < values.max() or values.max() > 1.02
        return LOGITS if is_plain else None
    # A few rows of logits can sum to one by chance.
    if values.ndim and values.numel() >= 4 * values.shape[dim]:
        if is_normalized(values, dim) and values.max() > values.min():
            return PROBABILITIES
        if is_normalized(values.exp(), dim):
            return LOG_PROBABILITIES
    is_squashed = _squashes(origin_before_resampling(scores.grad_fn))
    return PROBABILITIES if is_squashed and values.min() >= 0 and values.max() <= 1 else None


def _squashes(node: Any) -> bool:
    if name_of(node) == "Reciprocal":
        # A sigmoid, written as 1 / (1 + exp(-x)).
        return name_of(origin(inputs_of(node)[0], through_arithmetic=True)) == "Exp"
    return name_of(node) in ("Softmax", "Sigmoid")


def is_cut_to_probabilities(scores: Tensor) -> bool:
    """Whether a layer's raw output was clamped into [0, 1], which flattened much of it."""
    node: Any = scores.grad_fn
    if name_of(node) != "Clamp" or name_of(origin(node)) not in LAYERS:
        return False
    top = getattr(node, "_saved_max", None)
    is_unit = isinstance(top, int | float) and 0.9 < top <= 1
    return is_unit and bool((scores < 1e-3).float().mean() > 0.1)


def cannot_be_logarithms(scores: Tensor) -> bool:
    """Whether many values are above zero, which no log-probability is."""
    return bool((scores > 0.02).float().mean() > 0.1)


def cannot_be_probabilities(target: Tensor) -> bool:
    """Whether many values are negative, leaving out whole numbers that mark missing labels."""
    return bool(((target < -0.01) & (target != torch.round(target))).float().mean() > 0.1)
