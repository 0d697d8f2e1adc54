"""Follows some tensors through one traced batch, to see what is computed from them."""

import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from lit_guide.callbacks._guard.tracing import Operation

_OVERWRITES = frozenset(
    {"copy_", "fill_", "zero_", "normal_", "uniform_", "bernoulli_", "random_", "__setitem__"}
)
_NOTHING: frozenset[str] = frozenset()


class TensorFlow:
    """Keeps no tensor alive.

    Attributes:
        moved: The sources that were sent to a device, or something made from them was.
        overwritten: The sources that were filled before anything read them.
    """

    def __init__(self, sources: dict[str, Tensor]) -> None:
        self.moved: set[str] = set()
        self.overwritten: set[str] = set()
        self._read: set[str] = set()
        self._origins: dict[int, tuple[weakref.ref[Tensor], frozenset[str]]] = {}
        for name, tensor in sources.items():
            self._add(tensor, frozenset({name}))

    def sources_of(self, value: Any) -> frozenset[str]:
        """The names of the sources that went into this tensor, or into those in this container."""
        names = _NOTHING
        for tensor in _tensors(value):
            entry = self._origins.get(id(tensor))
            if entry is not None and entry[0]() is tensor:
                names |= entry[1]
        return names

    def follow(self, operation: Operation) -> None:
        name, args, kwargs = operation.name, operation.args, operation.kwargs
        sources = self.sources_of(args[0] if operation.reads_only_first else (args, kwargs))
        if not sources:
            return
        if name in _OVERWRITES or "out" in kwargs:
            self.overwritten |= self.sources_of(kwargs.get("out", args[:1])) - self._read
        # What has a graph has already met the model, so moving it comes too late.
        if _is_move(operation) and not any(t.requires_grad for t in _tensors(args[:1])):
            self.moved |= sources
        if operation.copies_no_values:
            return
        for result in _tensors(args[0] if name == "__setitem__" else operation.result):
            self._add(result, sources)
            # A view, `.data` and `detach()` are only other ways to reach the same memory.
            if result._base is None and name not in ("__get__", "detach"):
                self._read |= sources

    def _add(self, tensor: Tensor, sources: frozenset[str]) -> None:
        self._origins[id(tensor)] = (weakref.ref(tensor), sources | self.sources_of(tensor))


def _is_move(operation: Operation) -> bool:
    if operation.name == "to":
        targets = (*operation.args[1:], *operation.kwargs.values())
        return any(isinstance(target, (torch.device, str, Tensor)) for target in targets)
    if operation.name in ("as_tensor", "asarray", "tensor"):
        return operation.kwargs.get("device") is not None
    return operation.name in ("type_as", "cuda", "new_tensor", "copy_")


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, (list, tuple, Mapping)):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors(item)
