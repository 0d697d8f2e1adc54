"""Finding a monitored score among the logged ones, and whether higher is better."""

import inspect
import re
from collections.abc import Iterable, Mapping

from lightning.pytorch import LightningModule, Trainer
from torch import Tensor
from torchmetrics import Metric

from lit_guide.callbacks._support import internals
from lit_guide.callbacks._support.errors import InputError, suggestion

LOADER_SUFFIX = "/dataloader_idx_"


def logged_score(trainer: Trainer, monitor: str) -> Tensor | None:
    """The latest value of the monitor. With several loaders, that of the first."""
    scores = trainer.callback_metrics
    return scores.get(monitor, scores.get(f"{monitor}{LOADER_SUFFIX}0"))


def needs_validation(monitor: str) -> bool:
    """Whether the name is a validation score's, as val_loss is and value_loss is not."""
    return re.match(r"val(id(ation)?)?(?![a-z])", monitor) is not None


def has_validation(trainer: Trainer) -> bool:
    """Whether this fit validates. An empty list of loaders counts as none, once it is known."""
    return trainer.enable_validation and (
        trainer.val_dataloaders is None or sum(trainer.num_val_batches) > 0
    )


def would_have_logged(trainer: Trainer, module: LightningModule, monitor: str) -> bool:
    """Whether the sanity check is enough to tell that nothing logs the monitor.

    Costly scores are often left out of it, by the step or by code at the end of an epoch.
    """
    owners = [type(module), *map(type, trainer.callbacks)]  # type: ignore[attr-defined]
    hooks = ("on_validation_epoch_end", "on_validation_end", "on_train_epoch_end")
    libraries = ("lightning.", "pytorch_lightning.", "lit_guide.")
    step = getattr(inspect.unwrap(module.validation_step), "__code__", None)
    return (
        needs_validation(monitor)
        and bool(trainer.callback_metrics)
        and {"sanity_checking", "global_step"}.isdisjoint(step.co_names if step else ())
        and all(getattr(o, hook).__module__.startswith(libraries) for o in owners for hook in hooks)
    )


def not_logged(monitor: str, logged: Iterable[str]) -> InputError:
    names = sorted(logged)
    return InputError(
        f"Nothing logs the monitor {monitor!r}.{suggestion(monitor, names)} "
        f"Logged so far: {', '.join(names) or 'nothing'}. Monitor one of those, "
        f"or add self.log({monitor!r}, value)."
    )


def known_direction(module: LightningModule, monitor: str) -> str | None:
    """Returns "min" or "max", or None if nothing says which."""
    name = monitor.partition(LOADER_SUFFIX)[0]
    if monitor == getattr(module, "monitor", None):
        mode = getattr(module, "monitor_mode", None)
        if mode in ("min", "max"):
            return mode
    metric = _metric_behind(module, name)
    if metric is not None and metric.higher_is_better is not None:
        return "max" if metric.higher_is_better else "min"
    return "min" if name.lower().removesuffix("_epoch").endswith("loss") else None


def unknown_direction(monitor: str) -> InputError:
    return InputError(
        f"Can't tell whether a higher or a lower {monitor!r} is better. Pass 'min' or 'max' as "
        "Checkpoint(mode=...), or as the module's monitor_mode."
    )


def _metric_behind(module: LightningModule, name: str) -> Metric | None:
    logged = internals.logged_metric_object(module.trainer, name.removesuffix("_epoch"))
    candidate = logged if logged is not None else dict(module.named_children()).get(name)
    if candidate is None and callable(configure := getattr(module, "configure_metrics", None)):
        metrics = configure()
        if isinstance(metrics, Mapping) or hasattr(metrics, "items"):
            candidate = dict(metrics.items()).get(name.partition("_")[2])
    return candidate if isinstance(candidate, Metric) else None
