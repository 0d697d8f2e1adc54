"""Tells an evaluation batch's tensors, also once cast or rescaled, from what the model made."""

from typing import Any

from torch import Tensor, nn

from lit_guide.callbacks._guard.attributes import held_by
from lit_guide.callbacks._guard.nests import is_dense, named_tensors, storage_of
from lit_guide.callbacks._guard.tracing import Operation
from lit_guide.callbacks.checks.loss.graph import names

COPIES = names("type type_as long int half bfloat16 cpu clone contiguous exp expm1")
GRIDS = names("arange linspace logspace tensor as_tensor")


class BatchFields:
    """Goes by memory, which views share."""

    def __init__(self, batch: Any, model: nn.Module) -> None:
        self._delivered = {storage_of(part): part for part in named_tensors(batch).values()}
        # Held, so that no later tensor gets the same address.
        self._derived: dict[int, Tensor] = {}
        # Thresholds or bins may be as many as the samples by chance, and are no prediction.
        # A lazy or sharded tensor has a class of its own, and no memory to go by.
        plain = (value for value in held_by(model) if type(value) is Tensor)
        self._grids = {storage_of(constant): constant for constant in filter(is_dense, plain)}

    def follow(self, operation: Operation) -> None:
        """Notes a result that is made of the batch and constants alone."""
        arguments = operation.args[:1] if operation.reads_only_first else operation.args
        sources = [value for value in arguments if is_dense(value) and value.numel() > 1]
        # More axes than that are an input's, and would be costly to hold.
        if (result := operation.result).ndim > 2:
            return
        if sources and all(map(self._includes, sources)):
            self._derived[storage_of(result)] = result
        elif _builds_a_grid(operation) or (sources and all(map(self._is_grid, sources))):
            self._grids[storage_of(result)] = result

    def is_target_for(self, tensor: Tensor, other: Tensor) -> bool:
        """Whether only the first is the batch's. A rescaled field may also be a prediction."""
        if storage_of(tensor) in self._delivered:
            is_alone = storage_of(other) not in self._delivered
        else:
            is_alone = self._includes(tensor) and not self._includes(other)
        return is_alone and not self._is_grid(other)

    def _is_grid(self, tensor: Tensor) -> bool:
        return storage_of(tensor) in self._grids

    def _includes(self, tensor: Tensor) -> bool:
        return storage_of(tensor) in self._delivered or storage_of(tensor) in self._derived


def _builds_a_grid(operation: Operation) -> bool:
    # A column may be a prediction that comes back from NumPy, as after an inverse transform.
    is_new = not is_dense(operation.argument(0, "data"))
    return operation.name in GRIDS and is_new and operation.result.ndim == 1
