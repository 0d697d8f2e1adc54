"""Compares two settings: first their numbers, and then their speed, in alternating turns."""

import math
import statistics
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from lit_guide._tuning import numerics
from lit_guide._tuning.gains import Gain, paired_gain
from lit_guide._tuning.numerics import FirstStep
from lit_guide._tuning.protocol import Check, Opening, OutOfTime, TrialFailed, Turn
from lit_guide._tuning.techniques import Setting, compiles, label

if TYPE_CHECKING:
    from lit_guide._tuning.trial import Trial

# A machine's speed changes within a long turn, so short ones tell a gain in a third of the time.
# The long ones are for queues, of loader workers or of a device, which take a while to settle.
_SHORT_TURN_SECONDS, _LONG_TURN_SECONDS = 0.02, 0.1
_FEWEST_ROUNDS, _USUAL_ROUNDS, _MOST_ROUNDS = 3, 8, 500
_USUAL_SECONDS = 2.0
# A clear gain is measured on until its range is this narrow, so that gains can be ranked.
_NARROW = 1.12
# A range this narrow is within what two processes differ by, so more rounds would add nothing.
_PRECISE = 1.015
# An unclear gain is worth more time if its range, or else its estimate, is this far over the bar.
_MAY_BE_LARGE, _IS_LIKELY = 1.13, 1.015
_FAR_SLOWER = 2.0
_FORMATS = {"bf16": "bfloat16", "16": "float16"}


class Rejected(TrialFailed):
    """The setting changes what is computed."""


@dataclass(frozen=True)
class Measurement:
    """A setting beside its reference."""

    gain: Gain
    step_seconds: float
    memory_bytes: int
    # What it takes longer than the reference to get going, such as for compiling.
    setup_seconds: float = 0.0
    is_far_slower: bool = False
    # Rare long waits, such as for workers that restart each epoch, outweigh the usual gain.
    loses_in_total: bool = False

    @property
    def payback_steps(self) -> float:
        saved_seconds = self.step_seconds * (self.gain.ratio - 1)
        return math.ceil(self.setup_seconds / saved_seconds) if saved_seconds > 0 else math.inf


@dataclass
class _Runner:
    """A trial that is warm, and waits for its turns."""

    setting: Setting
    trial: "Trial"
    start_seconds: float
    turn: Turn
    turn_seconds: float = 0.0
    is_fresh: bool = True


