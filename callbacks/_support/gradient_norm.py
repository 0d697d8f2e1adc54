"""Lets whoever clips pass the gradients' norm on, so that nobody needs to compute it again."""

from dataclasses import dataclass
from weakref import WeakKeyDictionary

from torch import Tensor
from torch.optim import Optimizer


@dataclass(slots=True)
class _Unread:
    for_reports: Tensor
    for_the_update: Tensor | None


_latest: WeakKeyDictionary[Optimizer, _Unread] = WeakKeyDictionary()


def announce(optimizer: Optimizer, norm: Tensor, is_final: bool = False) -> None:
    """`is_final` promises that only this clipping touches the gradients before the update."""
    # Lightning may have wrapped it.
    _latest[getattr(optimizer, "optimizer", optimizer)] = _Unread(norm, norm if is_final else None)


def take(optimizer: Optimizer) -> Tensor | None:
    """The norm before the optimizer's latest clipping, once, if it was announced."""
    unread = _latest.pop(getattr(optimizer, "optimizer", optimizer), None)
    return None if unread is None else unread.for_reports


def take_final(optimizer: Optimizer) -> Tensor | None:
    """The same for the update that is about to happen, if it was announced as final."""
    if (unread := _latest.get(optimizer)) is None:
        return None
    norm, unread.for_the_update = unread.for_the_update, None
    return norm
