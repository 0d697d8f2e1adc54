"""Records the forward passes that run outside the training step."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from lit_guide.callbacks._guard import layers
from lit_guide.callbacks._guard.call_site import CallSite, find_call_site
from lit_guide.callbacks._guard.outside_networks import OutsideNetworks
from lit_guide.callbacks._guard.resampling import InputMemory
from lit_guide.callbacks._guard.run import Run


@dataclass
class Evaluation:
    """What ran during one evaluation batch, or during one call of a hook."""

    activity: str
    step: int
    by_hand: bool
    # Here a single pass may well serve training: a shape probe, an initialization, a teacher.
    precedes_training: bool = False
    # Whether a layer with weights ran more than once.
    looped: bool = False
    in_train_mode: dict[str, nn.Module] = field(default_factory=dict)
    train_mode_site: CallSite | None = None
    # A random layer got the same input twice, as in Monte Carlo dropout.
    resampled: bool = False
    # A norm layer's statistics had been reset, or were being averaged anew.
    restarted_statistics: bool = False
    built_graph: dict[str, nn.Module] = field(default_factory=dict)
    graph_site: CallSite | None = None
    used_graph: bool = False
    # The same record of train mode for networks outside the LightningModule, if any ran in it.
    outside: "Evaluation | None" = None


class EvaluationRecorder:
    """Fills in an `Evaluation` from module calls. A sound evaluation gives it nothing to do.

    Attributes:
        random_states: As they were when each running layer that may be random was called.
        weighted_layers_run: The ids of the layers with weights that were called.
    """

    def __init__(self, run: Run, evaluation: Evaluation, outside: OutsideNetworks) -> None:
        self.evaluation = evaluation
        self._root = run.module
        self._path = run.path
        self._outside = outside
        self._own = _ModeNotes(evaluation, run.path)
        self._of_outside: _ModeNotes | None = None
        self.random_states: dict[int, Tensor] = {}
        self.weighted_layers_run: set[int] = set()

    def before(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        is_wrapper = "_orig_mod" in module._modules
        is_repeat = id(module) in self.weighted_layers_run
        if module._parameters or is_wrapper:
            self.evaluation.looped |= is_repeat
            self.weighted_layers_run.add(id(module))
        if is_wrapper:
            if self._note_hidden_layers(module):
                self._own.input(module, args)
            return
        if not module.training:
            return
        notes = self._notes_for(module)
        notes.evaluation.looped |= is_repeat
        if layers.has_running_statistics(module):
            notes.train_mode(module)
        elif layers.is_random_in_train_mode(module):
            notes.random_layer(module, args)
        elif layers.may_be_random_in_train_mode(module):
            self.random_states[id(module)] = random_state(self._root.device)

    def after(self, module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        state = self.random_states.pop(id(module), None)
        if state is not None and not torch.equal(state, random_state(self._root.device)):
            self._notes_for(module).own_randomness(module, args)
        if torch.is_grad_enabled():
            self._note_graph(module, output)

    def add_compiled_layers(self) -> None:
        """Judges the layers whose calls can't be seen by the mode that they are in."""
        if not torch._dynamo.utils.counters["stats"]["unique_graphs"]:
            # Nothing was ever compiled, so a step that called no layer has returned early.
            return
        parts: list[nn.Module] = [] if self.weighted_layers_run else [self._root]
        parts += [part for part in self._root.modules() if part._compiled_call_impl is not None]
        for part in parts:
            self._note_hidden_layers(part)

    def _note_hidden_layers(self, part: nn.Module) -> bool:
        """Returns whether there were any in train mode."""
        found = [
            layer
            for layer in part.modules()
            if layer.training
            and (layers.has_running_statistics(layer) or layers.is_random_in_train_mode(layer))
        ]
        for layer in found:
            self._own.train_mode(layer)
        return bool(found)

    def _notes_for(self, module: nn.Module) -> "_ModeNotes":
        if not self._outside.includes(module):
            return self._own
        if self._of_outside is None:
            own = self.evaluation
            own.outside = Evaluation(own.activity, own.step, own.by_hand, own.precedes_training)
            self._of_outside = _ModeNotes(own.outside, self._outside.path)
        return self._of_outside

    def _note_graph(self, module: nn.Module, output: Any) -> None:
        results = [
            t for t in tree_leaves(output) if isinstance(t, Tensor) and t.grad_fn is not None
        ]
        evaluation = self.evaluation

        def mark_used(gradient: Tensor) -> None:
            evaluation.used_graph = True

        # Also for a module that is someone else's, such as a probe that learns from our features.
        for result in results:
            result.register_hook(mark_used)
        path = self._path(module) if results else None
        # A loss or a metric only extends a graph that it was given, perhaps the training step's.
        if path is None or not any(weight.requires_grad for weight in module.parameters()):
            return
        if not evaluation.built_graph:
            evaluation.graph_site = find_call_site()
        # Moved to the end, so that the outermost module comes last.
        evaluation.built_graph.pop(path, None)
        evaluation.built_graph[path] = module


class _ModeNotes:
    """Writes down layers that ran in train mode, of those that `path` has a name for."""

    def __init__(self, evaluation: Evaluation, path: Callable[[nn.Module], str | None]) -> None:
        self.evaluation = evaluation
        self._path = path
        self._inputs = InputMemory()

    def train_mode(self, module: nn.Module) -> None:
        path, seen = self._path(module), self.evaluation.in_train_mode
        if path is None or path in seen:
            return
        if not seen:
            self.evaluation.train_mode_site = find_call_site()
        seen[path] = module
        self.evaluation.restarted_statistics |= layers.statistics_were_restarted(module)

    def random_layer(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        if self._path(module) is not None:
            self.train_mode(module)
            self.input(module, args)

    def own_randomness(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        named = {id(layer) for layer in self.evaluation.in_train_mode.values()}
        if not any(id(part) in named for part in module.modules() if part is not module):
            self.random_layer(module, args)

    def input(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        if not self.evaluation.resampled:
            self.evaluation.resampled = self._inputs.is_repeat(module, args)


def random_state(device: torch.device) -> Tensor:
    state = torch.get_rng_state()
    if device.type in ("cuda", "mps"):
        return torch.cat([state, torch.get_device_module(device).get_rng_state(device)])
    return state
