"""What a check found, and how much of the run it saw."""

import textwrap
from dataclasses import dataclass
from typing import NamedTuple

from lit_guide.callbacks import Finding
from lit_guide.callbacks._support.output import counted

_SEVERITIES = ("error", "warning", "hint")


class _Evidence(NamedTuple):
    steps: int = 1
    epochs: int = 0
    evaluations: int = 0


_OF_EVALUATION = _Evidence(steps=0, evaluations=1)
# The least that a rule must see for its silence to mean something. The others need one step.
_NEEDED = {
    "augmented-eval": _OF_EVALUATION,
    "dropped-eval-samples": _OF_EVALUATION,
    "frozen-norm-updates": _Evidence(steps=4),
    "grad-in-eval": _OF_EVALUATION,
    "memory-growth": _Evidence(steps=100),
    "metric-carryover": _Evidence(epochs=2),
    "missing-from-optimizer": _Evidence(steps=6),
    "monitor-direction": _Evidence(epochs=1),
    "no-gradient": _Evidence(steps=12),
    "random-in-eval": _OF_EVALUATION,
    "repeated-randomness": _Evidence(epochs=2),
    "retained-graph": _Evidence(steps=6),
    "scheduler-mismatch": _Evidence(steps=8, epochs=1),
    "split-leak": _Evidence(evaluations=1),
    "stale-checkpoint": _Evidence(epochs=1),
    "stale-gradients": _Evidence(steps=3),
    "state-changed-in-eval": _OF_EVALUATION,
    "train-mode-in-eval": _OF_EVALUATION,
    "weights-not-updating": _Evidence(steps=8),
}
_OF_RANKS = ("ranks-out-of-sync", "unsynced-monitor")


@dataclass(frozen=True)
class Outcome:
    """The result of one check.

    Attributes:
        has_lost_ranks: Whether it ran in one process, where the real run has several.
        rules: The ids of those that were on.
        not_checked: Why some of them could not run, by id.
        notes: How the run differed from the real one.
    """

    findings: list[Finding]
    steps: int
    epochs: int
    evaluations: int
    has_lost_ranks: bool
    rules: list[str]
    not_checked: dict[str, str]
    notes: list[str]

    @property
    def is_clean(self) -> bool:
        return all(finding.severity == "hint" for finding in self.findings)

    def __str__(self) -> str:
        ordered = sorted(self.findings, key=lambda finding: _SEVERITIES.index(finding.severity))
        lines = [self._headline(), *self.notes]
        if not (self.steps or self.evaluations):
            lines.append("Too little evidence for any rule to pass, as no step was completed.")
        elif unsure := self._with_too_little_evidence():
            lines.append(f"Too little evidence for: {', '.join(unsure)}.")
        for reason in dict.fromkeys(self.not_checked.values()):
            rules = sorted(rule for rule, why in self.not_checked.items() if why == reason)
            lines.append(f"Not fully checked, because {reason}: {', '.join(rules)}.")
        wrapped = (
            textwrap.fill(line, 100, subsequent_indent="  ", break_on_hyphens=False)
            for line in lines
        )
        return "\n\n".join([*map(str, ordered), "\n".join(wrapped)])

    def _headline(self) -> str:
        severities = [finding.severity for finding in self.findings]
        counts = [counted(severities.count(s), s) for s in _SEVERITIES if s in severities]
        return (
            f"Checked {counted(self.steps, 'step')}, {counted(self.epochs, 'epoch')} and "
            f"{counted(self.evaluations, 'evaluation')}: {', '.join(counts) or 'no findings'}."
        )

    def _with_too_little_evidence(self) -> list[str]:
        seen = _Evidence(self.steps, self.epochs, self.evaluations)
        settled = {finding.rule for finding in self.findings} | self.not_checked.keys()

        def lacks_evidence(rule: str) -> bool:
            if rule in _OF_RANKS:
                return self.has_lost_ranks
            return any(a < b for a, b in zip(seen, _NEEDED.get(rule, _Evidence()), strict=True))

        return [rule for rule in self.rules if rule not in settled and lacks_evidence(rule)]
