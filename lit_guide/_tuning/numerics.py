"""Whether two first steps, from the same weights and batch, differ by more than rounding."""

import math
from dataclasses import dataclass, field

import numpy as np

Samples = dict[str, np.ndarray]

# The relative size of one rounding. TF32 has float16's digits.
ROUNDING = {"float32": 2.0**-24, "float16": 2.0**-11, "bfloat16": 2.0**-8}
# For the loss and for the gradients. Those get more room, because a rounding that flips a ReLU or
# a maximum changes its gradient entirely.
_ALLOWED = {"float32": (1e-4, 0.01), "float16": (5e-3, 0.06), "bfloat16": (0.02, 0.15)}
# However much a network amplifies rounding. In a new ResNet-50, bfloat16 turns the gradients in
# another direction altogether, yet leaves the loss and their size alone.
_MOST_ALLOWED = {"loss": 0.05, "gradients": math.inf, "gradients' norm": 0.3}
_ALLOWED_IN_UPDATE = 0.01


@dataclass(frozen=True)
class FirstStep:
    """A run's first loss, and evenly spaced values of each parameter, with dropout off."""

    loss: float
    gradients: Samples
    weights: Samples = field(default_factory=dict)
    updates: Samples = field(default_factory=dict)
    # Whether it drew random numbers although dropout was off.
    is_random: bool = False

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.loss) and math.isfinite(_norm(self.gradients))


def coarsest(*formats: str) -> str:
    return max(formats, key=ROUNDING.__getitem__)


def disagreement(
    job: FirstStep, trial: FirstStep, number_format: str, nudged: FirstStep | None = None
) -> str | None:
    """Says what differs too much, if anything does.

    Args:
        job: The step of the job as it stands.
        trial: The step with a setting on.
        number_format: The coarsest that either of them computes in.
        nudged: The job's step with each weight off by one rounding. Some networks amplify that
            so much that they need more room.
    """
    if not trial.is_finite:
        return "the loss or the gradients are no longer finite"
    for_loss, for_gradients = _ALLOWED[number_format]
    allowed = [for_loss, for_gradients, for_gradients]
    if nudged is not None and nudged.is_finite:
        rooms = zip(allowed, _changes(job, nudged), _MOST_ALLOWED.values(), strict=True)
        allowed = [min(max(usual, 3 * amplified), most) for usual, amplified, most in rooms]
    changes = _changes(job, trial)
    for name, change, room in zip(_MOST_ALLOWED, changes, allowed, strict=True):
        if change > room:
            note = "; the step also draws random numbers" if job.is_random else ""
            return (
                f"it changes the {name} by {_share(change)}, and rounding explains "
                f"{_share(room)}{note}"
            )
    if lost := _lost_gradient(job, trial):
        return f"{lost} no longer gets a gradient"
    # Adam turns any rounding of a tiny gradient into a full step, so updates can be compared
    # only where the gradients are the same.
    if changes[1] == 0 and job.updates and trial.updates:
        size, change = _norm(job.updates), _distance(job.updates, trial.updates)
        if not change <= _ALLOWED_IN_UPDATE * size + 4 * ROUNDING["float32"] * _norm(job.weights):
            return f"it changes the optimizer's step by {_share(change / (size or change))}"
    return None


def _changes(job: FirstStep, other: FirstStep) -> tuple[float, float, float]:
    size = _norm(job.gradients)
    # A loss whose terms cancel is near zero, where a share of it means nothing.
    loss = abs(other.loss - job.loss) / (max(abs(job.loss), 0.01 * size) or 1)
    moved, grown = _distance(job.gradients, other.gradients), abs(_norm(other.gradients) - size)
    return loss, moved / (size or 1), grown / (size or 1)


def _lost_gradient(job: FirstStep, trial: FirstStep) -> str | None:
    """A small part that stops learning hardly shows in the norm of all gradients."""
    noticeable = 1e-3 * _norm(job.gradients)
    for name, gradient in job.gradients.items():
        if np.linalg.norm(gradient) > noticeable and not np.any(trial.gradients.get(name, 0)):
            return name
    return None


def _norm(samples: Samples) -> float:
    return math.hypot(*(np.linalg.norm(values) for values in samples.values()))


def _distance(one: Samples, other: Samples) -> float:
    return _norm({name: one.get(name, 0) - other.get(name, 0) for name in one | other})  # type: ignore[misc]


def _share(share: float) -> str:
    return f"{share:.0%}" if share >= 0.1 else f"{100 * share:.2g}%"
