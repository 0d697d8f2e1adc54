"""Ready-made modules for classification and regression."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torchmetrics import MeanAbsoluteError, Metric
from typing_extensions import override

from lit_guide._practices import batches
from lit_guide._practices.accuracy import ShareCorrect
from lit_guide._practices.targets import ClassScorer, HostCopy, moves_batches_plainly, score_values
from lit_guide.callbacks._support.errors import (
    InputError,
    check_callable,
    check_integer,
    suggestion,
)
from lit_guide.module import GuideModule
from lit_guide.step_output import StepOutput

__all__ = ["ClassificationModule", "RegressionModule"]


class _TaskModule(GuideModule):
    """Feeds a batch's inputs to `model`, and leaves the scoring to the task."""

    def __init__(
        self,
        model: nn.Module,
        *,
        loss: nn.Module | Callable[[Tensor, Tensor], Any] | None = None,
        target_key: str = "labels",
        **options: Any,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise InputError(f"model must be a built torch.nn.Module, not {model!r}.")
        if isinstance(loss, type):
            raise InputError(f"loss is the class {loss.__name__}. Pass {loss.__name__}() instead.")
        check_callable("loss", loss, "nn.CrossEntropyLoss(label_smoothing=0.1)")
        if (reduction := getattr(loss, "reduction", "mean")) in ("sum", "none"):
            raise InputError(
                f"loss has reduction={reduction!r}, but batches are weighted as means. "
                "Use reduction='mean'."
            )
        known = [*inspect.signature(GuideModule).parameters, "loss", "target_key"]
        for name in (name for name in options if name not in known):
            raise TypeError(
                f"{type(self).__name__} has no argument {name!r}.{suggestion(name, known)}"
            )
        super().__init__(**options)
        self.model = model
        self.loss = loss
        self.target_key = target_key

    @override
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        output = self.model(*args, **kwargs)
        if isinstance(output, Mapping) and "logits" in output:
            return output["logits"]
        return getattr(output, "logits", output)

    @override
    def step(self, batch: Any) -> StepOutput:
        target = batches.task_target(batch, self.target_key)
        return _score(self, self._guide_predict(batch), target, isinstance(batch, Mapping))

    @override
    def _guide_predict(self, batch: Any) -> Any:
        args, kwargs = batches.task_arguments(batch, self.target_key)
        return self(*args, **kwargs)

    def _guide_compare(self, output: Tensor, target: Tensor, from_mapping: bool) -> StepOutput:
        raise NotImplementedError


# Checking labels reads their values, which compiled code can't do.
@torch.compiler.disable
def _score(module: _TaskModule, output: Any, target: Tensor, from_mapping: bool) -> StepOutput:
    if not isinstance(output, Tensor):
        raise InputError(
            f"The model returned a {type(output).__name__}. Return a tensor or an object with "
            "`.logits`, or subclass GuideModule and write `step`."
        )
    # Half-precision outputs would round the loss and the metrics.
    if output.dtype not in (torch.float32, torch.float64):
        output = output.to(torch.promote_types(output.dtype, torch.float32))
    return module._guide_compare(output, target, from_mapping)


class ClassificationModule(_TaskModule):
    """Trains a classifier of samples, tokens or pixels, and logs its accuracy.

    Args:
        model: Returns a score per class, or an object with `.logits`.
        num_classes: Labels run from 0 to one less than this. Label -100 is ignored.
        loss: Takes the scores and the labels, and returns their mean loss. None is cross-entropy.
        target_key: The labels' key, where a batch is a mapping.
        **options: The arguments of `GuideModule`.
    """

    def __init__(
        self,
        model: nn.Module,
        num_classes: int,
        *,
        loss: nn.Module | Callable[[Tensor, Tensor], Any] | None = None,
        target_key: str = "labels",
        **options: Any,
    ) -> None:
        check_integer("num_classes", num_classes, minimum=2)
        super().__init__(model, loss=loss, target_key=target_key, **options)
        self.num_classes = num_classes
        self._guide_scorer = ClassScorer(num_classes)
        self._guide_host_copy = HostCopy()

    @override
    def _call_batch_hook(self, hook_name: str, *args: Any) -> Any:
        # Not the public hook, because overriding that makes Lightning warn beside a data module.
        if hook_name != "transfer_batch_to_device" or not moves_batches_plainly(self):
            return super()._call_batch_hook(hook_name, *args)
        # Read first, because a Hugging Face batch moves in place.
        on_host = batches.find_target(args[0], self.target_key)
        moved = super()._call_batch_hook(hook_name, *args)
        self._guide_host_copy.keep(on_host, batches.find_target(moved, self.target_key))
        return moved

    @override
    def configure_metrics(self) -> dict[str, Metric]:
        return {"accuracy": ShareCorrect()}

    @override
    def _guide_compare(self, output: Tensor, target: Tensor, from_mapping: bool) -> StepOutput:
        readable = self._guide_host_copy.of(target)
        return self._guide_scorer.score(
            output, target, readable, self.loss, prefer_last=from_mapping
        )


class RegressionModule(_TaskModule):
    """Trains a model to predict numbers, and logs its mean absolute error as `mae`.

    Args:
        model: Returns values shaped like the target, or an object with `.logits`.
        loss: Takes the values and the target, and returns their mean loss. None is squared error.
        target_key: The target's key, where a batch is a mapping.
        **options: The arguments of `GuideModule`.
    """

    def __init__(
        self,
        model: nn.Module,
        *,
        loss: nn.Module | Callable[[Tensor, Tensor], Any] | None = None,
        target_key: str = "labels",
        **options: Any,
    ) -> None:
        super().__init__(model, loss=loss, target_key=target_key, **options)
        # bf16 keeps under three digits, which would cap how close a prediction can come.
        self._guide.automatic_precision = "32-true"

    @override
    def configure_metrics(self) -> dict[str, Metric]:
        return {"mae": MeanAbsoluteError()}

    @override
    def _guide_compare(self, output: Tensor, target: Tensor, from_mapping: bool) -> StepOutput:
        return score_values(output, target, self.loss)
