"""The rule train-mode-in-eval."""

from torch import nn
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
        its outputs). Monte Carlo dropout gets a hint, as does a hook's single pass through an
        outside network.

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
        if not evaluation.in_train_mode:
            return
        found = {p: m for p, m in evaluation.in_train_mode.items() if not self.is_ignored(p)}
        # Passes that feed a backward call are training, as in test-time adaptation.
        if not found or evaluation.used_graph or is_recalibration(evaluation):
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
        fix, severity = self._advice(evaluation, culprits)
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

    def _advice(self, evaluation: Evaluation, layers: dict[str, nn.Module]) -> tuple[str, Severity]:
        severity = severity_of(evaluation)
        if all(self.run.path(layer) is None for layer in layers.values()):
            fix = "call eval() on that network: Lightning switches only the module's own layers."
            # It may be a teacher or a momentum encoder at its work.
            return fix, "hint" if evaluation.by_hand and not evaluation.looped else severity
        if evaluation.by_hand:
            fix = "call eval() before evaluating, and restore each submodule's mode afterwards."
            return fix, severity
        return "remove the call to train(), or restore eval mode before the forward pass.", severity
