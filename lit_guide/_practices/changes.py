"""The settings that a run was saved with, and what a resumed run makes of new ones."""

from typing import TYPE_CHECKING, Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor

from lit_guide._practices.optimizing import starting_rates
from lit_guide.callbacks._support.checkpoint_file import versions
from lit_guide.callbacks._support.errors import InputError

if TYPE_CHECKING:
    from lit_guide.module import GuideModule

# Lightning restores these, so the checkpoint's value wins.
_RESTORED = ("learning rate", "optimizer ", "scheduler ", "EarlyStopping ")
_RATE_KEYS = {"params", "param_names", "lr", "initial_lr", "max_lr", "min_lr"}
_SCHEDULER_PROGRESS = {"last_epoch", "base_lrs", "lowered", "best", "mode", "mode_worse"}
_FROM_WEIGHTS = "start a new run from the weights alone: load_weights(network, path)"


def of_optimization(trainer: Trainer) -> dict[str, str]:
    """Call before Lightning restores the optimizers, which overwrites what was asked for."""
    optimizers = trainer.optimizers
    schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
    settings = {
        "optimizer": ", ".join(type(optimizer).__name__ for optimizer in optimizers),
        "scheduler": ", ".join(type(scheduler).__name__ for scheduler in schedulers) or "none",
        "learning rate": ", ".join(map(starting_rates, optimizers)),
    }
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    for key in dict.fromkeys(key for group in groups for key in group if key not in _RATE_KEYS):
        values = (_shown(group[key]) for group in groups if key in group)
        settings[f"optimizer {key}"] = "/".join(dict.fromkeys(values))
    for scheduler in schedulers:
        for key, value in vars(scheduler).items():
            is_setting = not key.startswith("_") and key not in _SCHEDULER_PROGRESS
            if is_setting and isinstance(value, int | float | str | list | dict):
                settings[f"scheduler {type(scheduler).__name__}.{key}"] = _shown(value)
    return settings


def of_callbacks(trainer: Trainer) -> dict[str, str]:
    """Call before Lightning restores the callbacks."""
    return {
        f"EarlyStopping patience for {stopper.monitor}": str(stopper.patience)
        for stopper in trainer.early_stopping_callbacks
    }


def of_training(trainer: Trainer, module: "GuideModule") -> dict[str, str]:
    """Call once the training loader exists."""
    settings = {
        "process count": trainer.world_size,
        "accumulation": module._guide.accumulate_at_start,
        "clip_norm": trainer.gradient_clip_val or "off",
        "precision": trainer.precision,
        "device": trainer.strategy.root_device.type,
        "seed": module._guide.seed.value,
        **_of_data(trainer),
        **{f"{package} version": version for package, version in versions().items()},
    }
    if trainer.strategy.root_device.type == "cpu":
        # It decides how sums are split, and a restarted job may land on another kind of node.
        settings["thread count"] = torch.get_num_threads()
    return {name: str(value) for name, value in settings.items()}


def in_force(saved: dict[str, str], asked: dict[str, str]) -> dict[str, str]:
    return asked | {name: saved[name] for name in asked if name in saved and _is_restored(name)}


def refuse_misfits(saved: dict[str, str], asked: dict[str, str]) -> None:
    """Lightning would pour one class's state into another, and fail later or not at all."""
    for kind in ("optimizer", "scheduler"):
        old, new = (side.get(kind, "none").split(", ") for side in (saved, asked))
        if any(a != b and "none" not in (a, b) for a, b in zip(old, new, strict=False)):
            raise InputError(
                f"The checkpoint's {kind} is {saved[kind]}, and this run's is {asked[kind]}. Keep "
                f"the earlier one, or {_FROM_WEIGHTS}."
            )


def report(saved: dict[str, str], asked: dict[str, str]) -> list[str]:
    """A line for each difference."""
    changed = [name for name in asked if name in saved and saved[name] != asked[name]]
    lines = [
        f"  {name}: {saved[name]} in the checkpoint, {asked[name]} now. "
        + (
            f"The checkpoint's {saved[name]} stays in force."
            if _is_restored(name)
            else f"The new {asked[name]} is in force."
        )
        for name in changed
    ]
    if any(map(_is_restored, changed)):
        lines.append(f"  To change a value that the checkpoint keeps, {_FROM_WEIGHTS}.")
    if not all(map(_is_restored, changed)):
        lines.append("  With a new value in force, results may differ from an unbroken run's.")
    return ["warning: this run's settings differ from the checkpoint's.", *lines] if lines else []


def _of_data(trainer: Any) -> dict[str, Any]:
    loader, data = trainer.train_dataloader, trainer.datamodule
    found = {"batch size": getattr(loader, "batch_size", None)}
    dataset = getattr(loader, "dataset", None)
    if hasattr(data, "_guide"):
        found["batch size"] = found["batch size"] or data.batch_size
        found |= {name: getattr(data, name) for name in ("val_fraction", "split_seed", "drop_last")}
        found["data seed"] = data.seed
        dataset = getattr(dataset, "source", dataset)
    try:
        found["dataset length"] = len(dataset)  # type: ignore[arg-type]
    except (TypeError, NotImplementedError):
        found["dataset length"] = "unknown"
    return found


def _is_restored(name: str) -> bool:
    return name.startswith(_RESTORED)


def _shown(value: Any) -> str:
    """The same text in every process, which an object's address wouldn't be."""
    if isinstance(value, Tensor) and value.numel() == 1:
        value = value.item()
    if isinstance(value, list | tuple | dict):
        return f"({', '.join(map(_shown, value))})"
    return str(value) if isinstance(value, int | float | str | None) else type(value).__name__
