"""The rule stale-gradients."""

import math
import weakref
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from typing_extensions import override

from lit_guide.callbacks._guard.attributes import helpers_of
from lit_guide.callbacks._guard.check import Check
from lit_guide.callbacks._guard.hidden_layers import hidden_layers
from lit_guide.callbacks._guard.run import Run
from lit_guide.callbacks._support.output import shortlist
from lit_guide.callbacks.checks.gradients.reading import (
    is_ordinary,
    layer_of,
    named_parameters,
    optimizer_name,
    parameters_of,
    sample,
    stored_values,
)
from lit_guide.callbacks.checks.gradients.trail import Trail, proportion

_PARAMETERS_AT_ONCE = 16
_FEWEST_CLIPPED_STEPS, _MOST_SHRUNK_STEPS = 4, 6

# By how much a sum of gradients was shrunk before a step, and the norms that this left.
_Shrinking = tuple[float, tuple[float, ...]]


@dataclass
class _Case:
    """What is known of one optimizer.

    Attributes:
        used: Samples of the weights and the gradient with which the current step began.
        suspects: How each sum that was kept but shrunk has fared in the last steps.
    """

    is_due: bool = True
    turn: int = 0
    used: dict[Tensor, tuple[Tensor, Tensor]] = field(default_factory=dict)
    trails: list[Trail] = field(default_factory=list)
    suspects: dict[Tensor, list[_Shrinking]] = field(default_factory=dict)

    def drop_trails(self) -> None:
        while self.trails:
            self.trails.pop().remove()


