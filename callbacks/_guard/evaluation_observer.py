"""Splits a run's forward passes into evaluations, and hands each to the checks."""

import os
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from typing_extensions import override

from lit_guide.callbacks._guard.call_site import FRAMEWORK
from lit_guide.callbacks._guard.evaluation import Evaluation, EvaluationRecorder
from lit_guide.callbacks._guard.events import Listener, Observer
from lit_guide.callbacks._guard.outside_networks import OutsideNetworks
from lit_guide.callbacks._guard.run import Run
from lit_guide.callbacks._support import internals
from lit_guide.callbacks._support.module_hooks import ModuleHooks

# Forward passes in these hooks serve training: lazy layers, features, teachers, second passes.
_TRAINING_HOOKS = frozenset(
    {
        "setup",
        "configure_model",
        "configure_optimizers",
        "on_before_batch_transfer",
        "batch_to_device",
        "transfer_batch_to_device",
        "on_after_batch_transfer",
        "train_dataloader",
        "training_step",
        "backward",
        "on_before_zero_grad",
        "on_before_backward",
        "on_after_backward",
        "on_before_optimizer_step",
        "optimizer_step",
    }
)
_BEFORE_TRAINING = frozenset(
    {"on_fit_start", "on_sanity_check_start", "on_train_start", "on_train_batch_start"}
)

# Gets the evaluation, the running modules with the outermost first, and the last one's arguments.
CallHandler = Callable[[Evaluation, list[nn.Module], tuple[Any, ...]], None]


class EvaluationObserver(Observer):
    """Sends `on_evaluation` for Lightning's evaluation batches, and for passes in hooks."""

    every_step = frozenset({"on_after_backward", "on_train_batch_end"})

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._root = run.module
        self._process = os.getpid()
        self._outside = OutsideNetworks(run)
        self._batch: EvaluationRecorder | None = None
        self._by_hook: dict[str, EvaluationRecorder] = {}
        self._followers: list[tuple[Listener, CallHandler, CallHandler]] = []
        self._running_by_hand: list[nn.Module] = []
        self._hooks = ModuleHooks(self._before, self._after, only_this_thread=True)
        self._hooks.switch_on()

    def follow_calls_by_hand(
        self, check: Listener, before: CallHandler, after: CallHandler
    ) -> None:
        """Shows a check each module call of a hand-written evaluation, as it happens."""
        self._followers.append((check, before, after))

    @override
    def on_train_start(self) -> None:
        earlier, later = self.run.neighbours()
        events = ["on_train_batch_end"]
        if (
            _users_code_runs_in("on_train_batch_end", earlier)
            or not self._root.automatic_optimization
        ):
            events.append("on_after_backward")
        if not _users_code_runs_in("on_train_batch_start", [*later, self._root]):
            events.append("on_train_batch_start")
        self.listen_on_every_step(*events)

    @override
    def on_train_batch_start(self, batch: Any) -> None:
        # Cheaper than waiting for the step's first module call, where nothing runs before that.
        if "on_train_batch_start" in self.every_step:
            self._hooks.switch_off()

    @override
    def on_after_backward(self) -> None:
        # The hooks rest during the training step. They wake this early to see the callbacks
        # whose on_train_batch_end runs before ours.
        self._hooks.switch_on()

    @override
    def on_train_batch_end(self, outputs: Any, batch: Any) -> None:
        self._hooks.switch_on()
        if self._by_hook:
            self._finish_hooks()

    @override
    def on_eval_batch_start(self, batch: Any, batch_idx: int, loader: int) -> None:
        self._hooks.switch_on()
        activity = "validation" if self.run.command == "fit" else self.run.activity
        evaluation = Evaluation(activity, self.run.step, by_hand=False)
        self._batch = EvaluationRecorder(self.run, evaluation, self._outside)

    @override
    def on_eval_batch_end(self, outputs: Any, batch: Any, batch_idx: int, loader: int) -> None:
        recorder, self._batch = self._batch, None
        if recorder is not None:
            recorder.add_compiled_layers()
            self.run.send("on_evaluation", recorder.evaluation)

    @override
    def on_eval_end(self) -> None:
        self.run.send("on_evaluation_end")
        self._finish_hooks()

    @override
    def on_train_epoch_end(self) -> None:
        self._finish_hooks()

    @override
    def on_end(self) -> None:
        self._finish_hooks()

    @override
    def close(self) -> None:
        self._hooks.remove()

    def _finish_hooks(self) -> None:
        """Hands over what hooks have run by hand since the last call."""
        recorders, self._by_hook = self._by_hook, {}
        for recorder in recorders.values():
            evaluation = recorder.evaluation
            if evaluation.outside is not None and _is_dry_run(evaluation.outside):
                evaluation.outside = None
            if not _is_dry_run(evaluation):
                self.run.send("on_evaluation", evaluation)
                self.run.send("on_evaluation_end")

    def _recorder(self) -> EvaluationRecorder | None:
        # Forked loader workers inherit the hooks.
        if self.run.is_busy or os.getpid() != self._process:
            return None
        if self._batch is not None:
            return self._batch
        hook = internals.running_hook(self._root)
        if hook == "training_step":
            self._hooks.switch_off()
        if hook is None or hook in _TRAINING_HOOKS:
            return None
        if hook not in self._by_hook:
            step = self._root.trainer.global_step
            evaluation = Evaluation(f"an evaluation in {hook}", step, by_hand=True)
            evaluation.precedes_training = hook in _BEFORE_TRAINING or (
                hook == "on_train_epoch_start" and step == 0
            )
            self._by_hook[hook] = EvaluationRecorder(self.run, evaluation, self._outside)
        return self._by_hook[hook]

    def _before(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        # A shortcut for every layer but the first in a sound evaluation batch.
        is_under_way = self._batch is not None and self._batch.weighted_layers_run
        if is_under_way and not module.training and "_orig_mod" not in module._modules:
            return
        if (recorder := self._recorder()) is not None:
            self.run.call(self, recorder.before, module, args)
            if recorder.evaluation.by_hand:
                running = self._running_by_hand
                running.append(module)
                for check, before, _ in self._followers:
                    if check in self.run.checks:
                        self.run.call(check, before, recorder.evaluation, running, args)

    def _after(self, module: nn.Module, args: tuple[Any, ...], kwargs: Any, output: Any) -> None:
        if self._batch is not None and not (self._batch.random_states or torch.is_grad_enabled()):
            return
        if (recorder := self._recorder()) is not None:
            self.run.call(self, recorder.after, module, args, output)
            if (running := self._running_by_hand) and running[-1] is module:
                # Also for a check that has just failed, which may have something to undo.
                for check, _, after in self._followers:
                    self.run.call(check, after, recorder.evaluation, running, args)
                running.pop()


def _users_code_runs_in(hook: str, owners: list[Any]) -> bool:
    homes = (getattr(getattr(owner, hook), "__module__", None) or "" for owner in owners)
    return not all(home.startswith(FRAMEWORK) for home in homes)


def _is_dry_run(evaluation: Evaluation) -> bool:
    """Whether passes before training only built lazy layers or warmed up, and scored nothing."""
    site = evaluation.graph_site or evaluation.train_mode_site
    is_early = evaluation.step == 0 or evaluation.precedes_training
    return is_early and site is not None and site.discards_result
