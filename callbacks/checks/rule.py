"""What a rule is made of."""

from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from typing import ClassVar

from lit_guide.callbacks.checks.evaluation import Evaluation
from lit_guide.callbacks.finding import Finding, Severity


class Check:
    """One rule. A check lives for one run, and overrides the events that it needs."""

    rule: ClassVar[str]
    severity: ClassVar[Severity] = "warning"

    def __init__(self, ignored_globs: Sequence[str], emit: Callable[[Finding], None]) -> None:
        self._ignored_globs = ignored_globs
        self._emit = emit

    def on_evaluation(self, evaluation: Evaluation) -> None:
        """Called after each evaluation batch, and after a hook that ran forward passes."""

    def on_evaluation_end(self) -> None:
        """Called when no more batches of the same evaluation will follow."""

    def is_ignored(self, path: str) -> bool:
        """Whether the user excused this module, or one that contains it."""
        return any(
            fnmatchcase(path, glob) or fnmatchcase(path, f"{glob}.*")
            for glob in self._ignored_globs
        )

    def report(
        self, where: str, message: str, fix: str, step: int, severity: Severity | None = None
    ) -> None:
        self._emit(Finding(self.rule, severity or self.severity, where, message, fix, step))
