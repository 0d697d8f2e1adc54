"""One line of text per epoch."""

import time
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor
from torch.optim import Optimizer
from typing_extensions import override

from lit_guide.callbacks._support import gradient_norm
from lit_guide.callbacks._support.namespaces import Callback
from lit_guide.callbacks._support.output import say


class EpochReport(Callback):
    """Prints each epoch's losses, metrics, learning rate, share of steps clipped and time.

    A line shows only what was logged during its epoch. Epochs count from 0, as in Lightning's
    progress bar and checkpoints. Nothing is sent to the logger.
    """

    _clipped: Tensor | int
    _steps: int

    def __init__(self) -> None:
        self._start_epoch({})
        self._finished: tuple[int, float] | None = None
        self._gets_norms = False

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._gets_norms = False
        # A run that resumes in mid-epoch gets no on_train_epoch_start.
        self._start_epoch(trainer.callback_metrics)

    @override
    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._print_finished_epoch(trainer)
        self._start_epoch(trainer.callback_metrics)

    @override
    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer
    ) -> None:
        # Here, because by the epoch's end the scheduler has moved on to the next rate.
        rates = (group.get("lr") for group in optimizer.param_groups)
        self._rates[id(optimizer)] = [r.clone() if isinstance(r, Tensor) else r for r in rates]
        limit = trainer.gradient_clip_val
        if not limit or self._gets_norms:
            return
        parameters = (p for group in optimizer.param_groups for p in group["params"])
        gradients = [p.grad for p in parameters if p.grad is not None]
        if gradients and not any(gradient.is_sparse for gradient in gradients):
            order = torch.inf if trainer.gradient_clip_algorithm == "value" else 2.0
            self._count(torch.nn.utils.get_total_norm(gradients, order), limit)

    @override
    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        norm = gradient_norm.take(trainer.optimizers[0]) if trainer.optimizers else None
        if norm is not None and trainer.gradient_clip_val:
            # The first step was counted above, before it was known that norms are announced.
            if self._gets_norms:
                self._count(norm, trainer.gradient_clip_val)
            self._gets_norms = True

    @override
    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # The line waits, because the module's own hook runs after this one and may log more.
        self._finished = (trainer.current_epoch, time.perf_counter() - self._started)

    @override
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._print_finished_epoch(trainer)

    @override
    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self._finished = None

    def _count(self, norm: Tensor, limit: float) -> None:
        # Off the CPU it is summed on the device, which is read once per epoch.
        self._clipped = self._clipped + ((norm.item() if norm.is_cpu else norm) > limit)
        self._steps += 1

    def _start_epoch(self, scores: dict[str, Tensor]) -> None:
        self._earlier_scores = dict(scores)
        self._started = time.perf_counter()
        self._rates: dict[int, list[float | Tensor | None]] = {}
        self._clipped = 0
        self._steps = 0

    def _print_finished_epoch(self, trainer: Trainer) -> None:
        if self._finished is None:
            return
        (epoch, seconds), self._finished = self._finished, None
        parts = [f"epoch {epoch:>{len(str((trainer.max_epochs or 1) - 1))}}"]
        parts += [f"{name} {_format(score)}" for name, score in self._new_scores(trainer)]
        rates = [rate for group in self._rates.values() for rate in group if rate is not None]
        if rates:
            parts.append("lr " + "/".join(dict.fromkeys(f"{float(rate):.2e}" for rate in rates)))
        if self._steps:
            parts.append(f"clipped {int(self._clipped) / self._steps:4.0%}")
        say(trainer, "  ".join([*parts, f"{seconds:.1f}s"]))

    def _new_scores(self, trainer: Trainer) -> list[tuple[str, float]]:
        scores = trainer.callback_metrics
        # Lightning keeps the same tensor until a name is logged again, and it repeats
        # a name that is logged both per step and per epoch with _step and _epoch appended.
        names = [
            name
            for name, score in scores.items()
            if score is not self._earlier_scores.get(name)
            and not (name.endswith(("_step", "_epoch")) and name.rpartition("_")[0] in scores)
            and torch.as_tensor(score).numel() == 1
        ]
        names.sort(key=lambda name: ("loss" not in name, name.startswith("val")))
        return [(name, float(scores[name])) for name in names]


def _format(score: float) -> str:
    return f"{score:.4f}" if score == 0 or 1e-3 <= abs(score) < 1e5 else f"{score:.2e}"
