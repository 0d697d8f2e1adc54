"""Runs a batch through the model again, to find the layer in which a non-finite value begins."""

import copy
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import TreeSpec, tree_flatten, tree_unflatten
from typing_extensions import override

from lit_guide.callbacks._guard.events import Observer
from lit_guide.callbacks._guard.nests import named_tensors
from lit_guide.callbacks._guard.reach import Reach
from lit_guide.callbacks._guard.run import Run
from lit_guide.callbacks._guard.side_pass import side_pass
from lit_guide.callbacks.checks.gradients.reading import is_finite

_MOST_CALLS = 16


@dataclass(frozen=True)
class _Source:
    """Where an argument came from: a name from `named_tensors`, and the form that it was given."""

    name: str
    shape: tuple[int, ...] | None = None
    dtype: torch.dtype | None = None


class Replay(Observer):
    """Learns from the first batch which modules the step calls, and with what.

    A call is kept if its tensors are the batch's or an earlier call's, at most reshaped or cast.

    Attributes:
        obstacle: What kept a call from being repeated, as "a queue or a thread", or "".
    """

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.obstacle = ""
        self._calls: list[tuple[nn.Module, list[Any], TreeSpec]] = []
        self._known: dict[str, Any] = {}
        self._depth = 0
        self._has_learned = False

    @override
    def on_train_batch_start(self, batch: Any) -> None:
        if not self._has_learned:
            self._has_learned = True
            self._known = _sources(batch, "batch")

    @override
    def on_module_start(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        if self._known and self.run.path(module) is not None:
            self._depth += 1

    @override
    def on_module_end(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any
    ) -> None:
        if not self._known or self.run.path(module) is None:
            return
        self._depth -= 1
        is_metric = type(module).__module__.startswith("torchmetrics")
        is_wanted = not self._depth and not is_metric and len(self._calls) < _MOST_CALLS
        if is_wanted and not self._reach([module]).obstacle:
            with suppress(LookupError), torch.no_grad():
                # They stay flat, since a PackedSequence can't be built from stand-ins.
                leaves, layout = tree_flatten((args, kwargs))
                recipe = [self._find_source(leaf) for leaf in leaves]
                self._known |= _sources(output, f"call{len(self._calls)}")
                self._calls.append((module, recipe, layout))

    @override
    def on_trace_end(self) -> None:
        self._known = {}

    @override
    def on_train_batch_end(self, outputs: Any, batch: Any) -> None:
        self._known = {}

    def first_bad_layer(self, batch: Any) -> nn.Module | None:
        """The innermost module that turned finite inputs into an output that stayed non-finite."""
        culprit: nn.Module | None = None

        def after(module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
            nonlocal culprit
            if not _all_finite(output):
                if culprit is None and _all_finite((args, kwargs)):
                    culprit = module
            elif culprit is not None and (not _all_finite(args) or culprit in module.modules()):
                # It was a mask, which a softmax has used up.
                culprit = None

        modules = [module for module, *_ in self._calls]
        precision = self.run.trainer.precision_plugin.forward_context()
        reach = self._reach([*modules, batch])
        with suppress(Exception), side_pass(self.run.module, reach), precision:
            for part in {part for module in modules for part in module.modules()}:
                part._forward_hooks[-1] = after
                vars(part)["_forward_hooks_with_kwargs"] = {-1: True}
            known = {name: _copied(part) for name, part in _sources(batch, "batch").items()}
            for index, (module, recipe, layout) in enumerate(self._calls):
                args, kwargs = tree_unflatten([_rebuilt(part, known) for part in recipe], layout)
                known.update(_sources(module(*args, **kwargs), f"call{index}"))
                if culprit is not None:
                    break
        return culprit

    def _reach(self, start: list[Any]) -> Reach:
        reach = Reach(start, self.run.module)
        self.obstacle = self.obstacle or reach.obstacle
        return reach

    def _find_source(self, argument: Any) -> Any:
        if argument is None or isinstance(argument, int | float | str):
            return argument
        for name, value in self._known.items():
            if value is argument:
                return _Source(name)
        for name, value in self._known.items():
            if _has_same_values(argument, value):
                return _Source(name, (-1, *argument.shape[1:]), argument.dtype)
        raise LookupError


def _sources(value: Any, name: str) -> dict[str, Any]:
    return {name: value, **named_tensors(value, name)}


def _has_same_values(argument: Any, value: Any) -> bool:
    for tensor in (argument, value):
        if type(tensor) is not Tensor or tensor.layout != torch.strided or tensor.is_nested:
            return False
    alike = (argument.numel(), argument.device, argument.is_complex())
    return alike == (value.numel(), value.device, value.is_complex()) and torch.equal(
        argument.flatten(), value.flatten().to(argument.dtype)
    )


def _rebuilt(part: Any, known: dict[str, Any]) -> Any:
    if not isinstance(part, _Source):
        return part
    value = known[part.name]
    return value if part.shape is None else value.reshape(part.shape).to(part.dtype)


def _all_finite(value: Any) -> bool:
    return all(tensor.is_nested or is_finite(tensor) for tensor in named_tensors(value).values())


def _copied(value: Any) -> Any:
    if type(value) is Tensor:
        return value.detach().clone()
    return copy.copy(value) if type(value) in (list, dict, set) else value
