"""The rule unregistered-module."""

from dataclasses import dataclass
from typing import Any
from weakref import WeakSet

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary
from typing_extensions import override

from lit_guide.callbacks._guard.check import Check
from lit_guide.callbacks._guard.hidden_layers import hidden_layers
from lit_guide.callbacks._guard.run import Run
from lit_guide.callbacks._guard.tracing import Operation
from lit_guide.callbacks._support import internals
from lit_guide.callbacks._support.output import counted
from lit_guide.callbacks._support.searching import copy_of_vars, is_of
from lit_guide.callbacks.checks.gradients.reading import parameters_of

_INITIALIZERS = frozenset({"uniform_", "normal_", "kaiming_uniform_", "fill_", "constant_"})


@dataclass
class _Stranger:
    """An unregistered layer's trainable weights, and their gradients before this batch."""

    weights: list[nn.Parameter]
    gradients: list[tuple[Tensor | None, int]]
    is_new: bool = False
    is_optimized: bool = False

    def got_gradients(self) -> bool:
        return self.is_optimized or any(
            weight.grad is not None and (weight.grad is not old or weight.grad._version != version)
            for weight, (old, version) in zip(self.weights, self.gradients, strict=True)
        )


class UnregisteredModule(Check):
    """A layer with parameters is used but not registered.

    It is held in a plain list, dict or object, is a global, or is built anew in each pass.

    Why it matters:
        `parameters()`, `state_dict()`, `to()` and `eval()` all pass it by. It stays as it was
        initialized, is missing from checkpoints, and isn't kept in step between processes.

    Failing:
        class Model(Base):
            def __init__(self):
                super().__init__()
                self.blocks = [nn.Linear(4, 4)]

            def forward(self, x):
                return self.net(self.blocks[0](x))

        fit(Model())

    Fixed:
        class Model(Base):
            def __init__(self):
                super().__init__()
                self.blocks = nn.ModuleList([nn.Linear(4, 4)])

            def forward(self, x):
                return self.net(self.blocks[0](x))

        fit(Model())

    Stays quiet on:
        A helper hidden on purpose, which is frozen or gets no gradient; lists of layers that are
        also registered; a callback's own layers; the short-lived copies of meta-learning. A hidden
        helper in eval mode that does get gradients is a hint.

    Known false alarms and misses:
        It warns of a hidden layer that you train, move and save by hand. It misses layers that
        only evaluation uses, and those that run only between probes.
    """

    rule = "unregistered-module"
    operations = _INITIALIZERS | {"copy_"}

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._strangers: dict[nn.Module, _Stranger] = {}
        self._initialized = WeakIdKeyDictionary()
        self._seen_before: WeakSet[nn.Module] = WeakSet()
        self._probed_batches = 0

    @override
    def on_train_batch_start(self, batch: Any) -> None:
        self._strangers = {}
        self._probed_batches += 1
        for layer in self._seen_before:
            self._watch(layer)
        # The search finds layers whose calls can't be seen, as in compiled code. It can be rare.
        if self._probed_batches.bit_count() == 1:
            for layer in hidden_layers(self.run.module):
                self._watch(layer)

    @override
    def on_operation(self, operation: Operation) -> None:
        weight = operation.argument(0, "tensor")
        if isinstance(weight, nn.Parameter):
            # A new layer that is then given another's weights is a copy.
            self._initialized[weight] = operation.name != "copy_"

    @override
    def on_module_start(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        is_new = self.run.path(module) is None and module not in self._strangers
        if is_new and internals.running_hook(self.run.module) == "training_step":
            self._watch(module)

    @override
    def on_trace_end(self) -> None:
        self._initialized = WeakIdKeyDictionary()

    @override
    def on_before_update(self, optimizer: Optimizer) -> None:
        if self._strangers:
            held = set(map(id, parameters_of(optimizer)))
            for stranger in self._strangers.values():
                stranger.is_optimized |= any(
                    id(weight) in held and weight.grad is not None for weight in stranger.weights
                )

    @override
    def on_train_batch_end(self, outputs: Any, batch: Any) -> None:
        strangers, self._strangers = self._strangers, {}
        used = {layer: s for layer, s in strangers.items() if s.got_gradients()}
        if not used:
            return
        root = self.run.module
        # A layer may share its weights with a registered one, or have been registered since.
        excused = {id(weight) for weight in root.parameters()} | self._weights_of_callbacks()
        places = hidden_layers(root)
        found: dict[str, tuple[nn.Module, _Stranger]] = {}
        for layer, stranger in used.items():
            # One that lives for a single step is a copy or a probe, unless nothing trains it.
            is_lasting = layer in self._seen_before
            self._seen_before.add(layer)
            is_wasted = stranger.is_new and not stranger.is_optimized and layer not in places
            place = places.get(layer, type(layer).__name__)
            is_known = excused.issuperset(map(id, stranger.weights))
            if (is_lasting or is_wasted) and not is_known and not self._is_excused(place):
                found[place] = (layer, stranger)
        if found:
            self._report(found)

    def _watch(self, layer: nn.Module) -> None:
        own = layer.parameters(recurse=False)
        if weights := [w for w in own if isinstance(w, nn.Parameter) and w.requires_grad]:
            gradients = [(w.grad, 0 if w.grad is None else w.grad._version) for w in weights]
            is_new = any(self._initialized.get(weight) for weight in weights)
            self._strangers[layer] = _Stranger(weights, gradients, is_new)

    def _is_excused(self, place: str) -> bool:
        return self.is_ignored(place) or self.is_ignored(place.partition("[")[0])

    def _weights_of_callbacks(self) -> set[int]:
        held = (value for one in self.run.trainer.callbacks for value in copy_of_vars(one).values())
        return {id(w) for value in held if is_of(value, nn.Module) for w in value.parameters()}

    def _report(self, found: dict[str, tuple[nn.Module, _Stranger]]) -> None:
        meant_to_learn = {
            place: (layer, stranger)
            for place, (layer, stranger) in found.items()
            if layer.training or stranger.is_optimized
        }
        culprits = meant_to_learn or found
        place, (layer, stranger) = next(iter(culprits.items()))
        kind = type(layer).__name__
        subject = f"A {kind} layer" if place == kind else f"{place} ({kind})"
        others = f", nor are {counted(len(culprits) - 1, 'other')}" if len(culprits) > 1 else ""
        harm = "It isn't trained, saved in checkpoints or moved to the device."
        fix = "hold it in an attribute, an nn.ModuleList or an nn.ModuleDict."
        if stranger.is_new:
            harm = "It is built anew in each pass, so its weights are always random."
            fix = "create it once, in __init__."
        elif stranger.is_optimized:
            harm = "It isn't saved in checkpoints, moved to the device or synced between processes."
        elif not meant_to_learn:
            harm = "It is in eval mode like a fixed helper, but its gradients pile up unused."
            fix = "call requires_grad_(False) on it, or register it if it should learn."
        self.report(
            place,
            f"{subject} got gradients at step {self.run.step}, but isn't registered in the "
            f"LightningModule{others}.\n{harm}",
            fix,
            modules=[place.partition("[")[0] for place in culprits],
            severity="warning" if meant_to_learn else "hint",
        )
        if meant_to_learn:
            self.retire()
