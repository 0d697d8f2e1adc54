"""Precision, clipping and accumulation, which live on the Trainer."""

from typing import TYPE_CHECKING, Any

import torch
from lightning.pytorch import Trainer

from lit_guide._practices.accumulation import can_weight
from lit_guide._practices.clipping import clipping_obstacle
from lit_guide._practices.options import DEFAULT_CLIP_NORM
from lit_guide._practices.table import Row
from lit_guide.callbacks._support import internals
from lit_guide.callbacks._support.errors import InputError

if TYPE_CHECKING:
    from lit_guide.module import GuideModule


class TrainerSettings:
    """Writes the module's values onto a Trainer that has none of its own.

    They stay after the run, so that a checkpoint saved then has the loss scaler. They are taken
    back before the next, which would otherwise mistake them for the user's.
    """

    def __init__(self) -> None:
        self._written: dict[str, tuple[Any, Any]] = {}

    def take_back(self, trainer: Trainer) -> None:
        for name, (original, ours) in self._written.items():
            if getattr(_owner(trainer, name), name) == ours:
                setattr(_owner(trainer, name), name, original)
        self._written = {}

    def apply(self, trainer: Trainer, module: "GuideModule") -> list[Row]:
        self.take_back(trainer)
        rows = [self._precision(trainer, module)]
        if trainer.state.fn == "fit":
            rows += [self._clipping(trainer, module), self._accumulation(trainer, module)]
        return rows

    def spare_line_search(
        self, trainer: Trainer, module: "GuideModule", rows: list[Row]
    ) -> list[Row]:
        """LBFGS estimates curvature from the gradients, and diverges when they are clipped."""
        uses_lbfgs = any(
            isinstance(optimizer, torch.optim.LBFGS) for optimizer in trainer.optimizers
        )
        if not uses_lbfgs or not module._guide.clipping.is_default:
            return rows
        trainer.gradient_clip_val = None
        off = Row("clip_norm", "off", "default, which can't apply to LBFGS")
        return [off if row.name == off.name else row for row in rows]

    def _write(self, trainer: Trainer, name: str, value: Any) -> None:
        self._written[name] = (getattr(_owner(trainer, name), name), value)
        setattr(_owner(trainer, name), name, value)

    def _precision(self, trainer: Trainer, module: "GuideModule") -> Row:
        if internals.was_given_precision_plugin(trainer):
            return Row("precision", trainer.precision, "the Trainer's plugin")
        if trainer.precision != "32-true" or "precision" in module._guide.named_trainer_arguments:
            return Row("precision", trainer.precision, "Trainer")
        device = trainer.strategy.root_device
        precision, source = module._guide.options.precision_name, "module"
        if precision == "auto":
            precision = module._guide.automatic_precision or automatic_precision(device)
            source = f"default on {device.type}; the module's precision='32-true' keeps it full"
        elif precision == "16-mixed" and device.type == "cpu":
            precision, source = "bf16-mixed", "module; Lightning has no 16-mixed on a CPU"
        if precision != "32-true":
            self._write(
                trainer, "precision_plugin", internals.build_precision_plugin(trainer, precision)
            )
        return Row("precision", precision, source)

    def _clipping(self, trainer: Trainer, module: "GuideModule") -> Row:
        limit = module._guide.options.clip_norm
        from_trainer = trainer.gradient_clip_val is not None
        is_default = not from_trainer and limit == DEFAULT_CLIP_NORM
        module._guide.clipping.is_default = is_default
        if from_trainer:
            limit, source = trainer.gradient_clip_val, "Trainer"
        else:
            source = "default; the module's clip_norm=None turns it off" if is_default else "module"
        if not limit:
            return Row("clip_norm", "off", source)
        if obstacle := clipping_obstacle(trainer, module):
            if is_default:
                return Row("clip_norm", "off", f"default, which can't apply to {obstacle}")
            argument = "gradient_clip_val" if from_trainer else "clip_norm"
            raise InputError(f"{argument}={limit} can't apply to {obstacle}. Leave it out.")
        if not from_trainer:
            self._write(trainer, "gradient_clip_val", float(limit))
        by_value = trainer.gradient_clip_algorithm == "value"
        return Row("clip_norm", f"{limit} by value" if by_value else str(limit), source)

    def _accumulation(self, trainer: Trainer, module: "GuideModule") -> Row:
        batches = int(module._guide.options.accumulate)
        named = "accumulate_grad_batches" in module._guide.named_trainer_arguments
        source = "module" if batches > 1 else "default"
        if named or trainer.accumulate_grad_batches != 1:
            source = "Trainer"
        elif batches > 1 and not module.automatic_optimization:
            raise InputError(
                f"accumulate={batches} can't apply to manual optimization. Leave it out, and step "
                "the optimizer less often yourself."
            )
        else:
            self._write(trainer, "accumulate_grad_batches", batches)
        if module.automatic_optimization and not can_weight(trainer, module):
            source += f"; not weighted by count under {type(trainer.strategy).__name__}"
        return Row("accumulate", str(trainer.accumulate_grad_batches), source)


def automatic_precision(device: torch.device) -> str:
    if device.type != "cuda":
        return "32-true"
    return "bf16-mixed" if torch.cuda.is_bf16_supported(including_emulation=False) else "16-mixed"


def _owner(trainer: Trainer, name: str) -> Any:
    return trainer.strategy if name == "precision_plugin" else trainer
