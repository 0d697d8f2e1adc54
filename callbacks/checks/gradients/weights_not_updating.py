"""The rule weights-not-updating."""

from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import Optimizer
from typing_extensions import override

from lit_guide.callbacks._guard.run import Run
from lit_guide.callbacks._support.output import shortlist
from lit_guide.callbacks.checks.gradients.ledger import (
    Entry,
    fingerprint,
    has_fingerprint,
)
from lit_guide.callbacks.checks.gradients.ledger_check import LedgerCheck, layers_of
from lit_guide.callbacks.checks.gradients.reading import (
    is_nonzero,
    layer_of,
    optimizer_name,
    stored_values,
)

_FEWEST_STEPS = 8
# A loss scaler may skip every step until it has halved its scale often enough.
_FEWEST_STEPS_WITH_A_SCALER = 20
_FEWEST_STALLED_STEPS = 12


class _Cause(NamedTuple):
    account: str
    fix: str
    is_certain: bool = False


class _Rates(NamedTuple):
    first: float
    top: float


_CLEARED = _Cause(
    "Their gradients were gone when the optimizer stepped",
    "call zero_grad() before the backward pass or after the step, not between them.",
)


class WeightsNotUpdating(LedgerCheck):
    """Parameters that have gradients and an optimizer never changed.

    They are named when the run ends. A long run hears after three epochs and 300 steps, or after
    2000 steps. A whole model that stops changing is named after two epochs.

    Why it matters:
        The run pays for every backward pass and learns nothing from it.

    Failing:
        class Model(Base):
            def __init__(self):
                super().__init__()
                self.automatic_optimization = False

            def training_step(self, batch):
                self.manual_backward(self.loss(batch))
                self.optimizers().zero_grad()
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
        A warm-up from zero, a decay to zero, optimizers that take turns, steps that a loss scaler
        skips at the start, and a bias whose gradient is only rounding noise. A part whose gradients
        are cleared by hand while the rest learns gets a hint. So does a half-precision weight whose
        updates round away while its layer's bias moves, and a model that comes to rest while its
        optimizer still steps at a rate above 0, as after convergence or a long decay.

    Known false alarms and misses:
        It warns of a part that is frozen with a learning rate of 0, of an optimizer whose turn
        would come much later, and of RMSNorm gains that half precision holds at 1. It misses a
        single part that stops in mid-run, weights that only weight decay moves, and updates that
        round away while the rate stays above the one that a warm-up began with.
    """

    rule = "weights-not-updating"

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._rates: dict[Entry, _Rates] = {}
        self._fingerprints: dict[Tensor, Tensor] = {}
        self._still_since = (0, 0)
        self._had_gradient_while_still = False
        # Whether an update since then had a gradient. None if no update was seen.
        self._was_offered_while_still: bool | None = None
        # The latest update's, as a schedule may reach 0 only after the run's last one.
        self._rate_while_still = 0.0

    @override
    def on_after_backward(self) -> None:
        if self._is_still() and not self._had_gradient_while_still:
            self._had_gradient_while_still = self._has_gradient()

    @override
    def on_before_update(self, optimizer: Optimizer) -> None:
        if self._had_gradient_while_still and not self._was_offered_while_still:
            self._was_offered_while_still = self._has_gradient()
        if self._is_still():
            rates = (_rate(group) for group in optimizer.param_groups if _is_learning(group))
            self._rate_while_still = max(rates, default=0.0)
        # Many schedules end at 0. The other optimizers may have their turns only between probes.
        if still := [entry for entry in self.ledger.entries.values() if not entry.has_changed]:
            groups = self.ledger.groups()
            # Frozen ones too: `toggle_optimizer` freezes a network whenever it isn't its turn.
            self._rates = {
                entry: self._rates_so_far(entry, groups[entry.parameter][1])
                for entry in still
                if entry.parameter in groups
            }

    @override
    def on_train_batch_end(self, outputs: Any, batch: Any) -> None:
        # A bare `loss.backward()` sends no event.
        self.on_after_backward()
        super().on_train_batch_end(outputs, batch)

    @override
    def on_train_epoch_end(self) -> None:
        """Watches one parameter, and all of them once that one has stood still for an epoch."""
        ledger, earlier = self.ledger, self._fingerprints
        learners = [e for e in ledger.entries.values() if e.has_gradient and e.has_changed]
        if not earlier or not all(has_fingerprint(p, value) for p, value in earlier.items()):
            self._fingerprints = {e.parameter: fingerprint(e.parameter) for e in learners[-1:]}
            self._still_since, self._had_gradient_while_still = (ledger.epochs, ledger.steps), False
            self._was_offered_while_still, self._rate_while_still = None, 0.0
            return
        if ledger.epochs - self._still_since[0] == 1:
            self._fingerprints = {parameter: fingerprint(parameter) for parameter in ledger.entries}
            return
        steps = ledger.steps - self._still_since[1]
        groups = ledger.groups()
        stuck = [e for e in learners if e.parameter in groups and not self.is_ignored(e.name)]
        if stuck and self._had_gradient_while_still and steps >= _FEWEST_STALLED_STEPS:
            rate = self._rate_while_still or _rate(groups[stuck[0].parameter][1])
            cause = _Cause(
                f"The whole model has stopped, with a learning rate of {rate:.3g}",
                "check the schedule, and that the optimizer still steps on these gradients.",
            )
            # Updates also round away once a model has converged, or its rate has decayed far.
            still_steps = self.run.batches_started - self.run.last_update < steps
            if self._was_offered_while_still is False:
                self._report(stuck, _CLEARED, f"the last {steps}")
            else:
                self._report(stuck, cause, f"the last {steps}", is_hint=rate > 0 and still_steps)

    @override
    def judge(self, entries: list[Entry], is_final: bool) -> None:
        fewest = _FEWEST_STEPS_WITH_A_SCALER if self.run.scaler else _FEWEST_STEPS
        groups = self.ledger.groups()
        moving = [entry for entry in self.ledger.entries.values() if entry.has_changed]
        moving_layers = set(layers_of(moving))
        working = {groups[e.parameter][0] for e in moving if e.parameter in groups}
        by_cause: dict[tuple[_Cause, bool], list[Entry]] = {}
        for entry in entries:
            if entry.has_changed or not entry.has_gradient or entry.parameter not in groups:
                continue
            optimizer, group = groups[entry.parameter]
            cause = self._cause(entry, optimizer, group)
            has_risen = _rate(group) > self._rates_so_far(entry, group).first
            is_warming_up = has_risen and not cause.is_certain and cause is not _CLEARED
            if is_warming_up or self.ledger.steps - entry.since < fewest:
                continue
            if cause.is_certain or layer_of(entry.name) not in moving_layers:
                may_be_meant = cause is _CLEARED and optimizer in working
                by_cause.setdefault((cause, may_be_meant), []).append(entry)
            elif cause is not _CLEARED and _is_half_precision_weight(entry):
                by_cause.setdefault((cause, True), []).append(entry)
        for (cause, is_hint), stuck in by_cause.items():
            self._report(stuck, cause, str(self.ledger.steps - stuck[0].since), is_hint)

    def _has_gradient(self) -> bool:
        return any(is_nonzero(parameter.grad) for parameter in self._fingerprints)

    def _is_still(self) -> bool:
        return bool(self._fingerprints) and self.ledger.epochs > self._still_since[0]

    def _rates_so_far(self, entry: Entry, group: dict[str, Any]) -> _Rates:
        """Since it became trainable, as a part that joins late may have a warm-up of its own."""
        now = _rate(group)
        first, top = self._rates.get(entry, (now, now))
        return _Rates(first, max(top, now))

    def _cause(self, entry: Entry, optimizer: Optimizer, group: dict[str, Any]) -> _Cause:
        name = optimizer_name(optimizer, self.run.trainer.optimizers)
        if optimizer not in self.ledger.stepped:
            fix = "call its step() after the backward pass."
            if self.run.scaler:
                fix = f"check that the loss scaler doesn't skip every step, and {fix}"
            return _Cause(f"{name[0].upper()}{name[1:]} never stepped", fix, is_certain=True)
        rate = self._rates_so_far(entry, group).top
        if group.get("lr") is not None and rate == 0:
            fix = (
                "set a rate above 0, or advance the warm-up. To freeze, use requires_grad_(False)."
            )
            return _Cause(f"Their learning rate in {name} is 0", fix, is_certain=True)
        if entry.was_offered is False:
            return _CLEARED
        return _Cause(
            f"Updates at a rate of at most {rate:.3g} are rounded away in "
            f"{entry.parameter.dtype}, or something undoes them",
            "raise the learning rate, keep the weights in float32, or stop restoring them.",
        )

    def _report(self, stuck: list[Entry], cause: _Cause, span: str, is_hint: bool = False) -> None:
        # NaN stays NaN at any learning rate, and is for non-finite to name.
        if not (stuck := [entry for entry in stuck if not _holds_nan(entry.parameter)]):
            return
        layers = layers_of(stuck)
        names = [entry.name for entry in stuck] if is_hint else layers
        self.report(
            layers[0],
            f"{shortlist(names)} got gradients but didn't change in {span} steps.\n"
            f"{cause.account}, so these weights learn nothing.",
            cause.fix,
            modules=layers,
            severity="hint" if is_hint else None,
        )


def _is_learning(group: dict[str, Any]) -> bool:
    return any(parameter.grad is not None for parameter in group["params"])


def _rate(group: dict[str, Any]) -> float:
    """Optimizers that choose their own step size, like Adafactor, may hold None."""
    return float(group.get("lr") or 0)


def _is_half_precision_weight(entry: Entry) -> bool:
    """A norm's gain starts at 1, where usual steps round away, while its bias moves off 0."""
    return entry.parameter.element_size() == 2 and not entry.name.endswith("bias")


def _holds_nan(parameter: Tensor) -> bool:
    return bool(stored_values(parameter).isnan().any())
