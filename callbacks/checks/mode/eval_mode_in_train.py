"""The rule eval-mode-in-train."""

import re
from typing import Any

from torch import nn
from torch.optim import Optimizer
from typing_extensions import override

from lit_guide.callbacks._guard import layers
from lit_guide.callbacks._guard.check import Check
from lit_guide.callbacks._guard.run import Run
from lit_guide.callbacks._guard.tracing import Operation
from lit_guide.callbacks._support.searching import copy_of_vars
from lit_guide.callbacks.checks.mode.dropouts import DROPOUT_FUNCTIONS, dropout_rate, is_switched_on
from lit_guide.callbacks.checks.mode.evaluating import subject
from lit_guide.callbacks.checks.mode.parts import has_weights, neighbours, parents_in, trained_by

_RATE_NAME = re.compile(r"^(p|rate|prob)$|drop|keep_?p|survival")


class EvalModeInTrain(Check):
    """A trainable part with dropout or running statistics trains in eval mode.

    Lightning doesn't call `train()` for you. A pretrained model that loads in eval mode stays in
    it, and so does one that a hook switched and never switched back.

    Why it matters:
        Dropout is off, so the model overfits sooner. BatchNorm keeps statistics that no longer
        fit the weights before it.

    Failing:
        model = Base()
        model.net.eval()
        fit(model)

    Fixed:
        model = Base()
        model.net.train()
        fit(model)

    Stays quiet on:
        Frozen parts, teachers, a GAN's other network, adapters in train mode inside a frozen
        model, and extra passes in eval mode beside one in train mode. Norm layers that alone are
        held in eval mode get a hint.

    Known false alarms and misses:
        It warns of dropout that was turned off on purpose with `eval()`; set `p=0` instead. It
        misses a switch that lasts only between two probes, and a layer of your own whose rate
        has an unusual name.
    """

    rule = "eval-mode-in-train"
    operations = DROPOUT_FUNCTIONS
    needs_whole_model = True

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._ran_in_eval_mode: set[nn.Module] = set()
        self._ran_in_train_mode: set[nn.Module] = set()
        self._skipped_dropout: set[nn.Module] = set()
        self._sees_calls = self._has_updated = False

    @override
    def on_module_start(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        if self.run.activity == "training":
            self._sees_calls = True
            (self._ran_in_train_mode if module.training else self._ran_in_eval_mode).add(module)

    @override
    def on_operation(self, operation: Operation) -> None:
        caller = operation.modules[-1] if operation.modules else self.run.module
        is_skipped = not is_switched_on(operation) and dropout_rate(operation) > 0
        if is_skipped and not caller.training and self.run.activity == "training":
            self._skipped_dropout.add(caller)

    @override
    def on_before_update(self, optimizer: Optimizer) -> None:
        self._has_updated = True
        # A traced batch shows the passes in train mode that excuse a layer. Compiled code can't.
        if self._sees_calls and not (self._ran_in_train_mode or self._ran_in_eval_mode):
            return
        asleep = [
            layer
            for layer in self.run.module.modules()
            if (not layer.training or layer in self._ran_in_eval_mode)
            and layer not in self._ran_in_train_mode
            and (layers.has_running_statistics(layer) or self._has_dropout(layer))
        ]
        if asleep:
            self._judge(asleep, optimizer)

    @override
    def on_train_batch_end(self, outputs: Any, batch: Any) -> None:
        if self._has_updated:
            self._has_updated = False
            self._ran_in_eval_mode.clear()
            self._ran_in_train_mode.clear()
            self._skipped_dropout.clear()

    def _has_dropout(self, layer: nn.Module) -> bool:
        if layer in self._skipped_dropout or layers.is_random_in_train_mode(layer):
            return True
        has_rate = any(
            isinstance(value, float) and 0 < value < 1 and _RATE_NAME.search(name)
            for name, value in copy_of_vars(layer).items()
        )
        return has_rate and layers.may_be_random_in_train_mode(layer)

    def _judge(self, asleep: list[nn.Module], optimizer: Optimizer) -> None:
        trained, parents = trained_by(optimizer), parents_in(self.run.module)
        for group in optimizer.param_groups:
            if group.get("lr") == 0:
                trained -= set(map(id, group["params"]))
        found: dict[str, nn.Module] = {}
        norms: dict[str, nn.Module] = {}
        for layer in asleep:
            path = self.run.path(layer)
            if path is None or self.is_ignored(path):
                continue
            if layers.has_running_statistics(layer):
                if has_weights(layer) and not any(_trained(layer, trained)):
                    continue
                around = neighbours(layer, parents)
                # A part may hold norm layers itself, and this one too.
                others = trained - _weights_of_norms(around)
                if any(self._learns_in_eval_mode(part, others) for part in around):
                    found[path] = layer
                elif any(any(_trained(part, trained)) for part in (layer, *around)):
                    norms[path] = layer
                continue
            around = [layer] if has_weights(layer) else neighbours(layer, parents)
            is_trainable = bool(around) and all(
                has_weights(part) and all(_trained(part, trained)) for part in around
            )
            if is_trainable or any(self._learns_in_eval_mode(part, trained) for part in around):
                found[path] = layer
        if found:
            self._report(found)
        elif norms:
            self.report(
                next(iter(norms)),
                f"{subject(norms)} stayed in eval mode inside a part that trains, at step "
                f"{self.run.step}.\nThe running statistics don't follow the weights.",
                "nothing if that is meant, as with small batches; otherwise call train().",
                modules=norms,
                severity="hint",
            )

    def _learns_in_eval_mode(self, part: nn.Module, trained: set[int]) -> bool:
        return any(
            (not layer.training or layer in self._ran_in_eval_mode)
            and layer not in self._ran_in_train_mode
            and any(id(weight) in trained for weight in layer.parameters(recurse=False))
            for layer in part.modules()
        )

    def _report(self, found: dict[str, nn.Module]) -> None:
        harm = "Dropout is off, so the model overfits sooner."
        if all(map(layers.has_running_statistics, found.values())):
            harm = "The running statistics stand still while the weights move away from them."
        self.report(
            next(iter(found)),
            f"{subject(found)} stayed in eval mode while the weights around it were trained, at "
            f"step {self.run.step}.\n{harm}",
            "call train() after loading a model and after each eval(); Lightning doesn't.",
            modules=found,
        )
        self.retire()


def _weights_of_norms(parts: list[nn.Module]) -> set[int]:
    inner = (layer for part in parts for layer in part.modules())
    return {
        id(w) for norm in filter(layers.has_running_statistics, inner) for w in norm.parameters()
    }


def _trained(part: nn.Module, trained: set[int]) -> list[bool]:
    """For each of a part's weights, whether it is trained."""
    return [id(weight) in trained for weight in part.parameters()]
