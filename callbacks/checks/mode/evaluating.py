"""What the mode rules share."""

from torch import nn

from lit_guide.callbacks._guard.call_site import CallSite
from lit_guide.callbacks._guard.check import Check
from lit_guide.callbacks._guard.evaluation import Evaluation
from lit_guide.callbacks._guard.evaluation_observer import EvaluationObserver
from lit_guide.callbacks._guard.layers import has_running_statistics
from lit_guide.callbacks._guard.run import Run
from lit_guide.callbacks._support.output import counted
from lit_guide.callbacks.finding import Severity


class EvaluationCheck(Check):
    """Gets `on_evaluation`, in every Trainer call."""

    commands = ("fit", "validate", "test", "predict")

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.observer(EvaluationObserver)


def severity_of(evaluation: Evaluation) -> Severity:
    return "hint" if evaluation.precedes_training and not evaluation.looped else "warning"


def is_recalibration(evaluation: Evaluation) -> bool:
    """Whether hand-written passes ran to refresh BatchNorm statistics, not to score the model."""
    norms = [layer for layer in evaluation.in_train_mode.values() if has_running_statistics(layer)]
    site = evaluation.train_mode_site
    unscored = site is not None and site.discards_result
    return evaluation.by_hand and bool(norms) and (evaluation.restarted_statistics or unscored)


def subject(layers: dict[str, nn.Module]) -> str:
    path, layer = next(iter(layers.items()))
    kind = type(layer).__name__
    first = path if path == kind else f"{path} ({kind})"
    return first if len(layers) == 1 else f"{first} and {counted(len(layers) - 1, 'more layer')}"


def called_at(site: CallSite | None) -> str:
    return "" if site is None else f"\nCalled at {site.text}."
