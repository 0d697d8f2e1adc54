"""What the guard reports."""

from dataclasses import dataclass
from typing import Any, Literal

Severity = Literal["error", "warning", "hint"]


@dataclass(frozen=True)
class Finding:
    """One mistake, seen in a run.

    Attributes:
        rule: The rule's id, such as "train-mode-in-eval".
        severity: "error" is certainly wrong, "warning" is wrong unless it was meant, and "hint"
            is worth knowing.
        where: A module path, an attribute, or a file and line.
        message: What was seen, and why it matters.
        fix: What to change.
        step: The Trainer's `global_step` when it was seen.
    """

    rule: str
    severity: Severity
    where: str
    message: str
    fix: str
    step: int

    def __str__(self) -> str:
        lines = [f"{self.severity}[{self.rule}] {self.message}", f"Fix: {self.fix}"]
        return "\n".join(lines).replace("\n", "\n  ")


class GuardError(RuntimeError):
    """Stops a run because of a finding.

    Attributes:
        finding: The finding that stopped it.
    """

    def __init__(self, finding: Finding, text: str | None = None) -> None:
        super().__init__(text or str(finding))
        self.finding = finding

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.finding, str(self))
