"""The rule non-finite."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer
from typing_extensions import override

from lit_guide.callbacks._guard.check import Check
from lit_guide.callbacks._guard.nests import named_tensors
from lit_guide.callbacks._guard.run import Run
from lit_guide.callbacks._support.output import shortlist
from lit_guide.callbacks.checks.gradients.finite_flag import FiniteFlag
from lit_guide.callbacks.checks.gradients.reading import (
    is_finite,
    layer_of,
    named_parameters,
    parameters_of,
    stored_values,
)
from lit_guide.callbacks.checks.gradients.repairs import may_repair, scaler_will_skip
from lit_guide.callbacks.checks.gradients.replay import Replay

_FIX_THE_FORMULA = "look for log(0), 0/0, an overflow, or a mean over no elements."


class _Origin(NamedTuple):
    where: str
    account: str
    fix: str


class NonFinite(Check):
    """NaN or infinity was about to reach the weights.

    The gradients are read after the user's hooks and clipping, and the run stops before the step.
    The finding says where it began: in the batch, a layer's forward pass, the loss, or the
    backward pass.

    Why it matters:
        One such step ruins the weights and the optimizer's state for good, while training goes on
        and may overwrite the last good checkpoint.

    Failing:
        class Model(Base):
            def training_step(self, batch):
                return self.loss(batch) + self(batch[0]).sqrt().mean()

        fit(Model())

    Fixed:
        class Model(Base):
            def training_step(self, batch):
                return self.loss(batch) + (self(batch[0]).abs() + 1e-8).sqrt().mean()

        fit(Model())

    Stays quiet on:
        Steps that a loss scaler or the user skips or repairs, masks of -inf, and gradients that are
        huge but finite.

    Known false alarms and misses:
        An optimizer that tests for NaN itself is judged after its step. So is one with step hooks,
        if a loss scaler or the user's code steps it.
        NaN that arises inside the step, from an overflow or such a hook, is seen one step late. If
        every later step is skipped or repaired, it is seen at the next probe in which Lightning
        runs a backward pass. Weights that are updated by hand aren't watched.
        The layer is found by running the batch again, so it isn't named under DDP, for an earlier
        batch of an accumulation window, or if the step computes the model's inputs.
    """

    rule = "non-finite"
    severity = "error"
    needs_whole_model = True
    every_step = frozenset({"on_before_update"})

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._replay = self.observer(Replay)
        self._flag = FiniteFlag()
        self._pending: tuple[_Origin, dict[Tensor, str]] | None = None

    @override
    def on_after_backward(self) -> None:
        """Ruined weights make every loss NaN, so a scaler would skip all steps without a word."""
        if not self.run.losses or is_finite(self.run.losses[-1][1]):
            return
        ruined = [
            name
            for parameter, name in named_parameters(self.run.module).items()
            if parameter.grad is not None and _is_ruined(parameter) and not self.is_ignored(name)
        ]
        if ruined:
            self._report(_in_the_weights(ruined[0]), ruined, "has reached")

    @override
    def on_before_update(self, optimizer: Optimizer) -> None:
        if self._flag.is_surely_finite(optimizer) or scaler_will_skip(optimizer, self.run):
            return
        names = named_parameters(self.run.module)
        hit = {
            parameter: names.get(parameter, "a tensor outside the module")
            for parameter in parameters_of(optimizer)
            if parameter.grad is not None and not is_finite(parameter.grad)
        }
        if not (hit := {p: name for p, name in hit.items() if not self.is_ignored(name)}):
            return
        origin = self._find_origin(names, list(hit.values()))
        if may_repair(optimizer, self.run):
            self.listen_on_every_step("on_before_update", "on_after_update")
            self._pending = (origin, {p: name for p, name in hit.items() if is_finite(p)})
        else:
            self._report(origin, list(hit.values()), "is about to reach")

    @override
    def on_after_update(self, optimizer: Optimizer) -> None:
        if self._pending is not None:
            (origin, hit), self._pending = self._pending, None
            if names := [name for parameter, name in hit.items() if not is_finite(parameter)]:
                self._report(origin, names, "has reached")

    def _find_origin(self, names: dict[Tensor, str], hit: list[str]) -> _Origin:
        for name, tensor in named_tensors(self.run.batch, "batch").items():
            if not (tensor.is_nested or is_finite(tensor) or _is_mask(tensor)):
                fix = "repair or drop such samples, and look for a division by zero in transforms."
                return _Origin(name, f"in the input batch: {name} isn't finite", fix)
        for parameter, name in names.items():
            if _is_ruined(parameter):
                return _in_the_weights(name)
        bad_batches = [number for number, loss in self.run.losses if not is_finite(loss)]
        if bad_batches and bad_batches[0] != self.run.batches_started:
            back = self.run.batches_started - bad_batches[0]
            account = f"in the loss of an earlier batch, {back} back"
            return _Origin("loss", account, f"check that batch's values, then {_FIX_THE_FORMULA}")
        # A forward pass may make collective calls, which one rank can't repeat alone.
        is_alone = self.run.trainer.world_size == 1
        if is_alone and (bad_batches or not self.run.losses):
            layer = self._replay.first_bad_layer(self.run.batch)
            if layer is not None and (path := self.run.path(layer)) is not None:
                kind = type(layer).__name__
                part = "the loss," if kind.endswith("Loss") else "the forward pass of"
                account = f"in {part} {path} ({kind}), whose inputs were finite"
                return _Origin(path, account, f"lower the learning rate, or {_FIX_THE_FORMULA}")
        if bad_batches:
            account = "in the loss or on the way to it: the batch was finite, and the loss isn't"
            if obstacle := self._replay.obstacle:
                account += f". No layer was searched for, because a forward pass uses {obstacle}"
            return _Origin("loss", account, _FIX_THE_FORMULA)
        account = "in the backward pass or a later edit of the gradients: the loss was finite"
        if not self.run.losses:
            account = "in the loss or the backward pass: the batch was finite"
        return _Origin(
            layer_of(hit[-1]),
            account if is_alone else f"on another rank, or {account}",
            "look for sqrt, pow or acos at the edge of its domain, or a NaN behind torch.where.",
        )

    def _report(self, origin: _Origin, names: list[str], verb: str) -> None:
        layers = list(dict.fromkeys(map(layer_of, names)))
        self.report(
            origin.where,
            f"NaN or infinity {verb} the weights of {shortlist(layers)}, at step {self.run.step}.\n"
            f"It began {origin.account}.\n"
            "Weights never recover from such a step.",
            origin.fix,
            modules=layers,
        )
        self.retire()


def _in_the_weights(name: str) -> _Origin:
    fix = "check how it is initialized or loaded, the learning rate, Adam's eps and any step hook."
    return _Origin(name, f"in the weights: {name} already holds NaN or infinity", fix)


def _is_ruined(parameter: Tensor) -> bool:
    """Minus infinity doesn't count, as it masks a class or a transition on purpose."""
    if torch.nn.parameter.is_lazy(parameter):
        return False
    values = stored_values(parameter)
    return bool((values.isnan() | (values == math.inf)).any())


def _is_mask(tensor: Tensor) -> bool:
    values = stored_values(tensor)
    return bool(((values == 0) | (values == -math.inf)).all())
