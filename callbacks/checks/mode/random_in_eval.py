"""The rule random-in-eval."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from typing_extensions import override

from lit_guide.callbacks._guard.evaluation import Evaluation, random_state
from lit_guide.callbacks._guard.evaluation_observer import EvaluationObserver
from lit_guide.callbacks._guard.run import Run
from lit_guide.callbacks._guard.tracing import Operation
from lit_guide.callbacks.checks.mode import dropouts
from lit_guide.callbacks.checks.mode.dropouts import DropoutFinder
from lit_guide.callbacks.checks.mode.evaluating import EvaluationCheck, severity_of, subject
from lit_guide.callbacks.checks.mode.hand_tracing import CallTracer

# Enough to see Monte Carlo dropout come back to its input.
_TRACED_CALLS = 3


@dataclass
class _Loop:
    """One hand-written evaluation."""

    finder: DropoutFinder
    is_traced: bool
    calls: Counter[int] = field(default_factory=Counter)


class RandomInEval(EvaluationCheck):
    """Dropout was active in evaluation although the module was in eval mode.

    That covers `F.dropout` and its relatives, attention's `dropout_p`, hand-made masks, drop-path,
    and dropout layers that `eval()` can't reach because they aren't registered.

    Why it matters:
        Scores and predictions are noisy and worse than the model's own, so the wrong checkpoint
        may be kept.

    Failing:
        class Model(Base):
            def forward(self, x):
                return self.net[3](F.dropout(self.net[:2](x), 0.2))

        fit(Model())

    Fixed:
        class Model(Base):
            def forward(self, x):
                return self.net[3](F.dropout(self.net[:2](x), 0.2, training=self.training))

        fit(Model())

    Stays quiet on:
        Sampling by design, as in VAEs, GANs and diffusion; the masks of masked and denoising
        models; conditions dropped for guidance. Monte Carlo dropout gets a hint.

    Known false alarms and misses:
        It warns of dropout that is a generator's source of noise. It misses masks drawn by
        `random` or a NumPy `Generator`, layers that their parent skips at random, masks of inputs,
        channels or samples that aren't rescaled, and compiled code outside the sanity check.
        Dropout passes for denoising if a loss or a subtraction also takes its clean input.
    """

    rule = "random-in-eval"
    operations = dropouts.OPERATIONS

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.observer(EvaluationObserver).follow_calls_by_hand(self, self._before, self._after)
        self._state: Tensor | None = None
        self._draws = 0
        self._in_batch: DropoutFinder | None = None
        self._running: list[nn.Module] = []
        self._by_hand: dict[str, _Loop] = {}
        self._draws_by_hook: dict[str, int] = {}
        self._tracer: CallTracer | None = None

    @override
    def on_eval_batch_start(self, batch: Any, batch_idx: int, loader: int) -> None:
        self._state = random_state(self.run.module.device)

    @override
    def on_traced_eval_start(self, batch: Any) -> None:
        self._in_batch = DropoutFinder(self.run, batch)

    @override
    def on_module_start(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        if (finder := self._batch_finder()) is not None:
            self._running.append(module)
            finder.see_call(self._running, args)
            finder.see_block_start(module)

    @override
    def on_operation(self, operation: Operation) -> None:
        if (finder := self._batch_finder()) is not None:
            finder.see_operation(operation)

    @override
    def on_module_end(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        if self._in_batch is not None and self._running:
            self._in_batch.see_block_end(self._running, args, output)
            self._running.pop()

    @override
    def on_evaluation(self, evaluation: Evaluation) -> None:
        if evaluation.by_hand:
            loop = self._by_hand.pop(evaluation.activity, None)
            finder = None if loop is None else loop.finder
        else:
            finder, self._in_batch, self._running = self._in_batch, None, []
            if self._has_drawn():
                # A model that samples by design draws in every batch, so traces get rarer.
                self._draws += 1
                self.run.wants_trace |= _is_power_of_two(self._draws)
        if finder is not None and not (evaluation.by_hand and evaluation.used_graph):
            self._judge(finder, evaluation)

    @override
    def close(self) -> None:
        if self._tracer is not None:
            self._tracer.leave()

    def _batch_finder(self) -> DropoutFinder | None:
        return None if self.run.activity == "training" else self._in_batch

    def _has_drawn(self) -> bool:
        state, self._state = self._state, None
        return state is not None and not torch.equal(state, random_state(self.run.module.device))

    def _before(self, evaluation: Evaluation, running: list[nn.Module], args: Any) -> None:
        if len(running) == 1 and not running[0].training:
            self._start_pass(evaluation.activity, running)
        if self._tracer is not None:
            self._by_hand[evaluation.activity].finder.see_call(running, args)
            self._tracer.enter_call()

    def _start_pass(self, hook: str, running: list[nn.Module]) -> None:
        if hook not in self._by_hand:
            is_first = hook not in self._draws_by_hook
            self._by_hand[hook] = _Loop(DropoutFinder(self.run), is_traced=is_first)
        loop = self._by_hand[hook]
        loop.calls[id(running[0])] += 1
        if loop.calls[id(running[0])] > _TRACED_CALLS:
            return
        self._state = random_state(self.run.module.device)
        loop.is_traced |= _is_power_of_two(self._draws_by_hook.setdefault(hook, 0))
        if loop.is_traced and CallTracer.can_trace(running[0]):
            self._tracer = CallTracer(self, loop.finder.see_operation, running)

    def _after(self, evaluation: Evaluation, running: list[nn.Module], args: Any) -> None:
        if self._tracer is not None:
            self._tracer.finish_call()
        if len(running) == 1:
            self._tracer = None
            if self._has_drawn():
                self._draws_by_hook[evaluation.activity] += 1

    def _judge(self, finder: DropoutFinder, evaluation: Evaluation) -> None:
        found: dict[str, dropouts.Dropout] = {}
        # A whole network that was left in train mode is for train-mode-in-eval to name.
        outside = evaluation.outside
        left_on = set(map(id, outside.in_train_mode.values())) if outside else ()
        # Dropout on hidden units comes first, as it is the surer sign.
        for dropout in sorted(finder.dropouts(), key=lambda dropout: dropout.on_inputs):
            path = self.run.path(dropout.owner) or type(dropout.owner).__name__
            if not self.is_ignored(path) and id(dropout.outsider) not in left_on:
                found.setdefault(path, dropout)
        if not found:
            return
        path, first = next(iter(found.items()))
        owners = {path: dropout.owner for path, dropout in found.items()}
        severity = severity_of(evaluation)
        harm = "Scores are noisy and too low, so the wrong checkpoint may be kept."
        if finder.resampled:
            severity, harm = "hint", "One input got several masks, as in Monte Carlo dropout."
        elif first.on_inputs and evaluation.by_hand:
            # The loss is out of sight here, and would show whether they are the target.
            severity, harm = "hint", "It corrupts the inputs, which may be the task."
        self.report(
            path,
            f"{first.form} dropped units in {subject(owners)} during {evaluation.activity}, at "
            f"step {evaluation.step}, in spite of eval mode.\n{harm}\nCalled at {first.site}.",
            first.fix,
            step=evaluation.step,
            modules=[path for path, owner in owners.items() if path != type(owner).__name__],
            severity=severity,
        )
        if severity == "warning":
            self.retire()


def _is_power_of_two(count: int) -> bool:
    return count.bit_count() == 1
