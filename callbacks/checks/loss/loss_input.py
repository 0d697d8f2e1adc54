"""The rule loss-input."""

from typing import Any

from torch import Tensor
from typing_extensions import override

from lit_guide.callbacks._guard.call_site import calling_line
from lit_guide.callbacks._guard.check import Check
from lit_guide.callbacks._guard.nests import is_dense
from lit_guide.callbacks._guard.run import Run
from lit_guide.callbacks._guard.tracing import Operation
from lit_guide.callbacks.checks.loss import graph
from lit_guide.callbacks.checks.loss.calls import OutermostCalls
from lit_guide.callbacks.checks.loss.formulas import FORMULA_STEPS, LOGARITHMS, Suspect, suspect_in
from lit_guide.callbacks.checks.loss.repeats import repeat
from lit_guide.callbacks.checks.loss.scores import (
    LOG_PROBABILITIES,
    LOGITS,
    PROBABILITIES,
    cannot_be_logarithms,
    cannot_be_probabilities,
    is_cut_to_probabilities,
    kind_of,
)

# What each loss expects, and the dimension of its classes.
_LOSSES = {
    "cross_entropy": (LOGITS, 1),
    "binary_cross_entropy_with_logits": (LOGITS, -1),
    "multilabel_soft_margin_loss": (LOGITS, -1),
    "soft_margin_loss": (LOGITS, -1),
    "binary_cross_entropy": (PROBABILITIES, -1),
    "nll_loss": (LOG_PROBABILITIES, 1),
    "kl_div": (LOG_PROBABILITIES, -1),
    "ctc_loss": (LOG_PROBABILITIES, -1),
}
_FIXES = {
    (PROBABILITIES, LOGITS): "remove the softmax or sigmoid before it.",
    (LOG_PROBABILITIES, LOGITS): "remove the log_softmax or logsigmoid before it.",
    (LOGITS, PROBABILITIES): "apply softmax or sigmoid first, or use a loss that takes logits.",
    (LOG_PROBABILITIES, PROBABILITIES): "take the logarithm only once; kl_div has log_target=True.",
    (LOGITS, LOG_PROBABILITIES): "apply log_softmax first; cross_entropy has one built in.",
    (PROBABILITIES, LOG_PROBABILITIES): "use log_softmax in place of softmax.",
}
# A logarithm also serves to regress a positive quantity, such as a price or a variance.
_FIX_FOR_A_LOGARITHM = "apply softmax or sigmoid first, or softplus if the output is a quantity."
_MOST_SUSPECTS = 16


