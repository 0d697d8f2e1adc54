"""Decides what to try next, and what to adopt."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from lit_guide._tuning.gains import Gain
from lit_guide._tuning.lab import Lab, Measurement, Rejected
from lit_guide._tuning.pairs import measure_in_pairs
from lit_guide._tuning.protocol import OutOfTime, TrialFailed
from lit_guide._tuning.techniques import Offer, Setting, Technique, compiles, label
from lit_guide.callbacks._support.output import counted

# Two processes of one job differ by about this much, however long they are timed.
_LEAST_GAIN = 1.02
# An addition whose range starts this far over the bar isn't measured a second time.
_SAFE_MARGIN = 1.05
# A control whose range is wider than this.
_NOISY = 1.3
# Shares of the budget: for the turns of one comparison, and kept back for the confirmation.
_COMPARISON_SHARE, _RESERVED_SHARE = 1 / 30, 0.15
_WITHIN_NOISE, _NOT_CONFIRMED = "within noise", "not confirmed"


@dataclass
class Row:
    """A line of the table."""

    technique: str
    verdict: str
    # What the gain is over.
    over: str = ""
    measurement: Measurement | None = None
    payback_steps: float | None = None
    helps: bool = False
    is_adopted: bool = False


class Search:
    """Tries each technique alone, combines those that help, confirms them, and then compiles.

    What time is left goes to gains that were too small to tell.

    Attributes:
        rows: The table so far.
        chosen: What is adopted.
        gain: Its gain over the job, or None if nothing is adopted.
    """

    def __init__(
        self,
        lab: Lab,
        budget_seconds: float,
        devices: int = 1,
        allow_nondeterminism: bool = False,
        announce: Callable[[str], None] = lambda text: None,
    ) -> None:
        self._lab, self._budget_seconds, self._devices = lab, budget_seconds, devices
        self._allow_nondeterminism, self._announce = allow_nondeterminism, announce
        self._least = _LEAST_GAIN
        self._ran_out_of_time = False
        # The rows that led to what is chosen.
        self._steps: list[Row] = []
        # The techniques that aren't ruled out, by family, each with its latest row.
        self._candidates: dict[str, tuple[Technique, Row]] = {}
        self.rows: list[Row] = []
        self.chosen: Setting = ()
        self.gain: Gain | None = None

    def run(self, offers: Sequence[tuple[str, Offer]]) -> None:
        ladders = [offer for _, offer in offers if not isinstance(offer, str)]
        reserve = _RESERVED_SHARE * self._budget_seconds
        self._lab.deadline -= reserve
        self._control()
        self._combine(self._try_alone([ladder for ladder in ladders if not _compiles(ladder)]))
        self._lab.deadline += reserve
        self._confirm()
        # Last and only once, because compiling takes longer than all the other trials.
        for ladder in filter(_compiles, ladders):
            self._compile(ladder[0])
        # Beside compiled code, each new process would have to compile again.
        if not compiles(self.chosen):
            self._look_again()
        for row in self._steps:
            row.is_adopted, row.verdict = True, "adopted"
        skipped = ((family, offer) for family, offer in offers if isinstance(offer, str))
        self.rows += [Row(family, f"not tried: {reason}") for family, reason in skipped]

    def advice(self) -> Iterator[str]:
        """Why another run might find more."""
        control = self.rows[0].measurement
        if control is not None and control.gain.high > _NOISY * control.gain.low:
            yield "The timings were noisy, which hides gains. Tune again while the machine is idle."
        if any(row.verdict == _verdict(OutOfTime()) for row in self.rows):
            yield "A larger budget would let the remaining trials finish."

    def _control(self) -> None:
        row = self._measure((), (), "the job", share=0.5)
        if row.measurement is not None:
            gain = row.measurement.gain
            # Where twins differ for sure, so may any two processes.
            self._least = max(_LEAST_GAIN, gain.low, 1 / gain.high)
            row.helps, row.verdict = False, "control: the same job in a second process"

    def _try_alone(self, ladders: list[Sequence[Technique]]) -> list[tuple[Technique, Row]]:
        """Returns each family's best that isn't ruled out, with the largest gain first."""
        best = self._candidates
        for technique, *higher in ladders:
            row = self._measure((technique,), ())
            if row.measurement is None or row.measurement.gain.high < 1 / self._least:
                continue
            if technique.gives_up_determinism and not self._allow_nondeterminism:
                if row.helps:
                    row.verdict = "gives up determinism, so it needs --allow_nondeterminism"
                continue
            for rung in higher:
                if not row.helps:
                    break
                # The bar is the rung below, so that timing goes on until that much is clear.
                next_row = self._measure((rung,), (), least=_LEAST_GAIN * _gain(row).ratio)
                if not next_row.helps:
                    if next_row.verdict == _WITHIN_NOISE:
                        next_row.verdict = f"not measurably faster than {technique.label}"
                    break
                technique, row = rung, next_row
            if technique.family not in best or _rank(row) > _rank(best[technique.family][1]):
                best[technique.family] = technique, row
        return sorted(best.values(), key=lambda found: _rank(found[1]), reverse=True)

    def _combine(self, candidates: list[tuple[Technique, Row]]) -> None:
        if not candidates or not candidates[0][1].helps:
            return
        self._adopt(*candidates[0])
        # Also those that did nothing alone: a slow loader hides every other gain.
        for technique, _ in candidates[1:]:
            row = self._measure((*self.chosen, technique), self.chosen)
            self._candidates[technique.family] = technique, row
            if row.helps and self._holds_up(technique, row):
                self._adopt(technique, row)

    def _holds_up(self, addition: Technique, row: Row) -> bool:
        """One that only just cleared the bar could hide behind the others in the confirmation."""
        if _gain(row).low > _SAFE_MARGIN * self._least:
            return True
        setting, name = (*self.chosen, addition), f"{row.technique}, again"
        again = self._measure(setting, self.chosen, name, least=self._least**0.5)
        if again.helps:
            again.verdict = "confirmed"
        else:
            row.verdict = _NOT_CONFIRMED
            self._rule_out([addition], unless_unclear=again)
        return again.helps

    def _confirm(self) -> None:
        """The best of several noisy figures is too high, so new processes measure it again."""
        if not self.chosen:
            return
        self._lab.close()
        name = f"{label(self.chosen)}, again"
        row = self._measure(self.chosen, (), name, share=3, least=self._least**0.5)
        if row.helps:
            self.gain, row.verdict, row.is_adopted = _gain(row), "confirmed", True
        elif not self._ran_out_of_time:
            for step in self._steps:
                step.verdict = _NOT_CONFIRMED
            self._rule_out(self.chosen, unless_unclear=row)
            self.chosen, self.gain, self._steps = (), None, []

    def _rule_out(self, techniques: Sequence[Technique], unless_unclear: Row) -> None:
        """What crashed or was slower when it was measured again gets no further chance."""
        if unless_unclear.verdict != _WITHIN_NOISE:
            for technique in techniques:
                del self._candidates[technique.family]

    def _compile(self, technique: Technique) -> None:
        setting = (*self.chosen, technique)
        row = self._measure(setting, self.chosen)
        if (measured := row.measurement) is None:
            return
        row.payback_steps = measured.payback_steps
        if not row.helps:
            return
        row.helps = False
        eager_seconds = measured.step_seconds * measured.gain.ratio
        steps = self._lab.facts.job_steps(eager_seconds, self._devices)
        if steps is None:
            row.verdict = "the job's length is unknown; set trainer.max_steps"
        elif row.payback_steps > steps:
            row.verdict = f"doesn't pay back within the job's {steps:,.0f} steps"
        else:
            self._announce(f"checking {label(setting)}")
            try:
                self._lab.check(setting)
            except TrialFailed as failure:
                row.verdict = _verdict(failure)
            else:
                row.helps = True
                self._adopt(technique, row)

    def _look_again(self) -> None:
        unclear = [
            (technique, row)
            for technique, row in self._candidates.values()
            if technique not in self.chosen
            and row.verdict in (_WITHIN_NOISE, _NOT_CONFIRMED)
            # Under heavy noise, more tries would only give luck more chances.
            and self._least < _gain(row).high < _NOISY * _gain(row).low
        ]
        for technique, _ in sorted(unclear, key=lambda found: -_gain(found[1]).ratio):
            self._measure_in_pairs(technique)

    def _measure_in_pairs(self, technique: Technique) -> None:
        setting, over = (*self.chosen, technique), label(self.chosen)
        self._announce(f"measuring {label(setting)} in new processes")
        seconds = _COMPARISON_SHARE * self._budget_seconds
        try:
            outcome = measure_in_pairs(self._lab, setting, self.chosen, self._least, seconds)
        except TrialFailed as failure:
            self.rows.append(Row(f"{label(setting)}, once more", _verdict(failure), over))
            return
        if outcome is not None:
            name = f"{label(setting)}, {counted(outcome.pairs, 'more time')}"
            row = Row(name, "", over)
            _judge(row, outcome.measurement, outcome.is_clear)
            self.rows.append(row)
            if row.helps:
                self._adopt(technique, row)

    def _adopt(self, technique: Technique, row: Row) -> None:
        self.chosen = (*self.chosen, technique)
        self.gain = self.gain.then(_gain(row)) if self.gain else _gain(row)
        self._steps.append(row)

    def _measure(
        self, setting: Setting, over: Setting, name: str = "", share: float = 1, least: float = 0
    ) -> Row:
        least = least or self._least
        row = Row(name or label(setting), "", label(over))
        self._announce(f"measuring {row.technique}")
        self._ran_out_of_time = False
        seconds = share * _COMPARISON_SHARE * self._budget_seconds
        try:
            measurement = self._lab.compare(setting, over, least, seconds)
        except TrialFailed as failure:
            self._ran_out_of_time = isinstance(failure, OutOfTime)
            row.verdict = _verdict(failure)
        else:
            _judge(row, measurement, is_clear=measurement.gain.low > least)
        self.rows.append(row)
        return row


def _judge(row: Row, measurement: Measurement, is_clear: bool) -> None:
    row.measurement, row.helps, gain = measurement, is_clear, measurement.gain
    row.verdict = "faster" if row.helps else "slower" if gain.high < 1 else _WITHIN_NOISE
    if row.helps and measurement.loses_in_total:
        row.helps, row.verdict = False, "its rare long steps outweigh the gain"
    if measurement.is_far_slower:
        row.verdict = f"cut short: it is {1 / gain.ratio:.1f}x slower"


def _verdict(failure: TrialFailed) -> str:
    return f"{'rejected' if isinstance(failure, Rejected) else 'cut short'}: {failure}"


def _compiles(ladder: Sequence[Technique]) -> bool:
    return ladder[0].family == "compile"


def _gain(row: Row) -> Gain:
    assert row.measurement is not None
    return row.measurement.gain


def _rank(row: Row) -> tuple[bool, float]:
    return row.helps, _gain(row).ratio
