"""Builds the optimizer."""

from typing import TYPE_CHECKING, Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import BaseFinetuning
from torch.optim import AdamW, Optimizer

from lit_guide._practices.table import Row
from lit_guide.callbacks._support import internals
from lit_guide.callbacks._support.errors import InputError

if TYPE_CHECKING:
    from lit_guide.module import GuideModule


def build_optimizer(module: "GuideModule") -> Optimizer:
    groups = _parameter_groups(module)
    # Noted first, because the optimizer writes its own rate into the groups.
    has_own_rate = [isinstance(group, dict) and "lr" in group for group in groups]
    try:
        optimizer = (module._guide.options.optimizer or AdamW)(groups)
    except (TypeError, ValueError) as error:
        raise InputError(f"The optimizer can't be built: {error}. Check its arguments.") from error
    if not isinstance(optimizer, Optimizer):
        raise InputError(
            f"`optimizer` returned a {type(optimizer).__name__}. It must take the parameters and "
            "return an Optimizer, as partial(torch.optim.SGD, lr=0.1) does."
        )
    module._guide.built_optimizer = True
    if module.lr is not None:
        default, optimizer.defaults["lr"] = optimizer.defaults.get("lr"), float(module.lr)
        for index, group in enumerate(optimizer.param_groups):
            is_own = index < len(has_own_rate) and has_own_rate[index]
            if not is_own and group.get("lr") == default:
                group["lr"] = float(module.lr)
    return optimizer


def optimizer_rows(trainer: Trainer, module: "GuideModule") -> list[Row]:
    is_default = module._guide.options.optimizer is None and module.lr is None
    source = "default" if is_default else "module"
    if not module._guide.built_optimizer:
        source = "configure_optimizers"
    rows = []
    for optimizer in trainer.optimizers:
        shown = starting_rates(optimizer)
        name = type(optimizer).__name__
        unused = module.lr is not None and f"{module.lr:g}" not in shown.split("/")
        note = f"; no group has the module's lr={module.lr:g}" if unused else ""
        rows.append(Row("optimizer", f"{name}, lr {shown}" if shown else name, source + note))
    return rows


def starting_rates(optimizer: Optimizer) -> str:
    # A schedule has already moved `lr` to its starting point.
    rates = (g.get("max_lr", g.get("initial_lr", g.get("lr"))) for g in optimizer.param_groups)
    return "/".join(dict.fromkeys(f"{float(rate):g}" for rate in rates if rate is not None))


def _parameter_groups(module: "GuideModule") -> list[Any]:
    returned = module.configure_parameter_groups()
    groups = [dict(g) if isinstance(g, dict) else g for g in returned or ()]
    callbacks = module.trainer.callbacks if internals.has_trainer(module) else []  # type: ignore[attr-defined]
    if any(isinstance(callback, BaseFinetuning) for callback in callbacks):
        # That callback adds frozen parameters itself, and skips those that are there already.
        groups = [g for g in groups if getattr(g, "requires_grad", True)]
    if not groups:
        raise InputError(
            f"{type(module).__name__} has no parameters to train. Assign its layers to attributes, "
            "with nn.ModuleList in place of a list, and return them from "
            "configure_parameter_groups if you override it."
        )
    return groups