class LossInput(Check):
    """A loss got logits, probabilities or log-probabilities where it expects another of the three.

    Why it matters:
        Nothing raises and the loss still falls. A second softmax flattens the gradients, so the
        model learns slowly and is badly calibrated; raw logits as log-probabilities have no
        minimum, so the weights grow without bound.

    Failing:
        class Model(Base):
            def forward(self, x):
                return self.net(x).softmax(1)

        fit(Model())

    Fixed:
        class Model(Base):
            def forward(self, x):
                return self.net(x)

        fit(Model())

    Stays quiet on:
        Similarities that happen to lie between 0 and 1, soft targets, focal losses, and
        log-probabilities given to `cross_entropy`, which changes nothing.

    Known false alarms and misses:
        It warns of an objective that is only the negated score of the target class, and of a
        second softmax that is meant. It judges hand-written formulas only in training, and misses
        a loss inside compiled code unless the sanity check runs it.
    """

    rule = "loss-input"
    commands = ("fit", "validate", "test")
    operations = frozenset({*_LOSSES, *FORMULA_STEPS, "backward"})

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._seen = self.observer(OutermostCalls)
        self._suspects: list[Suspect] = []
        # Losses that may have got a sigmoid from compiled code: name, line and number of scores.
        self._doubts: list[tuple[str, str, int]] = []
        self._doubted_lines: set[str] = set()

    @override
    def on_operation(self, operation: Operation) -> None:
        if operation.name in _LOSSES:
            self._judge_input(operation)
            self._judge_target(operation)
        elif operation.name == "backward":
            self.on_before_backward(operation.args[0])
        elif len(self._suspects) < _MOST_SUSPECTS and (suspect := suspect_in(operation)):
            self._suspects.append(suspect)

    @override
    def on_before_backward(self, loss: Tensor) -> None:
        if not self._suspects or not isinstance(loss, Tensor):
            return
        formula = graph.loss_formula(loss)
        # A critic's raw score is a sound objective for a generator or an actor.
        has_critic = len(self.run.trainer.optimizers) > 1
        for suspect in self._suspects:
            if not (has_critic and suspect.source) and suspect.is_part_of(loss, formula):
                self._report(suspect.name, suspect.got, suspect.expected, suspect.line)

    @override
    def on_train_batch_end(self, outputs: Any, batch: Any) -> None:
        self._suspects = []
        doubts, self._doubts = self._doubts, []
        for name, line, count in doubts:
            if self._ends_in_sigmoid(count):
                self._report(name, PROBABILITIES, LOGITS, line)
        self._seen.release(self)

    @override
    def on_traced_eval_end(self, outputs: Any, batch: Any) -> None:
        self.on_train_batch_end(outputs, batch)

    @override
    def close(self) -> None:
        self._suspects = []

    def _judge_input(self, operation: Operation) -> None:
        name, scores = operation.name, operation.argument(0, "input")
        if not is_dense(scores) or not scores.numel() or not scores.is_floating_point():
            return
        expected, dim = _LOSSES[name]
        dim = dim if scores.ndim > 1 else -1
        got = kind_of(scores, dim)
        source = graph.name_of(graph.origin(scores.grad_fn))
        if expected == LOG_PROBABILITIES:
            # Unreduced, nll_loss also serves to pick the target's score from anything.
            if name == "nll_loss" and operation.kwargs.get("reduction") == "none":
                self._suspect_pick(operation, got)
                return
            if got is None and cannot_be_logarithms(scores):
                got = PROBABILITIES if scores.min() >= 0 and scores.max() <= 1 else LOGITS
        elif expected == PROBABILITIES:
            got = LOGITS if is_cut_to_probabilities(scores) else None
        elif got == LOG_PROBABILITIES and name == "cross_entropy":
            # A second log_softmax changes nothing.
            got = None
        elif got is None and source in graph.OPAQUE and scores.min() >= 0 and scores.max() <= 1:
            self._doubt(name, calling_line(), scores.numel())
        if got not in (None, expected):
            self._report(name, str(got), expected, calling_line())

    def _doubt(self, name: str, line: str, count: int) -> None:
        if line not in self._doubted_lines:
            self._doubted_lines.add(line)
            self._doubts.append((name, line, count))

    def _suspect_pick(self, operation: Operation, got: str | None) -> None:
        node = operation.result.grad_fn
        if node is not None and got in (LOGITS, PROBABILITIES):
            source = graph.origin(operation.argument(0, "input").grad_fn)
            line = calling_line()
            self._suspects.append(Suspect("nll_loss", got, LOG_PROBABILITIES, line, node, source))

    def _judge_target(self, operation: Operation) -> None:
        name, target = operation.name, operation.argument(1, "target")
        if name in ("soft_margin_loss", "ctc_loss") or not is_dense(target):
            return
        if not target.is_floating_point() or not target.numel():
            return
        if operation.kwargs.get("log_target"):
            expected, is_wrong = LOG_PROBABILITIES, cannot_be_logarithms(target)
        else:
            expected, is_wrong = PROBABILITIES, cannot_be_probabilities(target)
        if is_wrong:
            got = kind_of(target, -1)
            got = got if got is not None and got != expected else LOGITS
            self._report(f"The target of {name}", got, expected, calling_line())

    def _ends_in_sigmoid(self, count: int) -> bool:
        """Repeats the calls uncompiled, since a compiled graph is one node that tells nothing."""
        if self.run.is_sharded:
            return False
        sources = set()
        for call in self._seen.calls.values():
            result = repeat(self.run.module, call, with_graph=True)
            for output in result.outputs.values() if result else ():
                if is_dense(output) and output.numel() == count:
                    sources.add(graph.name_of(graph.origin(output.grad_fn)))
        return sources == {"Sigmoid"}

    def _report(self, name: str, got: str, expected: str, line: str) -> None:
        self.report(
            line,
            f"{name} got {got} where it expects {expected}, at {line}, at step {self.run.step}.\n"
            "The loss is not the intended one, so the model learns slowly or the wrong thing.",
            _FIX_FOR_A_LOGARITHM if name in LOGARITHMS and got == LOGITS else _FIXES[got, expected],
        )
