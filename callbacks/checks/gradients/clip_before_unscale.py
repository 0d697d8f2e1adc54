"""The rule clip-before-unscale."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle
from typing_extensions import override

from lit_guide.callbacks._guard.check import Check
from lit_guide.callbacks._guard.compiler import as_gradient_hook
from lit_guide.callbacks._guard.run import Run
from lit_guide.callbacks._guard.tracing import Operation
from lit_guide.callbacks._support.loss_scaling import unscales_itself
from lit_guide.callbacks._support.module_hooks import is_capturing
from lit_guide.callbacks._support.output import shortlist
from lit_guide.callbacks.checks.gradients.reading import (
    is_ordinary,
    layer_of,
    named_parameters,
    parameters_of,
    stored_values,
)

# Scaled gradients exceed a limit many times over. Milder shrinking is averaging or weighting.
_LARGEST_SHARE_LEFT = 0.1


class ClipBeforeUnscale(Check):
    """Gradients were clipped while the loss scale was still on them.

    Why it matters:
        Under fp16, gradients are thousands of times too large until the scaler divides them, just
        before the step. A limit that is applied earlier cuts every one of them, and the division
        then leaves almost nothing.

    Failing:
        class Model(Base):
            def on_after_backward(self):
                nn.utils.clip_grad_norm_(self.parameters(), 1.0)

        scaler = torch.amp.GradScaler("cpu", init_scale=4096)
        fit(Model(), plugins=pl.plugins.MixedPrecision("16-mixed", "cpu", scaler))

    Fixed:
        class Model(Base):
            def on_before_optimizer_step(self, optimizer):
                nn.utils.clip_grad_norm_(self.parameters(), 1.0)

        scaler = torch.amp.GradScaler("cpu", init_scale=4096)
        fit(Model(), plugins=pl.plugins.MixedPrecision("16-mixed", "cpu", scaler))

    Stays quiet on:
        Clipping after `unscale_`, a limit that is multiplied by the scale, gradients that are only
        measured, masked or divided by a constant, and precisions without a scaler.

    Known false alarms and misses:
        It takes a limit below 1 / sqrt(scale) for a scaled one, so it warns of a callback ahead of
        the guard that really wants so small a limit. It misses clipping under a very small scale,
        and the user's own scaler under automatic optimization.
    """

    rule = "clip-before-unscale"
    needs_whole_model = True
    operations = frozenset({"_amp_foreach_non_finite_check_and_unscale_"})

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._has_own_scaler = False
        self._hooks: list[RemovableHandle] = []
        self._norms: dict[Tensor, Tensor] = {}
        self._shares: dict[Tensor, float] = {}

    @override
    def on_train_start(self) -> None:
        if self.run.scaler is None and self.run.module.automatic_optimization:
            self.retire()

    @override
    def on_train_batch_start(self, batch: Any) -> None:
        self.close()
        if self.run.scaler is not None or self._has_own_scaler:
            note = as_gradient_hook(partial(self.run.call, self, self._note_norm))
            self._hooks = [
                parameter.register_post_accumulate_grad_hook(note)
                for parameter in self.run.module.parameters()
                if parameter.requires_grad and is_ordinary(parameter)
            ]

    @override
    def on_operation(self, operation: Operation) -> None:
        if self.run.scaler is None:
            self._has_own_scaler = True
            unscaled = {id(gradient) for gradient in operation.args[0]}
            # For a fused optimizer, a call with a factor of 1 only looks for overflows.
            if (scale := 1 / float(operation.args[2])) != 1:
                self._judge([p for p in self._norms if id(p.grad) in unscaled], scale, scale)

    @override
    def on_after_backward(self) -> None:
        # DDP averages the gradients after the hooks have seen them.
        if self.run.trainer.world_size > 1:
            for parameter in list(self._norms):
                self._note_norm(parameter)

    @override
    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        if self.run.scaler is not None and not unscales_itself(optimizer):
            scale = self.run.scaler.get_scale()
            self._judge(parameters_of(optimizer), scale, divided_by=scale)

    @override
    def on_before_update(self, optimizer: Optimizer) -> None:
        if (scale := getattr(optimizer, "grad_scale", None)) is not None:
            self._judge(parameters_of(optimizer), float(scale), divided_by=1)

    @override
    def on_train_batch_end(self, outputs: Any, batch: Any) -> None:
        self.close()

    @override
    def close(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()
        self._norms = {}

    def _note_norm(self, parameter: Tensor) -> None:
        if parameter.grad is not None and not is_capturing():
            self._norms[parameter] = _norm(parameter.grad)

    def _judge(self, parameters: list[Tensor], scale: float, divided_by: float) -> None:
        """Compares gradients with what the backward pass left, both in scaled units."""
        gradients = {p: p.grad for p in parameters if p in self._norms and p.grad is not None}
        if not gradients or scale <= 1:
            return
        before = dict(zip(gradients, _read([self._norms.pop(p) for p in gradients]), strict=True))
        norms = _read([_norm(gradient) for gradient in gradients.values()])
        if not math.isfinite(sum(before.values()) + sum(norms)):
            return
        after = {p: norm * divided_by for p, norm in zip(gradients, norms, strict=True)}
        clipped = [p for p in gradients if 0 < after[p] < _LARGEST_SHARE_LEFT * before[p]]
        if clipped:
            if not self._is_clipping(clipped, after[clipped[0]] / before[clipped[0]]):
                return
            limit = math.hypot(*(after[p] for p in clipped))
            if ceiling := _ceiling(gradients[max(clipped, key=torch.numel)]):
                limit = ceiling * divided_by
        else:
            # A hook on a parameter clamps its gradient before that is stored.
            hooked = {p: _ceiling(g) for p, g in gradients.items() if p._backward_hooks}
            ceiling = max(hooked.values(), default=0)
            clipped = [p for p in hooked if ceiling and hooked[p] == ceiling]
            if len(clipped) < 2 or all(p.dim() < 2 for p in clipped):
                return
            limit = ceiling * divided_by
        # Limits are near 1. Whichever of the scaled and the true limit is nearer was the one meant.
        if limit < math.sqrt(scale):
            self._report(clipped, limit, scale)

    def _is_clipping(self, shrunk: list[Tensor], share: float) -> bool:
        """A division leaves the same share at each step, and a mask leaves mostly zeros."""
        earlier = self._shares.setdefault(shrunk[0], share)
        return not math.isclose(share, earlier, rel_tol=0.01) and any(
            2 * stored_values(p.grad).count_nonzero() > p.numel()
            for p in shrunk
            if p.grad is not None
        )

    def _report(self, clipped: list[Tensor], limit: float, scale: float) -> None:
        known = named_parameters(self.run.module)
        names = [known[p] for p in clipped if p in known and not self.is_ignored(known[p])]
        if not (layers := list(dict.fromkeys(map(layer_of, names)))):
            return
        self.report(
            layers[0],
            f"The gradients of {shortlist(layers)} were clipped to {limit:.3g} while still "
            f"multiplied by the loss scale of {scale:.0f}, at step {self.run.step}.\n"
            f"The true limit is {limit / scale:.2g}, so almost nothing is left of any gradient.",
            "clip in on_before_optimizer_step, or with Trainer(gradient_clip_val=...). With a "
            "fused optimizer or your own scaler, call scaler.unscale_(optimizer) first.",
            modules=layers,
        )
        self.retire()
        self.close()


def _norm(gradient: Tensor) -> Tensor:
    values = stored_values(gradient)
    return torch.linalg.vector_norm(values, dtype=torch.promote_types(values.dtype, torch.float32))


def _read(scalars: list[Tensor]) -> list[float]:
    return torch.stack([scalar.to(scalars[0].device) for scalar in scalars]).tolist()


def _ceiling(gradient: Tensor) -> float:
    """The size that most of the values were clamped to, or 0 if they weren't."""
    sizes = stored_values(gradient).abs()
    if sizes.numel() < 3:
        return 0
    largest = sizes.max()
    return float(largest) if 2 * (sizes == largest).sum() > sizes.count_nonzero() else 0
