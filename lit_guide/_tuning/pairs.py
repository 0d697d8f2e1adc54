"""Tells a small gain from the luck of two processes, by measuring it in several new pairs."""

from dataclasses import dataclass, replace

from lit_guide._tuning.gains import pooled
from lit_guide._tuning.lab import Lab, Measurement
from lit_guide._tuning.protocol import OutOfTime
from lit_guide._tuning.techniques import Setting

_MOST_PAIRS = 5


@dataclass(frozen=True)
class Outcome:
    """The pooled measurement of some pairs."""

    measurement: Measurement
    pairs: int
    helps: bool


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
    lowest_bar, outcome = least**0.5, None
    found: list[Measurement] = []
    while len(found) < _MOST_PAIRS and lab.clock() + seconds < lab.deadline:
        lab.close()
        try:
            found.append(lab.compare(setting, over, None, seconds))
        except OutOfTime:
            break
        pairs, gain = len(found), pooled([each.gain for each in found])
        # The mean alone would let one lucky pair decide.
        wins = sum(each.gain.ratio > lowest_bar and not each.loses_in_total for each in found)
        bar = max(lowest_bar, least ** (pairs**-0.5))
        helps = wins >= max(2, 2 * pairs / 3) and gain.low > bar
        outcome = Outcome(replace(found[-1], gain=gain), pairs, helps)
        if helps or gain.ratio < (lowest_bar if pairs > 1 else 1):
            break
    return outcome
