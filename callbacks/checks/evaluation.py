"""Records the forward passes that run outside the training step."""

from dataclasses import dataclass, field
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from lit_guide.callbacks.checks import layers
from lit_guide.callbacks.checks.call_site import CallSite, find_call_site


@dataclass
class Evaluation:
    """What ran during one evaluation batch, or during one call of a hook."""

    activity: str
    step: int
    by_hand: bool
    in_train_mode: dict[str, nn.Module] = field(default_factory=dict)
    train_mode_site: CallSite | None = None
    # A random layer got the same input twice, as in Monte Carlo dropout.
    resampled: bool = False
    # A norm layer's statistics had been reset, or were being averaged anew.
    restarted_statistics: bool = False
    built_graph: dict[str, nn.Module] = field(default_factory=dict)
    graph_site: CallSite | None = None
    used_graph: bool = False


class EvaluationRecorder:
    """Fills in an `Evaluation` from module calls. A sound evaluation gives it nothing to do."""

    def __init__(self, root: LightningModule, evaluation: Evaluation) -> None:
        self.evaluation = evaluation
        self._root = root
        self._paths: dict[int, str] | None = None
        self._inputs_seen: set[tuple[Any, ...]] = set()
        self._random_states: dict[int, Tensor] = {}
        self._saw_calls = False

    def before(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        self._saw_calls = True
        if not module.training:
            return
        if layers.has_running_statistics(module):
            if self._note_train_mode(module) and _statistics_were_restarted(module):
                self.evaluation.restarted_statistics = True
        elif layers.is_random_in_train_mode(module):
            if self._path(module) is not None:
                self._note_train_mode(module)
                self._note_input(module, args)
        elif layers.may_be_random_in_train_mode(module):
            self._random_states[id(module)] = _random_state(self._root.device)

    def after(self, module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        state = self._random_states.pop(id(module), None)
        if state is not None and not torch.equal(state, _random_state(self._root.device)):
            self._note_own_randomness(module, args)
        if torch.is_grad_enabled():
            self._note_graph(module, output)

    def add_compiled_layers(self) -> None:
        """Judges the layers whose calls can't be seen by the mode that they are in."""
        all_hidden = not self._saw_calls and self._may_have_run_compiled()
        parts: list[nn.Module] = [self._root] if all_hidden else []
        parts += [part for part in self._root.modules() if _is_compiled(part)]
        for layer in (layer for part in parts for layer in part.modules() if layer.training):
            if layers.has_running_statistics(layer) or layers.is_random_in_train_mode(layer):
                self.evaluation.in_train_mode[self._path(layer) or ""] = layer

    def _may_have_run_compiled(self) -> bool:
        # A step that returns early calls no layer either.
        return bool(torch._dynamo.utils.counters["stats"]["unique_graphs"])

    def _path(self, module: nn.Module) -> str | None:
        """The module's name in the LightningModule, or None if it is someone else's."""
        if self._paths is None:
            self._paths = {
                id(part): name.replace("._orig_mod", "") or type(part).__name__
                for name, part in self._root.named_modules()
            }
        return self._paths.get(id(module))

    def _note_train_mode(self, module: nn.Module) -> bool:
        """Returns whether this was the layer's first call."""
        path, seen = self._path(module), self.evaluation.in_train_mode
        if path is None or path in seen:
            return False
        if not seen:
            self.evaluation.train_mode_site = find_call_site()
        seen[path] = module
        return True

    def _note_own_randomness(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        named = {id(layer) for layer in self.evaluation.in_train_mode.values()}
        drawn_by_a_child = any(id(part) in named for part in module.modules() if part is not module)
        if not drawn_by_a_child and self._path(module) is not None:
            self._note_train_mode(module)
            self._note_input(module, args)

    def _note_input(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        value = args[0] if args else None
        if isinstance(value, Tensor) and not value.is_nested and len(self._inputs_seen) < 1000:
            numbers = value.detach().float()
            # A constant input, such as a recurrent net's zero state, repeats by itself.
            if numbers.numel() > 1 and (spread := float(numbers.std())) > 0:
                fingerprint = (id(module), value.shape, float(numbers.sum()), spread)
                self.evaluation.resampled |= fingerprint in self._inputs_seen
                self._inputs_seen.add(fingerprint)

    def _note_graph(self, module: nn.Module, output: Any) -> None:
        results = [
            t for t in tree_leaves(output) if isinstance(t, Tensor) and t.grad_fn is not None
        ]
        path = self._path(module) if results else None
        if path is None:
            return
        evaluation = self.evaluation
        if not evaluation.built_graph:
            evaluation.graph_site = find_call_site()
        # Moved to the end, so that the outermost module comes last.
        evaluation.built_graph.pop(path, None)
        evaluation.built_graph[path] = module

        def mark_used(gradient: Tensor) -> None:
            evaluation.used_graph = True

        for result in results:
            result.register_hook(mark_used)


def _is_compiled(module: nn.Module) -> bool:
    return "_orig_mod" in module._modules or module._compiled_call_impl is not None


def _statistics_were_restarted(norm: Any) -> bool:
    return norm.momentum is None or int(norm.num_batches_tracked) == 0


def _random_state(device: torch.device) -> Tensor:
    state = torch.get_rng_state()
    if device.type in ("cuda", "mps"):
        return torch.cat([state, torch.get_device_module(device).get_rng_state(device)])
    return state
