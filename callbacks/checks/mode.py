"""Rules about train mode, eval mode and gradients during evaluation."""

from torch import nn
from typing_extensions import override

from lit_guide.callbacks._support.output import counted
from lit_guide.callbacks.checks.call_site import CallSite
from lit_guide.callbacks.checks.evaluation import Evaluation
from lit_guide.callbacks.checks.layers import has_running_statistics
from lit_guide.callbacks.checks.rule import Check
from lit_guide.callbacks.finding import Severity


class TrainModeInEval(Check):
    """A layer whose behaviour depends on its mode ran in train mode during evaluation.

    Dropout makes the scores noisy and too low. BatchNorm scores each batch by its own statistics,
    and learns them from the evaluation data.
    """

    rule = "train-mode-in-eval"

    @override
    def on_evaluation(self, evaluation: Evaluation) -> None:
        found = {p: m for p, m in evaluation.in_train_mode.items() if not self.is_ignored(p)}
        # Passes that feed a backward call are training, as in test-time adaptation.
        if not found or evaluation.used_graph or _is_recalibration(evaluation):
            return
        norms = {path: layer for path, layer in found.items() if has_running_statistics(layer)}
        if evaluation.resampled and not norms:
            self.report(
                next(iter(found)),
                f"{_subject(found)} ran in train mode several times on one input during "
                f"{evaluation.activity}, which looks like Monte Carlo dropout.",
                "nothing if that is meant; otherwise evaluate in eval mode.",
                evaluation.step,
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
            f"{_subject(culprits)} ran in train mode during {evaluation.activity}, at step "
            f"{evaluation.step}.\n{harm}{_called_at(evaluation.train_mode_site)}",
            "call eval() before evaluating, and restore each submodule's mode afterwards."
            if evaluation.by_hand
            else "remove the call to train(), or restore eval mode before the forward pass.",
            evaluation.step,
            cause=evaluation.activity,
            modules=culprits,
            severity=_severity(evaluation),
        )


class GradInEval(Check):
    """Evaluation built an autograd graph and never used it.

    The graph keeps every layer's activations alive, which can double the memory of a forward pass.
    """

    rule = "grad-in-eval"
    _suspect: tuple[list[str], Evaluation] | None = None
    _graph_was_used = False

    @override
    def on_evaluation(self, evaluation: Evaluation) -> None:
        self._graph_was_used |= evaluation.used_graph
        # A container only passes on the graph of its layers, so it follows their excuse.
        excused = [path for path in evaluation.built_graph if self.is_ignored(path)]
        parts = {id(evaluation.built_graph[path]) for path in excused}
        paths = [
            path
            for path, module in evaluation.built_graph.items()
            if not any(id(part) in parts for part in module.modules())
        ]
        if paths and self._suspect is None:
            self._suspect = (paths, evaluation)

    @override
    def on_evaluation_end(self) -> None:
        # The verdict waits until now, because one backward call may serve all the batches.
        suspect, used = self._suspect, self._graph_was_used
        self._suspect, self._graph_was_used = None, False
        if suspect is None or used or suspect[1].used_graph or _is_recalibration(suspect[1]):
            return
        paths, evaluation = suspect
        path = paths[-1]
        self.report(
            path,
            f"{_subject({path: evaluation.built_graph[path]})} built an autograd graph during "
            f"{evaluation.activity}, at step {evaluation.step}, and nothing used it.\n"
            f"The graph holds every activation, which wastes memory and time."
            f"{_called_at(evaluation.graph_site)}",
            "evaluate inside `with torch.no_grad():`."
            if evaluation.by_hand
            else "remove the call that turns gradients on, such as torch.enable_grad().",
            evaluation.step,
            cause=evaluation.activity,
            # The LightningModule itself goes by its class name, which is no part of any path.
            modules=[p for p in paths if p != type(evaluation.built_graph[p]).__name__],
            severity=_severity(evaluation),
        )


def _severity(evaluation: Evaluation) -> Severity:
    return "hint" if evaluation.precedes_training and not evaluation.looped else "warning"


def _is_recalibration(evaluation: Evaluation) -> bool:
    """Whether hand-written passes ran to refresh BatchNorm statistics, not to score the model."""
    norms = [layer for layer in evaluation.in_train_mode.values() if has_running_statistics(layer)]
    site = evaluation.train_mode_site
    unscored = site is not None and site.discards_result
    return evaluation.by_hand and bool(norms) and (evaluation.restarted_statistics or unscored)


def _subject(layers: dict[str, nn.Module]) -> str:
    path, layer = next(iter(layers.items()))
    kind = type(layer).__name__
    first = path if path == kind else f"{path} ({kind})"
    return first if len(layers) == 1 else f"{first} and {counted(len(layers) - 1, 'more layer')}"


def _called_at(site: CallSite | None) -> str:
    return "" if site is None else f"\nCalled at {site.text}."