class Lab:
    """Runs at most two trials at a time, beside a brief one for a check, and one trains at a time.

    Args:
        start: Starts a trial.
        deadline: When the budget ends, by `clock`.
        clock: Tells the time in seconds.
    """

    def __init__(
        self,
        start: Callable[[Setting, Check | None], "Trial"],
        deadline: float,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._start, self.deadline, self.clock = start, deadline, clock
        self._reference: _Runner | None = None
        self._nudged: dict[str, FirstStep | None] = {}

    def open(self) -> Turn:
        """Starts the job as it stands, and returns its warm-up's last step."""
        self._reference, opening = self._warm((), Check(), math.inf)
        assert opening.first_step is not None
        self.facts, self._first_step = opening.facts, opening.first_step
        self._check = Check(opening.batch, is_random=opening.first_step.is_random)
        if not self._first_step.is_finite:
            raise TrialFailed("its first loss or gradients aren't finite")
        return self._reference.turn

    def close(self) -> None:
        if self._reference is not None:
            self._reference.trial.close()
            self._reference = None

    def compare(
        self, setting: Setting, over: Setting, least: float | None, seconds: float
    ) -> Measurement:
        """Times both for about `seconds`, or until it is clear whether the gain exceeds `least`.

        Without a `least`, the gain's size has no say in when to stop, so results can be pooled.
        """
        reference = self._reference_for(over, seconds)
        # Compiled code is checked only if it wins, since with dropout off it compiles anew.
        check = None if compiles(setting) else self._check
        patience = math.inf if compiles(setting) else 5 * reference.start_seconds + 15
        runner, opening = self._warm(setting, check, patience)
        with closing(runner.trial):
            if setting and opening.first_step is not None:
                self._judge(setting, opening.first_step)
            return self._race(reference, runner, least, seconds)

    def check(self, setting: Setting) -> None:
        """Raises `Rejected` if the setting changes the first step by more than rounding."""
        self.close()
        self._judge(setting, self._first_step_of(setting, self._check))

    def _reference_for(self, setting: Setting, seconds: float) -> _Runner:
        # A process's speed shifts as it trains, so a used one is kept only if it is slow to start.
        old = self._reference
        if old and old.setting == setting and (old.is_fresh or old.start_seconds > seconds / 2):
            return old
        self.close()
        try:
            self._reference, _ = self._warm(setting, None, math.inf)
        except TrialFailed as failure:
            raise _blamed_on(setting, failure) from None
        return self._reference

    def _warm(
        self, setting: Setting, check: Check | None, patience: float
    ) -> tuple[_Runner, Opening]:
        trial, start = self._started(setting, check), self.clock()
        try:
            opening = trial.answer(patience, self.deadline)
            turn = trial.answer(patience, self.deadline)
        except BaseException:
            trial.close()
            raise
        return _Runner(setting, trial, self.clock() - start, turn), opening

    def _started(self, setting: Setting, check: Check | None) -> "Trial":
        if self.clock() >= self.deadline:
            raise OutOfTime
        return self._start(setting, check)

    def _first_step_of(self, setting: Setting, check: Check) -> FirstStep:
        with closing(self._started(setting, check)) as trial:
            return trial.answer(math.inf, self.deadline).first_step

    def _judge(self, setting: Setting, first_step: FirstStep) -> None:
        own = _FORMATS.get(self.facts.precision.partition("-")[0], "float32")
        # cuDNN convolves in TF32 unless it is told otherwise.
        uses_tf32 = self.facts.matmul_precision != "highest" or (
            self.facts.device == "cuda" and self.facts.has_image_weights
        )
        formats = (own, "float16" if uses_tf32 else own, *(t.number_format for t in setting))
        form = numerics.coarsest(*formats)
        if numerics.disagreement(self._first_step, first_step, form) is None:
            return
        if form not in self._nudged:
            nudge = replace(self._check, nudge=2 * numerics.ROUNDING[form])
            self._nudged[form] = self._first_step_of((), nudge)
        if problem := numerics.disagreement(self._first_step, first_step, form, self._nudged[form]):
            raise Rejected(problem)

    def _race(
        self, reference: _Runner, runner: _Runner, least: float | None, span: float
    ) -> Measurement:
        reference.is_fresh = False
        theirs: list[Turn] = []
        ours: list[Turn] = []
        start = self.clock()
        spare = (self.deadline - start) / 4
        turn_seconds = self._turn_seconds(runner.setting)
        for rounds in range(1, _MOST_ROUNDS + 1):
            try:
                # Each goes first in every other round, so that a steady drift favours neither.
                for is_ours in (False, True) if rounds % 2 else (True, False):
                    self._take_turn(runner if is_ours else reference, reference, turn_seconds)
            except OutOfTime:
                if rounds > _FEWEST_ROUNDS:
                    break
                raise
            theirs.append(reference.turn)
            ours.append(runner.turn)
            if rounds < _FEWEST_ROUNDS:
                continue
            before, after = _step_seconds(theirs), _step_seconds(ours)
            gain = paired_gain(before, after)
            if _is_far_slower(before, after):
                break
            spent = self.clock() - start
            if _is_clear(gain, least) and rounds >= _USUAL_ROUNDS and spent >= _USUAL_SECONDS:
                break
            worth = _spans_worth(gain, least) if runner.setting and least else 1
            if rounds >= 5 and spent > max(span, min(worth * span, spare)):
                break
        return _measurement(theirs, ours, runner, reference)

    def _turn_seconds(self, setting: Setting) -> float:
        has_workers = self.facts.workers or any(each.family == "workers" for each in setting)
        has_queue = has_workers or self.facts.device != "cpu"
        return _LONG_TURN_SECONDS if has_queue else _SHORT_TURN_SECONDS

    def _take_turn(self, runner: _Runner, reference: _Runner, seconds: float) -> None:
        is_trusted = runner is reference or compiles(runner.setting)
        patience = math.inf if is_trusted else 10 * reference.turn_seconds + 10
        start = self.clock()
        if start >= self.deadline:
            raise OutOfTime
        runner.trial.ask_for_turn(seconds)
        try:
            runner.turn = runner.trial.answer(patience, self.deadline)
        except TrialFailed as failure:
            if runner is not reference:
                raise
            # Also after the deadline: its answer would still come, out of step.
            self.close()
            raise _blamed_on(reference.setting, failure) from None
        runner.turn_seconds = max(runner.turn_seconds, self.clock() - start)


def _is_clear(gain: Gain, least: float | None) -> bool:
    if least is None:
        return gain.high < _PRECISE * gain.low
    return gain.high < least or (gain.low > least and gain.high < _NARROW * gain.low)


def _spans_worth(gain: Gain, least: float) -> int:
    """How many times the usual span a gain deserves, while a busy machine keeps it unclear."""
    if gain.low > least:
        return 1
    return 5 if gain.high > _MAY_BE_LARGE * least else 3 if gain.ratio > _IS_LIKELY * least else 1


def _measurement(
    theirs: list[Turn], ours: list[Turn], runner: _Runner, reference: _Runner
) -> Measurement:
    before, after = _step_seconds(theirs), _step_seconds(ours)
    setup_seconds = max(0.0, runner.start_seconds - reference.start_seconds)
    if compiles(runner.setting):
        # A turn in which it compiled again, for a new shape, belongs to the set-up.
        usual = statistics.median(after)
        stalls = [turn.steps * (turn.step_seconds - usual) for turn in ours]
        stalled = [s > 1 and t.step_seconds > 5 * usual for s, t in zip(stalls, ours, strict=True)]
        setup_seconds += sum(s for s, is_so in zip(stalls, stalled, strict=True) if is_so)
        after = [usual if is_so else s for s, is_so in zip(after, stalled, strict=True)]
    return Measurement(
        paired_gain(before, after),
        statistics.geometric_mean(after),
        max(turn.memory_bytes for turn in ours),
        setup_seconds,
        _is_far_slower(before, after),
        loses_in_total=sum(after) > sum(before),
    )


def _step_seconds(turns: list[Turn]) -> list[float]:
    return [turn.step_seconds for turn in turns]


def _is_far_slower(before: list[float], after: list[float]) -> bool:
    return all(new > _FAR_SLOWER * old for old, new in zip(before, after, strict=True))


def _blamed_on(setting: Setting, failure: TrialFailed) -> TrialFailed:
    if isinstance(failure, OutOfTime):
        return failure
    return TrialFailed(f"its reference, {label(setting)}, failed: {failure}", failure.details)
