"""The rule train-mode-in-eval."""

from typing_extensions import override

from lit_guide.callbacks._guard.evaluation import Evaluation
from lit_guide.callbacks._guard.layers import has_running_statistics
from lit_guide.callbacks.checks.mode.evaluating import (
    EvaluationCheck,
    called_at,
    is_recalibration,
    severity_of,
    subject,
)
from lit_guide.callbacks.finding import Severity

_IN_A_STEP = "remove the call to train(), or restore eval mode before the forward pass."
_BY_HAND = "call eval() before evaluating, and restore each submodule's mode afterwards."
_OUTSIDE = "call eval() on that network: Lightning switches only the module's own layers."


class TrainModeInEval(EvaluationCheck):
    """A layer whose behaviour depends on its mode ran in train mode during evaluation.

    That covers dropout, RReLU, attention and recurrent layers with dropout, norm layers with
    running statistics, and a layer of your own that reads `self.training` and draws random numbers.
    The layer may be in a network outside the LightningModule, such as a callback's averaged copy.

    Why it matters:
        Dropout makes the scores noisy and too low. BatchNorm scores each batch by its own
        statistics, and learns them from the evaluation data.

    Failing:
        class Model(Base):
            @torch.no_grad()
            def on_train_epoch_end(self):
                losses = [self.loss(batch) for batch in self.trainer.val_dataloaders]
                self.log("own_loss", torch.stack(losses).mean())

        fit(Model())

    Fixed:
        class Model(Base):
            @torch.no_grad()
            def on_train_epoch_end(self):
                self.eval()
                losses = [self.loss(batch) for batch in self.trainer.val_dataloaders]
                self.train()
                self.log("own_loss", torch.stack(losses).mean())

        fit(Model())

    Stays quiet on:
        `p=0`, norm layers without running statistics, passes that feed a backward call, and
        BatchNorm recalibration in a hook (`update_bn`, reset statistics, or a loop that discards
        its outputs). Monte Carlo dropout gets a hint, as does an outside network that a hook runs
        just once, or around a training batch.

    Known false alarms and misses:
        It warns of BatchNorm kept in train mode on purpose in an evaluation step, recalibration
        that keeps its outputs and doesn't reset the statistics, several teacher passes in train
        mode in a hook, and Monte Carlo dropout inside compiled code. It misses TorchScript layers,
        your own layers inside compiled code, and a hand-written loop over a model that was
        compiled in place or whose BatchNorm has `momentum=None`. A step that passes each batch
        twice gets only the hint.
    """

    rule = "train-mode-in-eval"

    @override
    def on_evaluation(self, evaluation: Evaluation) -> None:
        # Passes that feed a backward call are training, as in test-time adaptation.
        if evaluation.used_graph:
            return
        if evaluation.in_train_mode:
            fix = _BY_HAND if evaluation.by_hand else _IN_A_STEP
            self._judge(evaluation, fix, severity_of(evaluation))
        if (outside := evaluation.outside) is not None:
            # It may be a teacher or a momentum encoder at its work.
            may_teach = not outside.looped or "on_train_batch" in outside.activity
            self._judge(outside, _OUTSIDE, "hint" if outside.by_hand and may_teach else "warning")

    def _judge(self, evaluation: Evaluation, fix: str, severity: Severity) -> None:
        found = {p: m for p, m in evaluation.in_train_mode.items() if not self.is_ignored(p)}
        if not found or is_recalibration(evaluation):
            return
        norms = {path: layer for path, layer in found.items() if has_running_statistics(layer)}
        if evaluation.resampled and not norms:
            self.report(
                next(iter(found)),
                f"{subject(found)} ran in train mode several times on one input during "
                f"{evaluation.activity}, which looks like Monte Carlo dropout.",
                "nothing if that is meant; otherwise evaluate in eval mode.",
                step=evaluation.step,
                cause=evaluation.activity,
                modules=found,
                severity="hint",
            )
            return
        culprits = norms if evaluation.resampled else found
        harm = "Scores are noisy and too low, so the wrong checkpoint may be kept."
        if norms:
            harm = "Scores depend on the batch, and evaluation data leaks into running statistics."
        self.report(
            next(iter(culprits)),
            f"{subject(culprits)} ran in train mode during {evaluation.activity}, at step "
            f"{evaluation.step}.\n{harm}{called_at(evaluation.train_mode_site)}",
            fix,
            step=evaluation.step,
            cause=evaluation.activity,
            modules=culprits,
            severity=severity,
        )
