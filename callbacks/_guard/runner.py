"""The callback behind Guard and EvalModeAssertion: Lightning's hooks in, findings out."""

from collections.abc import Sequence
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from torch import Tensor
from torch.optim import Optimizer
from typing_extensions import override

from lit_guide.callbacks._guard.compiler import never_compiled
from lit_guide.callbacks._guard.run import Run
from lit_guide.callbacks._guard.selection import all_checks, choose_rules
from lit_guide.callbacks._guard.watch import Watch
from lit_guide.callbacks._support.errors import check_choice
from lit_guide.callbacks._support.namespaces import Callback
from lit_guide.callbacks._support.output import say
from lit_guide.callbacks.finding import Finding, GuardError

_RAISES_ON = {"error": ("error",), "warning": ("error", "warning"), None: ()}


class CheckRunner(Callback):
    """Runs the chosen checks over one Trainer call at a time. A copy of it watches nothing."""

    def __init__(
        self, raise_on: str | None, select: Sequence[str] | None, ignore: Sequence[str]
    ) -> None:
        check_choice("raise_on", raise_on, list(_RAISES_ON))
        self._raise_on = raise_on
        self._rules = choose_rules(select, ignore)
        self.findings: list[Finding] = []
        self.failed_checks: list[str] = []
        self._findings_before_run = 0
        self._not_checked: dict[str, str] = {}
        self._watch: Watch | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_watch": None}

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._close()
        run = Run(trainer, pl_module, self)
        for rule, globs in self._rules.items():
            run.add(all_checks()[rule], globs)
        self._findings_before_run, self._not_checked = len(self.findings), run.not_checked
        self._watch = Watch(run, self._announce, stops=self._raise_on is not None)

    @override
    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._watch:
            self._watch.start()

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._watch:
            self._watch.send("on_train_start")

    @override
    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._watch:
            self._watch.start_epoch()

    @override
    def on_train_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._watch:
            self._watch.start_train_batch(batch)

    # Under manual optimization, these three are called from a step that may be compiled.
    @override
    @never_compiled
    def on_before_backward(self, trainer: Any, pl_module: Any, loss: Tensor) -> None:
        if self._watch:
            self._watch.start_backward(loss)

    @override
    @never_compiled
    def on_after_backward(self, trainer: Any, pl_module: Any) -> None:
        event = "on_after_backward"
        if self._watch and self._watch.run.handlers[event]:
            self._watch.send_from_step(event)

    @override
    @never_compiled
    def on_before_optimizer_step(self, trainer: Any, pl_module: Any, optimizer: Optimizer) -> None:
        event = "on_before_optimizer_step"
        if self._watch and self._watch.run.handlers[event]:
            self._watch.send_from_step(event, optimizer)

    @override
    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._watch:
            self._watch.finish_train_batch(outputs, batch)

    @override
    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._watch:
            other = {"test": "testing", "predict": "prediction"}
            self._watch.start_evaluation(other.get(self._watch.run.command, "validation"))

    on_test_start = on_predict_start = on_validation_start

    @override
    def on_validation_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if self._watch:
            self._watch.start_eval_batch(batch, batch_idx, dataloader_idx)

    on_test_batch_start = on_predict_batch_start = on_validation_batch_start

    @override
    def on_validation_batch_end(
        self,
        trainer: Any,
        pl_module: Any,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if self._watch:
            self._watch.finish_eval_batch(outputs, batch, batch_idx, dataloader_idx)

    on_test_batch_end = on_predict_batch_end = on_validation_batch_end

    @override
    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._watch:
            self._watch.send("on_eval_epoch_end")

    on_test_epoch_end = on_predict_epoch_end = on_validation_epoch_end

    @override
    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._watch:
            self._watch.finish_evaluation()

    on_test_end = on_predict_end = on_validation_end

    @override
    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._watch:
            self._watch.finish_epoch()

    @override
    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        if self._watch:
            try:
                self._watch.fail(exception)
                for finding, excuse in self._watch.run.unannounced:
                    self._announce(finding, excuse, may_raise=False)
            finally:
                self._close()

    @override
    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self._watch:
            try:
                self._watch.finish()
            finally:
                self._close()

    def _close(self) -> None:
        watch, self._watch = self._watch, None
        if watch:
            watch.close()

    def _announce(self, finding: Finding, excuse: str, may_raise: bool = True) -> None:
        identity = (finding.rule, finding.severity, finding.where)
        is_new = all(identity != (f.rule, f.severity, f.where) for f in self.findings)
        if is_new:
            self.findings.append(finding)
        text = f'{finding}\n  If intended: {type(self).__name__}(ignore=["{excuse}"])'
        if may_raise and finding.severity in _RAISES_ON[self._raise_on]:
            raise GuardError(finding, text)
        if is_new and finding.severity != "hint" and self._watch:
            say(self._watch.run.trainer, text)
