"""What a rule is made of."""

from collections.abc import Callable, Iterable, Sequence
from fnmatch import fnmatchcase
from itertools import takewhile
from typing import ClassVar

from lit_guide.callbacks.checks.evaluation import Evaluation
from lit_guide.callbacks.finding import Finding, Severity


class Check:
    """One rule. A check lives for one run, and overrides the events that it needs."""

    rule: ClassVar[str]
    severity: ClassVar[Severity] = "warning"

    def __init__(self, ignored_globs: Sequence[str], emit: Callable[[Finding, str], None]) -> None:
        """`emit` takes each finding, and the entry of `ignore` that would let it pass."""
        self._ignored_globs = ignored_globs
        self._emit = emit
        self._reported: set[tuple[str, Severity]] = set()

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
        self,
        where: str,
        message: str,
        fix: str,
        step: int,
        *,
        cause: str,
        modules: Iterable[str] = (),
        severity: Severity | None = None,
    ) -> None:
        """Emits one finding per `cause`, whichever `modules` it shows in from batch to batch."""
        severity = severity or self.severity
        if (cause, severity) in self._reported:
            return
        self._reported.add((cause, severity))
        parent = _common_parent(modules)
        excuse = f"{self.rule}:{parent}" if parent else self.rule
        self._emit(Finding(self.rule, severity, where, message, fix, step), excuse)


def _common_parent(paths: Iterable[str]) -> str:
    levels = zip(*(path.split(".") for path in paths), strict=False)
    return ".".join(names[0] for names in takewhile(lambda names: len(set(names)) == 1, levels))
