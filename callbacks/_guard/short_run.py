"""What passes between the rules and a run that `lit-guide check` shortens."""

from typing import Any

from typing_extensions import override

from lit_guide.callbacks._guard.check import Check
from lit_guide.callbacks._guard.evaluation import Evaluation
from lit_guide.callbacks._guard.evaluation_observer import EvaluationObserver
from lit_guide.callbacks._guard.run import Run
from lit_guide.callbacks._support.namespaces import Callback


class ShortRun(Callback):
    """The base of the callback through which `lit-guide check` shortens a run.

    Attributes:
        has_shortened: Whether it has skipped batches, added a validation or ended the run.
        evaluations: How many it has seen, Lightning's and those written by hand.
    """

    has_shortened = False
    evaluations = 0


class HandEvaluations(Check):
    """Finds nothing. It counts for the `ShortRun` the evaluations that Lightning doesn't run."""

    rule = "hand-written evaluations"

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.observer(EvaluationObserver)

    @override
    def on_evaluation(self, evaluation: Evaluation) -> None:
        if evaluation.by_hand and evaluation.looped:
            for each in self.run.trainer.callbacks:
                if isinstance(each, ShortRun):
                    each.evaluations += 1


def is_shortened(trainer: Any) -> bool:
    """If so, the Trainer's settings still describe the whole run, but its events don't."""
    return any(isinstance(each, ShortRun) and each.has_shortened for each in trainer.callbacks)
