"""Finds the dropout that is active in a traced pass, in whatever form."""

import random
import weakref
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from lit_guide.callbacks._guard.call_site import calling_line
from lit_guide.callbacks._guard.evaluation import random_state
from lit_guide.callbacks._guard.layers import is_random_in_train_mode
from lit_guide.callbacks._guard.nests import named_tensors, storage_of
from lit_guide.callbacks._guard.resampling import InputMemory
from lit_guide.callbacks._guard.run import Run
from lit_guide.callbacks._guard.tracing import Operation
from lit_guide.callbacks.checks.mode import masks
from lit_guide.callbacks.checks.mode.fingerprints import is_readable
from lit_guide.callbacks.checks.mode.parts import has_weights

DROPOUT_FUNCTIONS = frozenset(
    {"dropout", "dropout_", "dropout1d", "dropout2d", "dropout3d", "native_dropout"}
    | {"alpha_dropout", "feature_dropout", "feature_alpha_dropout"}
)
_ATTENTION = frozenset({"scaled_dot_product_attention", "multi_head_attention_forward"})
_COMPARISONS = frozenset(
    {"mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "sub", "__sub__"}
    | {"binary_cross_entropy", "binary_cross_entropy_with_logits"}
)
OPERATIONS = DROPOUT_FUNCTIONS | _ATTENTION | _COMPARISONS | masks.OPERATIONS
_MOST_DROPOUTS = 200


@dataclass
class Dropout:
    """One place where units were dropped, inside the module `owner`, which was in eval mode."""

    owner: nn.Module
    form: str
    fix: str
    site: str
    on_inputs: bool
    masking: masks.Masking | None = None
    # How often its clean input was compared with something, as a denoising loss does.
    comparisons: int = 0
    # The layer that did it, if no part of the LightningModule called it.
    outsider: nn.Module | None = None


@dataclass
class DropoutFinder:
    """Follows the passes of one evaluation batch, or of one hook."""

    run: Run
    batch: Any = None
    # A dropout got the same input twice, as in Monte Carlo dropout.
    resampled: bool = False
    _found: list[Dropout] = field(default_factory=list)
    _masks: masks.MaskTracker = field(default_factory=masks.MaskTracker)
    _inputs: dict[str, InputMemory] = field(default_factory=dict)
    # By address, because the target may be another view of the same inputs.
    _clean_inputs: dict[int, tuple[Dropout, weakref.ref[Any]]] = field(default_factory=dict)
    _differences: WeakIdKeyDictionary = field(default_factory=WeakIdKeyDictionary)
    _has_met_weights: bool = False
    _random_states: dict[nn.Module, tuple[Tensor, Any]] = field(default_factory=dict)

    def dropouts(self) -> list[Dropout]:
        return [
            found
            for found in self._found
            if not found.comparisons
            and (found.masking is None or found.masking.is_dropout(not found.on_inputs))
        ]

    def see_call(self, running: list[nn.Module], args: tuple[Any, ...]) -> None:
        layer = running[-1]
        self._has_met_weights |= bool(layer._parameters)
        # A difference that goes on into a layer is a residual, and no loss.
        if self._differences and args and args[0] in self._differences:
            self._differences.pop(args[0]).comparisons -= 1
        if layer.training and self.run.path(layer) is None and is_random_in_train_mode(layer):
            form = f"An unregistered {type(layer).__name__}, which eval() can't reach,"
            fix = "create the layer in __init__, as an attribute or in an nn.ModuleList."
            self._add(running, form, fix, args[0] if args else None)

    def see_block_start(self, block: nn.Module) -> None:
        if block._modules and not block.training and has_weights(block):
            self._random_states[block] = (random_state(self.run.module.device), random.getstate())

    def see_block_end(self, running: list[nn.Module], args: tuple[Any, ...], output: Any) -> None:
        """A block that draws a number and then hands back its input has dropped itself."""
        block = running[-1]
        states = self._random_states.pop(block, None)
        if states is None or not args or output is not args[0]:
            return
        is_same = torch.equal(states[0], random_state(self.run.module.device))
        if not is_same or states[1] != random.getstate():
            fix = "skip the block only `if self.training:`."
            self._add(running, "Stochastic depth", fix, None)

    def see_operation(self, operation: Operation) -> None:
        name, running = operation.name, operation.modules
        if name in _COMPARISONS:
            self._see_comparison(operation)
        if name in DROPOUT_FUNCTIONS or name in _ATTENTION:
            # torch's own layers are judged by their call.
            if _drops(operation) and not (running and _is_active_layer(running[-1])):
                fix = "pass training=self.training, or use an nn.Dropout layer."
                if name == "scaled_dot_product_attention":
                    fix = "pass dropout_p=p if self.training else 0.0."
                self._add(running, f"A call of {name}", fix, _first_input(operation))
        elif name in masks.OPERATIONS and (applied := self._masks.follow(operation)):
            masking, data = applied
            fix = "apply the mask only `if self.training:`."
            if running or masking.factors or self._has_met_weights:
                self._add(running, "A random mask", fix, data, masking)

    def _see_comparison(self, operation: Operation) -> None:
        sides = operation.args[:2]
        for side in sides:
            if (clean := self._clean_inputs.get(_address(side))) is None:
                continue
            found, storage = clean
            if found.on_inputs:
                found.comparisons += 1
            # Once a tensor is gone, its address is soon another's.
            elif storage() is not None and len({getattr(s, "shape", ()) for s in sides}) == 1:
                found.comparisons += 1
                self._differences[operation.result] = found

    @cached_property
    def _batch_storages(self) -> set[int]:
        return set(map(storage_of, named_tensors(self.batch).values())) - {0}

    def _add(
        self,
        running: list[nn.Module],
        form: str,
        fix: str,
        data: Any,
        masking: masks.Masking | None = None,
    ) -> None:
        registered = (part for part in reversed(running) if self.run.path(part) is not None)
        resting = (part for part in running if not part.training)
        owner = next(registered, next(resting, self.run.module))
        # In train mode dropout is expected, and the mode is another rule's concern.
        if owner.training or len(self._found) >= _MOST_DROPOUTS:
            return
        is_batch_masked = masking is not None and storage_of(data) in self._batch_storages
        on_inputs = not self._has_met_weights or is_batch_masked
        found = Dropout(owner, form, fix, calling_line(), on_inputs, masking)
        if running and not any(map(self.run.path, running)):
            found.outsider = running[-1]
        self._found.append(found)
        if isinstance(data, Tensor):
            if address := _address(data):
                self._clean_inputs[address] = found, weakref.ref(data.untyped_storage())
            if not self.resampled and data.dim():
                memory = self._inputs.setdefault(found.site, InputMemory())
                self.resampled = memory.is_repeat(owner, (data,))


def dropout_rate(operation: Operation) -> float:
    """The rate of a call of one of `DROPOUT_FUNCTIONS`, whether or not it is switched on."""
    return float(operation.argument(1, "p", 0.5))


def is_switched_on(operation: Operation) -> bool:
    return bool(operation.argument(2, "training", operation.kwargs.get("train", True)))


def _drops(operation: Operation) -> bool:
    if operation.name == "scaled_dot_product_attention":
        return operation.argument(4, "dropout_p", 0) > 0
    if operation.name == "multi_head_attention_forward":
        return operation.argument(10, "dropout_p") > 0 and operation.argument(13, "training", True)
    return is_switched_on(operation) and 0 < dropout_rate(operation) < 1


def _is_active_layer(layer: nn.Module) -> bool:
    return layer.training and is_random_in_train_mode(layer)


def _address(value: Any) -> int:
    return value.data_ptr() if isinstance(value, Tensor) and is_readable(value) else 0


def _first_input(operation: Operation) -> Any:
    return operation.argument(0, "input", operation.kwargs.get("query"))
