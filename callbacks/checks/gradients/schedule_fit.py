"""Whether a schedule's size shows that it was meant for another pace.

Any schedule may be longer than the run, which may have been shortened. So a mere difference in
length is no evidence, and a match with the run's length in the other unit is.
"""

import math

from lit_guide.callbacks._guard.plan import Plan
from lit_guide.callbacks.checks.gradients.schedule_pace import Pace
from lit_guide.callbacks.checks.gradients.schedule_sizes import Size

# No warm-up takes this many epochs.
_LONG_WARMUP = 50
_SPENT = 1e-3
# A factor closer to one than this was chosen for steps.
_GENTLE_DECAY = 0.995


def matches(length: float, planned: float) -> bool:
    """In a short run, a length that is merely close would often be so by chance."""
    if not length or planned == math.inf:
        return False
    return planned - 1 <= length <= planned or (planned > 400 and abs(length / planned - 1) < 0.15)


def fits_steps(size: Size, plan: Plan) -> bool:
    """Whether it is as long as the run is in steps or batches, and not just by chance."""
    # Limits are round numbers too.
    is_round = size.length % 5 == 0 and size.length <= 1000
    if matches(size.length, plan.max_epochs) or (plan.has_short_epochs and is_round):
        return False
    return matches(size.length, plan.steps) or matches(size.length, plan.batches)


def sized_in_steps(size: Size, plan: Plan) -> str | None:
    """For a schedule that advances by epoch, what shows that it counts steps."""
    if plan.ends_early and matches(size.length, plan.max_epochs):
        return None
    is_endless = plan.epochs == math.inf and plan.steps < math.inf
    epochs = 1 if is_endless else plan.epochs
    if size.length > 2 * epochs:
        is_long = size.length >= min(plan.steps, 10 * epochs) / 2
        if fits_steps(size, plan) or (size.counts_steps and is_long):
            return f"it lasts {size.length} steps"
    if size.warmup > epochs:
        is_telling = size.warmup >= _LONG_WARMUP or _counts_batches(size.warmup, plan)
        if size.counts_steps or is_telling:
            return f"it rises for {size.warmup} steps"
    if size.drops and all(drop > epochs and _counts_batches(drop, plan) for drop in size.drops):
        return f"it first falls after {size.drops[0]} steps"
    return None


def sized_in_epochs(size: Size, plan: Plan) -> str | None:
    """For a schedule that advances by step, what shows that it counts epochs."""
    if size.counts_steps and not matches(size.length, plan.epochs):
        return None
    if plan.epochs == math.inf or plan.steps < 3 * plan.epochs:
        return None
    # One that lasts an epoch may be restarted, or be meant to swing.
    if 0 < size.length <= plan.epochs and size.length != plan.steps_per_epoch:
        return f"it ends after {size.length} advances"
    if size.drops and size.drops[-1] > plan.epochs:
        return None
    if size.drops and size.decay == 1:
        return f"it makes its last drop after {size.drops[-1]} advances"
    if (
        plan.steps < math.inf
        and 0 < size.decay < _GENTLE_DECAY
        and size.decay ** (plan.steps / 2) < _SPENT
    ):
        return f"it takes the rate below {_SPENT:g} of its start before half of the run"
    return None


def ignores_accumulation(pace: Pace, size: Size, plan: Plan) -> tuple[str, str] | None:
    """What shows that batches were taken for optimizer steps or the reverse, and the fix."""
    updates = round(plan.batches * pace.updates / pace.batches, 0)
    if pace.advances >= 0.9 * pace.batches and matches(size.length, updates):
        return (
            f"advances at every batch, but lasts the run's {size.length} optimizer steps.\n"
            "With gradient accumulation, it is spent long before the run ends.",
            "step it only when the optimizer steps.",
        )
    # Cutting a run down leaves it with as many batches as the whole would have had steps.
    fits_batches = plan.steps < size.length == plan.batches and not plan.is_limited
    if pace.advances <= pace.updates + 1 and fits_batches:
        return (
            f"advances at every optimizer step, but lasts the run's {size.length} batches.\n"
            "With gradient accumulation, the run ends early in the schedule.",
            "size it from trainer.estimated_stepping_batches.",
        )
    return None


def _counts_batches(mark: int, plan: Plan) -> bool:
    """Whether it is whole epochs or quarters of the run in steps, and no usual number of epochs."""
    is_usual = mark % 5 == 0 and mark <= 300
    if mark > plan.steps or plan.steps == math.inf or is_usual or plan.is_limited:
        return False
    in_epochs = plan.steps_per_epoch >= 4 and mark % plan.steps_per_epoch == 0
    return in_epochs or 4 * mark % plan.steps == 0
