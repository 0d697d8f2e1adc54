"""Names silent training mistakes while a run goes on."""

from collections.abc import Sequence
from typing import Literal

from lightning.pytorch import LightningModule, Trainer
from typing_extensions import override

from lit_guide.callbacks._guard.runner import CheckRunner
from lit_guide.callbacks._support.output import counted, say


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

    def __init__(
        self,
        raise_on: Literal["error", "warning"] | None = "error",
        select: Sequence[str] | None = None,
        ignore: Sequence[str] = (),
    ) -> None:
        super().__init__(raise_on, select, ignore)

    @override
    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().teardown(trainer, pl_module, stage)
        found = self.findings[self._findings_before_run :]
        if not found and stage != "fit":
            return
        lines = [f"Guard: {counted(len(found), 'finding') if found else 'no findings'}."]
        for finding in found:
            # Hints were held back until now; the rest have been shown in full.
            headline = f"{finding.severity}[{finding.rule}] {finding.where}"
            lines.append(str(finding) if finding.severity == "hint" else headline)
        for reason in dict.fromkeys(self._not_checked.values()):
            rules = sorted(rule for rule, why in self._not_checked.items() if why == reason)
            lines.append(f"Not fully checked, because {reason}: {', '.join(rules)}.")
        say(trainer, "\n".join(lines).replace("\n", "\n  "))
