"""Names silent training mistakes while a run goes on."""

from collections.abc import Sequence
from typing import Any, Literal

from lightning.pytorch import LightningModule, Trainer
from typing_extensions import override

from lit_guide.callbacks._guard.runner import CheckRunner
from lit_guide.callbacks._support.output import counted, say
from lit_guide.callbacks.finding import Finding


class Guard(CheckRunner):
    """Watches any Lightning run, and names each mistake once, with its place and its fix.

    It only observes: weights and random state are the same with or without it.

    Args:
        raise_on: The mildest severity that stops the run with a `GuardError`. None never stops it.
        select: The ids of the rules to run. None runs them all.
        ignore: Rules to leave out, each as "rule", or as "rule:module.glob" for some layers only.

    Attributes:
        findings: Everything found so far, over all the runs that this callback watched.
        failed_checks: Checks that broke and were switched off. It is empty in a healthy guard.
    """

    # The guard that LIT_GUIDE=1 adds leaves the run to any other.
    _gives_way = False
    # `lit-guide check` shows the findings itself.
    _is_silent = False

    def __init__(
        self,
        raise_on: Literal["error", "warning"] | None = "error",
        select: Sequence[str] | None = None,
        ignore: Sequence[str] = (),
    ) -> None:
        super().__init__(raise_on, select, ignore)

    @override
    def setup(self, trainer: Any, pl_module: LightningModule, stage: str) -> None:
        others = [callback for callback in trainer.callbacks if callback is not self]
        if self._gives_way and any(isinstance(callback, Guard) for callback in others):
            trainer.callbacks = others
        else:
            super().setup(trainer, pl_module, stage)

    @override
    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().teardown(trainer, pl_module, stage)
        found = self.findings[self._findings_before_run :]
        if self._is_silent or (not found and stage != "fit"):
            return
        # A mistake that an earlier run named isn't named again, though it may still be there.
        noun = "new finding" if self._findings_before_run else "finding"
        lines = [f"Guard: {counted(len(found), noun) if found else f'no {noun}s'}."]
        for finding in found:
            # Hints were held back until now; the rest have been shown in full.
            headline = f"{finding.severity}[{finding.rule}] {finding.where}"
            lines.append(str(finding) if finding.severity == "hint" else headline)
        for reason in dict.fromkeys(self._not_checked.values()):
            rules = sorted(rule for rule, why in self._not_checked.items() if why == reason)
            lines.append(f"Not fully checked, because {reason}: {', '.join(rules)}.")
        say(trainer, "\n".join(lines).replace("\n", "\n  "))

    @override
    def _announce(self, finding: Finding, excuse: str, may_raise: bool = True) -> None:
        if self._is_silent:
            self.findings.append(finding)
        else:
            super()._announce(finding, excuse, may_raise)

    def _is_undecided(self) -> bool:
        """Whether more steps could still clear something that a rule would report now."""
        return self._watch is not None and any(c.is_undecided() for c in self._watch.run.checks)

    def _reasons_not_checked(self) -> dict[str, str]:
        return {**dict.fromkeys(self.failed_checks, "the check broke"), **self._not_checked}
