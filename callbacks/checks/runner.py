"""The callback behind Guard and EvalModeAssertion: Lightning's hooks in, findings out."""

import warnings
from collections.abc import Sequence
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from typing_extensions import override

from lit_guide.callbacks._support.errors import check_choice
from lit_guide.callbacks._support.module_hooks import is_capturing
from lit_guide.callbacks._support.namespaces import Callback
from lit_guide.callbacks._support.output import say
from lit_guide.callbacks.checks.evaluation import Evaluation
from lit_guide.callbacks.checks.observer import EvaluationObserver
from lit_guide.callbacks.checks.rule import Check
from lit_guide.callbacks.checks.selection import CHECKS, choose_rules
from lit_guide.callbacks.finding import Finding, GuardError

_RAISES_ON = {"error": ("error",), "warning": ("error", "warning"), None: ()}


class CheckRunner(Callback):
    """Runs the chosen checks over one Trainer call at a time."""

    def __init__(
        self, raise_on: str | None, select: Sequence[str] | None, ignore: Sequence[str]
    ) -> None:
        check_choice("raise_on", raise_on, list(_RAISES_ON))
        self._raise_on = raise_on
        self._rules = choose_rules(select, ignore)
        self.findings: list[Finding] = []
        self.failed_checks: list[str] = []
        self._findings_before_run = 0
        self._observer: EvaluationObserver | None = None
        self._checks: list[Check] = []
        self._new: list[tuple[Finding, str]] = []

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_observer": None, "_checks": []}

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._stop()
        self._findings_before_run = len(self.findings)
        self._new = []
        self._checks = [CHECKS[rule](globs, self._collect) for rule, globs in self._rules.items()]
        self._observer = EvaluationObserver(pl_module, self._fail_all)
        self._watch()

    @override
    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # The observer rests during the training step. It wakes this early to see the callbacks
        # whose on_train_batch_end runs before ours.
        if not is_capturing():
            self._watch()

    @override
    def on_train_batch_end(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        self._watch()
        self._judge_hooks(trainer)

    @override
    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._judge_hooks(trainer)

    @override
    def on_validation_batch_start(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        self._start_batch("validation")

    @override
    def on_test_batch_start(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        self._start_batch("testing")

    @override
    def on_predict_batch_start(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        self._start_batch("prediction")

    @override
    def on_validation_batch_end(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        if self._observer is not None:
            self._judge(trainer, self._observer.finish_batch(), is_over=False)

    on_test_batch_end = on_predict_batch_end = on_validation_batch_end

    @override
    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._judge(trainer, [], is_over=True)
        self._judge_hooks(trainer)

    on_test_end = on_predict_end = on_validation_end

    @override
    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self._stop()

    @override
    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        try:
            self._judge_hooks(trainer)
        finally:
            self._stop()

    def _collect(self, finding: Finding, excuse: str) -> None:
        self._new.append((finding, excuse))

    def _watch(self) -> None:
        if self._observer is not None and self._checks:
            self._observer.hooks.switch_on()

    def _stop(self) -> None:
        if self._observer is not None:
            self._observer.hooks.remove()
        self._observer, self._checks = None, []

    def _start_batch(self, activity: str) -> None:
        if self._observer is not None:
            self._watch()
            self._observer.start_batch(activity)

    def _judge_hooks(self, trainer: Trainer) -> None:
        for evaluation in self._observer.finish_hooks() if self._observer else ():
            self._judge(trainer, [evaluation], is_over=True)

    def _judge(self, trainer: Trainer, evaluations: list[Evaluation], is_over: bool) -> None:
        for check in list(self._checks):
            try:
                for evaluation in evaluations:
                    check.on_evaluation(evaluation)
                if is_over:
                    check.on_evaluation_end()
            except Exception as error:
                self._fail(check, error)
        while self._new:
            self._announce(trainer, *self._new.pop(0))

    def _announce(self, trainer: Trainer, finding: Finding, excuse: str) -> None:
        identity = (finding.rule, finding.severity, finding.where)
        is_new = all(identity != (f.rule, f.severity, f.where) for f in self.findings)
        if is_new:
            self.findings.append(finding)
        text = f'{finding}\n  If intended: {type(self).__name__}(ignore=["{excuse}"])'
        if finding.severity in _RAISES_ON[self._raise_on]:
            raise GuardError(finding, text)
        if is_new and finding.severity != "hint":
            say(trainer, text)

    def _fail(self, check: Check, error: Exception) -> None:
        self._checks.remove(check)
        self.failed_checks.append(check.rule)
        warnings.warn(
            f"The check {check.rule} failed with {error!r} and is off for this run. "
            "Training is not affected. Please report this to lit-guide.",
            stacklevel=1,
        )

    def _fail_all(self, error: Exception) -> None:
        for check in list(self._checks):
            self._fail(check, error)
