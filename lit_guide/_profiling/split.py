"""A step's mean time, by part."""

from collections import defaultdict
from dataclasses import dataclass

from lit_guide._profiling.parts import Part
from lit_guide._profiling.timeline import Step

_FEWEST_STEPS_FOR_A_PAUSE = 10
_SMALLEST_PAUSE = 0.1


@dataclass(frozen=True)
class Split:
    """Means over the timed steps.

    Attributes:
        seconds: Of one step, by part.
        steps: How many were timed.
        pauses: Seconds that a part took in just one step, which aren't in `seconds`.
        outside: All the seconds between these steps, by part.
    """

    seconds: dict[Part, float]
    steps: int
    pauses: dict[Part, float]
    outside: dict[Part, float]

    @property
    def total(self) -> float:
        return sum(self.seconds.values())

    @property
    def outside_ratio(self) -> float:
        """The time between the steps, as a multiple of theirs."""
        return sum(self.outside.values()) / (self.total * self.steps)

    @property
    def worst_outside(self) -> Part:
        return max(self.outside, key=lambda part: self.outside[part])

    def of(self, *phases: str) -> float:
        return sum(seconds for part, seconds in self.seconds.items() if part.phase in phases)

    def parts(self, phase: str) -> list[Part]:
        """The costliest first."""
        found = (part for part in self.seconds if part.phase == phase)
        return sorted(found, key=lambda part: -self.seconds[part])


def mean_split(steps: list[Step], updates: int) -> Split:
    """A cost that recurs counts in full, however rarely. One that came once is set apart."""
    total = sum(step.total for step in steps)
    can_tell = len(steps) >= _FEWEST_STEPS_FOR_A_PAUSE and updates > 1
    seconds, pauses = {}, {}
    for part in dict.fromkeys(part for step in steps for part in step.seconds):
        times = sorted(step.seconds.get(part, 0.0) for step in steps)
        if can_tell and times[-1] > 3 * times[-2] + _SMALLEST_PAUSE * total:
            pauses[part] = times[-1] - times[-2]
        seconds[part] = (sum(times) - pauses.get(part, 0.0)) / len(steps)
    outside: dict[Part, float] = defaultdict(float)
    # What came before the first step may be the whole start of the run.
    for step in steps[1:]:
        for part, value in step.seconds_outside.items():
            outside[part] += value
    return Split(seconds, len(steps), pauses, outside)
