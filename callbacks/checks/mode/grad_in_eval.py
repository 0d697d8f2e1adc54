"""The rule grad-in-eval."""

from typing_extensions import override

from lit_guide.callbacks._guard.evaluation import Evaluation
from lit_guide.callbacks.checks.mode.evaluating import (
    EvaluationCheck,
    called_at,
    is_recalibration,
    severity_of,
    subject,
)


class GradInEval(EvaluationCheck):
    """Evaluation built an autograd graph and never used it.

    Why it matters:
        The graph keeps every layer's activations alive, which can multiply the memory that a
        forward pass needs.

    Failing:
        class Model(Base):
            def on_train_epoch_end(self):
                self.eval()
                losses = [self.loss(batch).item() for batch in self.trainer.val_dataloaders]
                self.train()
                self.log("own_loss", sum(losses) / len(losses))

        fit(Model())

    Fixed:
        class Model(Base):
            @torch.no_grad()
            def on_train_epoch_end(self):
                self.eval()
                losses = [self.loss(batch).item() for batch in self.trainer.val_dataloaders]
                self.train()
                self.log("own_loss", sum(losses) / len(losses))

        fit(Model())

    Stays quiet on:
        Forces, saliency and test-time optimization, one backward call for all batches, frozen
        networks, `torch.jit.trace`, and passes that only build lazy layers.

    Known false alarms and misses:
        It warns of a graph that is built on purpose and only inspected, or only used after the
        next training batch. It misses an unused graph beside a used one in the same evaluation,
        and a step that is compiled whole.
    """

    rule = "grad-in-eval"
    _suspect: tuple[list[str], Evaluation] | None = None
    _graph_was_used = False

    @override
    def on_evaluation(self, evaluation: Evaluation) -> None:
        self._graph_was_used |= evaluation.used_graph
        if not evaluation.built_graph:
            return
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
        if suspect is None or used or suspect[1].used_graph or is_recalibration(suspect[1]):
            return
        paths, evaluation = suspect
        path = paths[-1]
        self.report(
            path,
            f"{subject({path: evaluation.built_graph[path]})} built an autograd graph during "
            f"{evaluation.activity}, at step {evaluation.step}, and nothing used it.\n"
            f"The graph holds every activation, which wastes memory and time."
            f"{called_at(evaluation.graph_site)}",
            "evaluate inside `with torch.no_grad():`."
            if evaluation.by_hand
            else "remove the call that turns gradients on, such as torch.enable_grad().",
            step=evaluation.step,
            cause=evaluation.activity,
            # The LightningModule itself goes by its class name, which is no part of any path.
            modules=[p for p in paths if p != type(evaluation.built_graph[p]).__name__],
            severity=severity_of(evaluation),
        )
