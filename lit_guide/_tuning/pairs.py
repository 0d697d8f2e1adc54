"""Tells a small gain from the luck of two processes, by measuring it in several new pairs."""

from dataclasses import dataclass, replace

from lit_guide._tuning.gains import pooled
from lit_guide._tuning.lab import Lab, Measurement
from lit_guide._tuning.protocol import OutOfTime
from lit_guide._tuning.techniques import Setting

_FEWEST_PAIRS, _MOST_PAIRS = 3, 8


@dataclass(frozen=True)
class Outcome:
    """The pooled measurement of some pairs."""

    measurement: Measurement
    pairs: int
    is_clear: bool


def measure_in_pairs(
    lab: Lab, setting: Setting, over: Setting, least: float, seconds: float
) -> Outcome | None:
    """Adds pairs until the gain is clear or has faded. Returns None if none fits the budget.

    Args:
        lab: Runs the trials.
        setting: What is measured.
        over: Its reference.
        least: The bar for one pair. Luck evens out over several, so theirs is lower.
        seconds: How long each pair is timed.
    """
    bar, outcome = least**0.5, None
    found: list[Measurement] = []
    while len(found) < _MOST_PAIRS and lab.clock() + seconds < lab.deadline:
        lab.close()
        try:
            found.append(lab.compare(setting, over, None, seconds))
        except OutOfTime:
            break
        pairs, gain = len(found), pooled([each.gain for each in found])
        loses_in_total = 2 * sum(each.loses_in_total for each in found) > pairs
        measurement = replace(found[-1], gain=gain, loses_in_total=loses_in_total)
        is_clear = pairs >= _FEWEST_PAIRS and gain.low > bar
        outcome = Outcome(measurement, pairs, is_clear)
        if is_clear or gain.ratio < (bar if pairs > 1 else 1):
            break
    return outcome
