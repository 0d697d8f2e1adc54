"""What can be known about a run before its first batch."""

import inspect
from typing import TYPE_CHECKING, Any

from lightning.pytorch import LightningModule, Trainer

from lit_guide._practices.batches import missing_step
from lit_guide._practices.scores import metrics_of
from lit_guide._practices.table import Row
from lit_guide.callbacks._support.errors import InputError

if TYPE_CHECKING:
    from lit_guide.module import GuideModule

_STEP_HOOKS = {"fit": "training_step", "validate": "validation_step", "test": "test_step"}


def overrides(module: LightningModule, method: str) -> bool:
    """Whether the user's class defines this method, rather than one of ours or Lightning's."""
    home = getattr(type(module), method).__module__
    return not home.startswith(("lit_guide.module", "lightning.", "torch."))


def check_module(module: "GuideModule", stage: str) -> None:
    if stage == "predict":
        if not overrides(module, "forward") and not overrides(module, "predict_step"):
            raise InputError(
                f"{type(module).__name__} has no `forward`, which predict calls. Define it, and "
                "return the model's output."
            )
        return
    if not overrides(module, "step") and not overrides(module, _STEP_HOOKS[stage]):
        raise missing_step(module)
    try:
        inspect.signature(module.step).bind("batch")
    except TypeError:
        raise InputError(
            f"{type(module).__name__}.step must take the batch and nothing else. Define it as "
            "step(self, batch); self.training tells training from evaluation."
        ) from None
    metrics_of(module)


def check_data(trainer: Any, stage: str) -> None:
    if hasattr(trainer.datamodule, "_guide"):
        trainer.datamodule._guide.check_for(stage)


def check_manual_steps(trainer: Trainer, module: "GuideModule") -> None:
    is_manual = not module.automatic_optimization
    if is_manual and not trainer.global_step and not overrides(module, "training_step"):
        raise InputError(
            f"{type(module).__name__} turns automatic_optimization off, and no optimizer has "
            "stepped in a whole epoch. Write a training_step that steps it, or turn that back on."
        )


def check_optimizer_options(module: "GuideModule") -> None:
    """An own `configure_optimizers` that never called ours would silently drop these."""
    options = module._guide.options
    given = [name for name in ("optimizer", "scheduler", "warmup_steps") if getattr(options, name)]
    if given and not module._guide.built_optimizer:
        raise InputError(
            f"{type(module).__name__}.configure_optimizers ignores the module's {given[0]}. "
            "Leave one of the two out, or build on super().configure_optimizers()."
        )


def check_training_data(trainer: Trainer) -> None:
    """Lightning ends a fit that has no batches as if it had succeeded."""
    is_empty = trainer.num_training_batches == 0 or (
        trainer.current_epoch > 0 and trainer.fit_loop.total_batch_idx < 0
    )
    if trainer.train_dataloader is not None and is_empty:
        raise InputError(
            "The training loader has no batches. Check that the dataset isn't empty, and that "
            "drop_last=True doesn't drop its only batch."
        )


def data_rows(trainer: Trainer) -> list[Row]:
    datamodule: Any = trainer.datamodule  # type: ignore[attr-defined]
    if hasattr(datamodule, "_guide") and (rows := datamodule._guide.describe()):
        return [Row(*row) for row in rows]
    source = "order and augmentation aren't keyed by (seed, epoch, index)"
    if trainer.world_size > 1:
        source += "; evaluation may count some samples twice"
    return [Row("data", "your own loader", source)]
