"""What a trial's process is told, and what it answers."""

from dataclasses import dataclass

from lit_guide._tuning.facts import Facts
from lit_guide._tuning.numerics import FirstStep


@dataclass(frozen=True)
class Check:
    """Asks a trial to record its first step."""

    # The job's own first batch, pickled. None records the trial's.
    batch: bytes | None = None
    nudge: float = 0.0
    is_random: bool = False


@dataclass(frozen=True)
class Opening:
    """Sent after the first optimizer step."""

    facts: Facts
    first_step: FirstStep | None
    batch: bytes | None


@dataclass(frozen=True)
class Turn:
    """Sent after the warm-up, and then for each request to train for some seconds."""

    step_seconds: float
    steps: int
    memory_bytes: int


class TrialFailed(Exception):
    """Its message is the reason, for the table."""

    def __init__(self, reason: str, details: str = "", is_bad_input: bool = False) -> None:
        super().__init__(reason)
        self.details, self.is_bad_input = details, is_bad_input


class OutOfTime(TrialFailed):
    """The budget has ended."""

    def __init__(self) -> None:
        super().__init__("the time budget ran out")
