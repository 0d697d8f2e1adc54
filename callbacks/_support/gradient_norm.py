"""Lets whoever clips pass the gradients' norm on, so that a report needn't compute it again."""

from weakref import WeakKeyDictionary

from torch import Tensor
from torch.optim import Optimizer

_latest: WeakKeyDictionary[Optimizer, Tensor] = WeakKeyDictionary()


def announce(optimizer: Optimizer, norm: Tensor) -> None:
    # Lightning may have wrapped it.
    _latest[getattr(optimizer, "optimizer", optimizer)] = norm


def take(optimizer: Optimizer) -> Tensor | None:
    """The norm before the optimizer's latest clipping, once, if it was announced."""
    return _latest.pop(getattr(optimizer, "optimizer", optimizer), None)
