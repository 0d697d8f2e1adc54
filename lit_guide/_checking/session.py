"""Makes every Trainer short, guarded and traceless, for as long as a `with` block lasts."""

import logging
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from importlib import import_module
from itertools import takewhile
from typing import Any

from lit_guide._checking.devices import fit_to_machine
from lit_guide._checking.files import Files
from lit_guide._checking.loggers import Loggers
from lit_guide._checking.outcome import Outcome
from lit_guide._checking.shortener import Shortener
from lit_guide._command.messages import calm_output
from lit_guide.callbacks import EvalModeAssertion, Guard
from lit_guide.callbacks._support import internals
from lit_guide.callbacks._support.patching import NAMESPACES, replace, wrap
from lit_guide.callbacks.checks.results.monitors import is_a

_LOG_CHANNELS = (*NAMESPACES, "lightning.fabric", "lightning_fabric")
# These write files, upload them, or leave too little to judge.
_SWITCHED_OFF = {"profiler": None, "model_registry": None, "fast_dev_run": False}


class Session(ExitStack):
    """One check. Leaving the block puts Lightning back as it was.

    Args:
        scratch: An existing folder, for whatever Lightning writes.
    """

    def __init__(self, scratch: str) -> None:
        super().__init__()
        self.has_started = False
        self._files, self._loggers = Files(self, scratch), Loggers(self, scratch)
        self._guards: list[Guard] = []
        self._shorteners: list[Shortener] = []
        self._notes: list[str] = []
        self._has_lost_ranks = False

    def __enter__(self) -> "Session":
        self._files.install()
        self._loggers.install()
        for namespace in NAMESPACES:
            trainer = import_module(namespace).Trainer
            wrap(self, trainer, "__init__", partial(self._build_trainer, namespace))
        internals.after_callbacks_are_final(self, self._prepare)
        self._hush_lightning()
        return self

    @property
    def has_shortened(self) -> bool:
        return any(each.has_shortened for each in self._shorteners)

    def outcome(self) -> Outcome:
        findings = {(f.rule, f.severity, f.where): f for g in self._guards for f in g.findings}
        return Outcome(
            findings=list(findings.values()),
            steps=sum(each.steps for each in self._shorteners),
            epochs=sum(each.epochs for each in self._shorteners),
            evaluations=sum(each.evaluations for each in self._shorteners),
            has_lost_ranks=self._has_lost_ranks,
            rules=sorted({rule for guard in self._guards for rule in guard._rules}),
            not_checked={
                r: why for g in self._guards for r, why in g._reasons_not_checked().items()
            },
            notes=list(dict.fromkeys(self._notes)),
        )

    def _build_trainer(
        self, namespace: str, original: Callable[..., None], trainer: Any, /, **options: Any
    ) -> None:
        notes = fit_to_machine(options, namespace)
        self._notes += notes
        self._has_lost_ranks |= any(note.startswith("Ran on 1 of") for note in notes)
        original(trainer, **{**options, **_SWITCHED_OFF})

    def _prepare(self, trainer: Any) -> None:
        self._loggers.contain(trainer)
        self._files.contain(trainer)
        # The guard covers what an EvalModeAssertion would stop the run for.
        unwanted = (Shortener, EvalModeAssertion)
        trainer.callbacks = [
            callback
            for callback in trainer.callbacks
            if not (isinstance(callback, unwanted) or is_a(callback, "ModelSummary"))
        ]
        if trainer.progress_bar_callback is not None:
            trainer.progress_bar_callback.disable()
        guards = [callback for callback in trainer.callbacks if isinstance(callback, Guard)]
        if not guards and not internals.is_tuning(trainer):
            guards.append(Guard())
            # Ahead of the script's callbacks, so that it sees what their hooks change.
            ours = takewhile(lambda c: c.__module__.startswith("lit_guide."), trainer.callbacks)
            internals.insert_callback(trainer, len(list(ours)), guards[0])
        for guard in guards:
            replace(self, guard, "_raise_on", None)
            replace(self, guard, "_is_silent", True)
        if not internals.is_tuning(trainer):
            self.has_started = True
            self._guards += guards
            self._shorteners.append(Shortener(guards[0], self._files.save_on_trial))
            internals.insert_callback(trainer, len(trainer.callbacks), self._shorteners[-1])

    def _hush_lightning(self) -> None:
        """Its advice and its news would bury the findings. Real warnings still show."""
        self.enter_context(calm_output())
        self.enter_context(warnings.catch_warnings())
        for namespace in NAMESPACES:
            advice = import_module(f"{namespace}.utilities.warnings").PossibleUserWarning
            warnings.filterwarnings("ignore", category=advice)
        warnings.filterwarnings("ignore", "The dirpath has changed")
        for channel in map(logging.getLogger, _LOG_CHANNELS):
            self.callback(channel.setLevel, channel.level)
            channel.setLevel(logging.WARNING)
