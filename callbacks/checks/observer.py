"""Splits a run's forward passes into evaluations, and hands each to the checks."""

import os
from collections.abc import Callable
from typing import Any

from lightning.pytorch import LightningModule
from torch import nn

from lit_guide.callbacks._support import internals
from lit_guide.callbacks._support.module_hooks import ModuleHooks
from lit_guide.callbacks.checks.evaluation import Evaluation, EvaluationRecorder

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


class EvaluationObserver:
    """Watches Lightning's evaluation batches, and forward passes written by hand in hooks."""

    def __init__(self, root: LightningModule, on_failure: Callable[[Exception], None]) -> None:
        self._root = root
        self._on_failure = on_failure
        self._process = os.getpid()
        self._batch: EvaluationRecorder | None = None
        self._by_hook: dict[str, EvaluationRecorder] = {}
        self.hooks = ModuleHooks(self._before, self._after)

    def start_batch(self, activity: str) -> None:
        evaluation = Evaluation(activity, self._root.trainer.global_step, by_hand=False)
        self._batch = EvaluationRecorder(self._root, evaluation)

    def finish_batch(self) -> list[Evaluation]:
        recorder, self._batch = self._batch, None
        if recorder is None:
            return []
        try:
            recorder.add_compiled_layers()
        except Exception as error:
            self._on_failure(error)
        return [recorder.evaluation]

    def finish_hooks(self) -> list[Evaluation]:
        """Returns what hooks have run by hand since the last call."""
        recorders, self._by_hook = self._by_hook, {}
        evaluations = (recorder.evaluation for recorder in recorders.values())
        return [evaluation for evaluation in evaluations if not _is_dry_run(evaluation)]

    def _recorder(self) -> EvaluationRecorder | None:
        # Forked loader workers inherit the hooks.
        if os.getpid() != self._process:
            return None
        if self._batch is not None:
            return self._batch
        hook = internals.running_hook(self._root)
        if hook == "training_step":
            self.hooks.switch_off()
        if hook is None or hook in _TRAINING_HOOKS:
            return None
        if hook not in self._by_hook:
            step = self._root.trainer.global_step
            evaluation = Evaluation(f"an evaluation in {hook}", step, by_hand=True)
            evaluation.precedes_training = hook in _BEFORE_TRAINING or (
                hook == "on_train_epoch_start" and step == 0
            )
            self._by_hook[hook] = EvaluationRecorder(self._root, evaluation)
        return self._by_hook[hook]

    def _before(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        try:
            if (recorder := self._recorder()) is not None:
                recorder.before(module, args)
        except Exception as error:
            self._on_failure(error)

    def _after(self, module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        try:
            if (recorder := self._recorder()) is not None:
                recorder.after(module, args, output)
        except Exception as error:
            self._on_failure(error)


def _is_dry_run(evaluation: Evaluation) -> bool:
    """Whether passes before training only built lazy layers or warmed up, and scored nothing."""
    site = evaluation.graph_site or evaluation.train_mode_site
    is_early = evaluation.step == 0 or evaluation.precedes_training
    return is_early and site is not None and site.discards_result
