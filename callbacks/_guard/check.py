"""What a rule is made of."""

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from itertools import takewhile
from typing import TYPE_CHECKING, ClassVar, TypeVar

from lit_guide.callbacks._guard.events import Listener, Observer
from lit_guide.callbacks.finding import Finding, Severity

if TYPE_CHECKING:
    from lit_guide.callbacks._guard.run import Run

_Observer = TypeVar("_Observer", bound=Observer)


class Check(Listener):
    """One rule. Its docstring is its page, in the form that `pages.py` describes.

    Attributes:
        rule: The public id.
        severity: That of its findings, unless one says otherwise.
        commands: The Trainer calls that it runs in.
        needs_whole_model: Whether it reads weights or gradients that a sharded strategy splits.
    """

    rule: ClassVar[str]
    severity: ClassVar[Severity] = "warning"
    commands: ClassVar[tuple[str, ...]] = ("fit",)
    needs_whole_model: ClassVar[bool] = False

    def __init__(self, run: "Run") -> None:
        super().__init__(run)
        self.ignored_globs: Sequence[str] = ()
        self.observers: list[Observer] = []
        self._reported: set[tuple[str, Severity]] = set()

    def observer(self, kind: type[_Observer]) -> _Observer:
        """Returns the run's one observer of this kind. Ask for it in `__init__`."""
        observer = self.run.observer(kind)
        self.observers.append(observer)
        return observer

    def is_ignored(self, path: str) -> bool:
        """Whether the user excused this module, or one that contains it."""
        return any(
            fnmatchcase(path, glob) or fnmatchcase(path, f"{glob}.*") for glob in self.ignored_globs
        )

    def report(
        self,
        where: str,
        message: str,
        fix: str,
        *,
        cause: str = "",
        modules: Iterable[str] = (),
        severity: Severity | None = None,
        step: int | None = None,
    ) -> None:
        """Emits a finding, unless there has been one for this cause or `where` is ignored.

        Args:
            where: A module path, an attribute, or a file and line.
            message: What was seen and at which step, then on a new line why it matters.
            fix: What to change, starting in lower case.
            cause: Tells apart mistakes that deserve a finding each. By default there is one.
            modules: The paths involved, from which the suggested `ignore` entry is made.
            severity: In place of the rule's own, as for a hint.
            step: When it was seen, if not now.
        """
        severity = severity or self.severity
        if (cause, severity) in self._reported or self.is_ignored(where):
            return
        self._reported.add((cause, severity))
        parent = _common_parent(modules)
        step = self.run.step if step is None else step
        finding = Finding(self.rule, severity, where, message, fix, step)
        self.run.unannounced.append((finding, f"{self.rule}:{parent}" if parent else self.rule))

    def is_undecided(self) -> bool:
        """Whether more steps might clear what it would report now. A short run then goes on."""
        return False

    def retire(self) -> None:
        """Stops the events, once there is nothing more to find."""
        self.run.remove(self)

    def cannot_run(self, reason: str) -> None:
        """Retires, and has the closing summary say why: "the strategy shards the model"."""
        self.run.not_checked[self.rule] = reason
        self.retire()


def _common_parent(paths: Iterable[str]) -> str:
    levels = zip(*(path.split(".") for path in paths), strict=False)
    return ".".join(names[0] for names in takewhile(lambda names: len(set(names)) == 1, levels))