class StaleGradients(Check):
    """An optimizer stepped on the gradients of its previous step, with new ones added on top.

    Why it matters:
        A backward pass adds to `.grad`. Without `zero_grad()`, each update repeats all the earlier
        ones, so the steps grow and point in directions that are out of date.

    Failing:
        class Model(Base):
            def __init__(self):
                super().__init__()
                self.automatic_optimization = False

            def training_step(self, batch):
                self.manual_backward(self.loss(batch))
                self.optimizers().step()

        fit(Model())

    Fixed:
        class Model(Base):
            def __init__(self):
                super().__init__()
                self.automatic_optimization = False

            def training_step(self, batch):
                self.optimizers().zero_grad()
                self.manual_backward(self.loss(batch))
                self.optimizers().step()

        fit(Model())

    Stays quiet on:
        Accumulation, closures, SAM, wrapped optimizers, parameters that optimizers share, what a
        generator's pass leaves on a discriminator, and gradients zeroed, decayed or set by hand.

    Known false alarms and misses:
        Gradients that are kept on purpose and only clipped are named too. It misses stale ones
        that are edited at every step other than by clipping to a fixed value or L2 norm, a single
        lapse between two probes, and weights outside the layers that the model, a callback or the
        data module holds.
    """

    rule = "stale-gradients"
    severity = "error"
    needs_whole_model = True

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._cases: dict[weakref.ref[Optimizer], _Case] = {}
        self._is_distributed = run.trainer.world_size > 1

    @override
    def on_train_batch_start(self, batch: Any) -> None:
        for optimizer in self.run.trainer.optimizers:
            self._cases.setdefault(weakref.ref(optimizer), _Case())
        for reference, case in list(self._cases.items()):
            case.is_due = True
            if reference() is None:
                self._cases.pop(reference).drop_trails()
        self._listen_while_needed()

    @override
    def on_after_backward(self) -> None:
        # DDP averages the gradients after the hooks of a trail have seen them.
        if self._is_distributed:
            for case in self._cases.values():
                for trail in case.trails:
                    trail.accept_current_values()

    @override
    def on_before_update(self, optimizer: Optimizer) -> None:
        reference = weakref.ref(optimizer)
        if self.run.is_probed and reference not in self._cases:
            self._cases[reference] = _Case()
        if (case := self._cases.get(reference)) is None:
            return
        if case.trails:
            self._judge(optimizer, case)
        # Code that finishes an epoch's last window has its own chance to forget zero_grad().
        is_by_hand = not self.run.module.automatic_optimization
        if case.is_due or (is_by_hand and self.run.trainer.is_last_batch):
            case.is_due = False
            self._choose(optimizer, case)
        self._listen_while_needed()

    @override
    def on_after_update(self, optimizer: Optimizer) -> None:
        case = self._cases.get(weakref.ref(optimizer))
        if case is None or not case.used:
            return
        used, case.used = case.used, {}
        is_torchs = type(optimizer).__module__.startswith("torch.optim")
        for parameter, (weights, before) in used.items():
            if parameter.grad is None or not parameter.requires_grad:
                continue
            # A wrapper that accumulates has steps in which it uses nothing.
            if torch.equal(sample(parameter), weights):
                continue
            left = sample(parameter.grad)
            # torch's optimizers may use a gradient as scratch space. Other changes are meant.
            if torch.equal(left, before) or (is_torchs and _is_scratch(left, before, optimizer)):
                case.trails.append(Trail(parameter, left, partial(self.run.call, self)))

    @override
    def close(self) -> None:
        for case in self._cases.values():
            case.drop_trails()

    def _listen_while_needed(self) -> None:
        """A probe may hold no step of an optimizer, so its next steps are followed however late."""
        is_open = any(case.is_due or case.used or case.trails for case in self._cases.values())
        if is_open or not self.run.module.automatic_optimization:
            self.listen_on_every_step("on_before_update", "on_after_update", "on_after_backward")
        else:
            self.listen_on_every_step()

    def _choose(self, optimizer: Optimizer, case: _Case) -> None:
        """Takes the suspects again, or else each time another few of the parameters."""
        candidates = list(case.suspects) or parameters_of(optimizer)
        stride = len(candidates) // (_PARAMETERS_AT_ONCE + 1) + 1
        case.turn += 1
        case.used = {
            parameter: (sample(parameter), sample(parameter.grad))
            for parameter in candidates[case.turn % stride :: stride]
            if parameter.grad is not None and is_ordinary(parameter)
        }

    def _judge(self, optimizer: Optimizer, case: _Case) -> None:
        trails = [t for t in case.trails if t.values is not None and t.backward_passes]
        case.drop_trails()
        # Validation clears the gradients, which acquits no suspect.
        if not trails:
            return
        earlier, case.suspects = case.suspects, {}
        scale = self.run.scaler.get_scale() if self.run.scaler else 1.0
        shares = {trail.parameter: trail.share_kept(scale) for trail in trails}
        stale = [parameter for parameter, share in shares.items() if share == 1]
        if shrunk := {p: share for p, share in shares.items() if share and share != 1}:
            # A limit may be for each parameter, for the optimizer's, or for the whole module.
            totals = _norm(parameters_of(optimizer)), _norm(list(self.run.module.parameters()))
            for parameter, share in shrunk.items():
                steps = [*earlier.get(parameter, ()), (share, (_norm([parameter]), *totals))]
                if _is_clipping(steps):
                    stale.append(parameter)
                elif len(steps) < _MOST_SHRUNK_STEPS:
                    case.suspects[parameter] = steps
                    case.is_due = True
        if stale:
            self._report(optimizer, stale)

    def _report(self, optimizer: Optimizer, stale: list[Tensor]) -> None:
        # A callback may train a network of its own, such as a linear probe.
        hidden = hidden_layers(self.run.module, helpers_of(self.run.trainer))
        known = {
            parameter: f"{path}.{name}"
            for layer, path in hidden.items()
            for name, parameter in layer.named_parameters(recurse=False)
        } | named_parameters(self.run.module)
        names = [known[p] for p in stale if p in known and not self.is_ignored(known[p])]
        if not names:
            return
        layers = list(dict.fromkeys(map(layer_of, names)))
        fix = "call its zero_grad() between each step and the next backward pass."
        if self.run.module.automatic_optimization and optimizer in self.run.trainer.optimizers:
            fix = "have optimizer_zero_grad() call optimizer.zero_grad(), or remove the override."
        self.report(
            layers[0],
            f"{optimizer_name(optimizer, self.run.trainer.optimizers)} is about to reuse the "
            f"gradients of its previous step for {shortlist(layers)}, at step {self.run.step}.\n"
            "A new backward pass was added on top of them, so each update repeats the old ones.",
            fix,
            modules=layers,
        )
        self.retire()
        self.close()


def _norm(parameters: list[Tensor]) -> float:
    gradients = (stored_values(p.grad) for p in parameters if p.grad is not None)
    return math.hypot(*(float(gradient.float().norm()) for gradient in gradients))


def _is_clipping(steps: list[_Shrinking]) -> bool:
    """Clipping takes whatever factor leaves the same norm. Decay, however it varies, doesn't."""
    shares, norms = zip(*steps, strict=True)
    if len(steps) < _FEWEST_CLIPPED_STEPS or max(shares) < 1.02 * min(shares):
        return False
    return any(max(series) < 1.0002 * min(series) for series in zip(*norms, strict=True))


def _is_scratch(left: Tensor, before: Tensor, optimizer: Optimizer) -> bool:
    """Nesterov momentum is added to the gradient in place. At first that only rescales it."""
    return bool(optimizer.defaults.get("nesterov")) and proportion(left, before) is None
