"""Epoch scores over all samples, kept apart per stage and loader."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor
from torchmetrics import Metric

from lit_guide._practices import metric_states
from lit_guide._practices.accuracy import ShareCorrect
from lit_guide.callbacks._support import internals
from lit_guide.callbacks._support.errors import InputError
from lit_guide.callbacks._support.monitor import LOADER_SUFFIX, needs_validation
from lit_guide.step_output import StepOutput

if TYPE_CHECKING:
    from lit_guide.module import GuideModule


class Scores:
    """Running totals, which are logged and dropped when their stage's epoch ends.

    They aren't submodules, so they stay out of checkpoints, the optimizer and DDP's broadcasts.
    """

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._tallies: dict[str, dict[int, _Tally]] = {}
        self._reported: set[str] = set()
        self._latest_loss: Tensor | None = None

    def discard(self, stage: str) -> None:
        self._tallies.pop(stage, None)

    def has_reported(self, name: str) -> bool:
        """Whether the stage that should log this name has finished an epoch."""
        return ("val" if needs_validation(name) else "train") in self._reported

    def add(self, module: "GuideModule", stage: str, loader: int, output: StepOutput) -> None:
        tallies = self._tallies.setdefault(stage, {})
        if loader not in tallies:
            tallies[loader] = _Tally(module)
        tallies[loader].add(output)
        if stage == "train" and output.count:
            self._latest_loss = output.loss.detach()

    def training_totals(self) -> dict[str, Any] | None:
        tally = self._tallies.get("train", {}).get(0)
        return None if tally is None else tally.state()

    def restore_training_totals(self, module: "GuideModule", totals: dict[str, Any]) -> None:
        self._tallies["train"] = {0: _Tally(module)}
        self._tallies["train"][0].restore(totals)

    def log_latest_loss(self, module: "GuideModule") -> None:
        if self._latest_loss is not None:
            # On the CPU, because the progress bar reads it again after every batch.
            module.log("train_loss_step", self._latest_loss.cpu(), prog_bar=True)

    def log(self, module: "GuideModule", stage: str) -> None:
        trainer = module.trainer
        tallies = self._tallies.pop(stage, {})
        if not trainer.sanity_checking:
            self._reported.add(stage)
        if trainer.barebones:
            return
        several = any(tallies)
        for loader, tally in sorted(tallies.items()):
            suffix = f"{LOADER_SUFFIX}{loader}" if several else ""
            scores = {f"{stage}_{name}{suffix}": value for name, value in tally.compute(module)}
            # A score that the user's own step has logged for the epoch is the one they mean.
            scores = {
                key: value
                for key, value in scores.items()
                if not internals.is_logged_by_a_step(trainer, key.removesuffix(suffix))
            }
            # Every rank has the same values. "max" keeps them exact, where a mean would round.
            module.log_dict(
                scores,
                logger=False if several else None,
                add_dataloader_idx=False,
                sync_dist=True,
                reduce_fx="max",
            )
            if several:
                internals.add_loader_scores(trainer, loader, scores)


def metrics_of(module: "GuideModule") -> dict[str, Metric]:
    returned: Any = module.configure_metrics()
    metrics = dict(returned.items()) if hasattr(returned, "items") else None
    if metrics is None or not all(isinstance(metric, Metric) for metric in metrics.values()):
        raise InputError(
            "configure_metrics must return built torchmetrics by name, such as "
            f"{{'mae': MeanAbsoluteError()}}, not {returned!r}."
        )
    if "loss" in metrics:
        raise InputError("A metric can't be named 'loss', which is taken. Give it another name.")
    return metrics


class _Tally:
    def __init__(self, module: "GuideModule") -> None:
        self._device = module.device
        self._metrics = {name: copy.deepcopy(m) for name, m in metrics_of(module).items()}
        for metric in self._metrics.values():
            metric.to(self._device).reset()
        only = next(iter(self._metrics.values())) if len(self._metrics) == 1 else None
        self._only_accuracy = only if type(only) is ShareCorrect else None
        # In float32, a long epoch's sum would lose the digits of its last batches.
        self._dtype = torch.float32 if self._device.type == "mps" else torch.float64
        self._loss_sum: Tensor | float = 0.0
        self._count = 0.0

    def add(self, output: StepOutput) -> None:
        count = float(output.count or 0)
        if not count:
            return
        loss = output.loss
        # On a CPU a read waits for nothing, and Python adds faster than torch.
        value = loss.item() if loss.is_cpu else loss.detach().to(self._device, self._dtype)
        self._loss_sum = self._loss_sum + value * count
        self._count += count
        if not self._metrics:
            return
        if output.preds is None:
            raise InputError(
                f"configure_metrics names {', '.join(self._metrics)}, but `step` gave no "
                "predictions. Return StepOutput(loss, preds, target)."
            )
        given = (output.preds,) if output.target is None else (output.preds, output.target)
        if self._only_accuracy is not None:
            self._only_accuracy.update_quickly(*given)
            return
        arguments = [apply_to_collection(part, Tensor, _for_metrics) for part in given]
        kind = self._device.type
        is_mixed = torch.is_autocast_enabled(kind)
        with torch.no_grad(), torch.autocast(kind, enabled=False) if is_mixed else nullcontext():
            for metric in self._metrics.values():
                metric.update(*arguments)

    def state(self) -> dict[str, Any]:
        metrics = {name: metric_states.of(metric) for name, metric in self._metrics.items()}
        return {"loss_sum": float(self._loss_sum), "count": self._count, "metrics": metrics}

    def restore(self, state: dict[str, Any]) -> None:
        self._loss_sum, self._count = state["loss_sum"], state["count"]
        for name, metric in self._metrics.items():
            metric_states.restore(metric, state["metrics"].get(name, {}))

    def compute(self, module: "GuideModule") -> Iterator[tuple[str, Tensor]]:
        sums = (self._loss_sum, self._count)
        totals = torch.stack(
            [torch.as_tensor(s, dtype=self._dtype, device=self._device) for s in sums]
        )
        loss_sum, count = module.trainer.strategy.reduce(totals, reduce_op="sum")
        yield (
            "loss",
            (loss_sum / count).to(
                torch.float64 if module.dtype == torch.float64 else torch.float32
            ),
        )
        for name, metric in self._metrics.items() if count else ():
            if module.trainer.world_size > 1:
                metric_states.merge_ranks(metric, self._device)
            yield from _scalars(name, metric.compute())


def _for_metrics(tensor: Tensor) -> Tensor:
    halved = tensor.dtype in (torch.float16, torch.bfloat16)
    return tensor.detach().float() if halved else tensor.detach()


def _scalars(name: str, value: Any) -> Iterator[tuple[str, Tensor]]:
    """Spreads a dict, or a value per class, over several keys, since loggers take scalars."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _scalars(f"{name}_{key}", item)
    elif isinstance(value, Tensor) and value.numel() == 1:
        yield name, value.reshape(()) if value.is_floating_point() else value.reshape(()).float()
    elif isinstance(value, Tensor | list | tuple):
        for index, item in enumerate(value):
            yield from _scalars(f"{name}_{index}", item)
    else:
        yield name, torch.tensor(float(value))
