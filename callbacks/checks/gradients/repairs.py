"""Whether an optimizer's step may yet skip or repair gradients that aren't finite."""

import inspect
import re
from types import CodeType

from torch.optim import Optimizer

from lit_guide.callbacks._guard.attributes import with_nested
from lit_guide.callbacks._guard.run import Run
from lit_guide.callbacks._support.loss_scaling import unscales_itself

_TESTS_FOR_NAN = re.compile(r"(\b|_|is|has)nans?(\b|_)|finite|isinf", re.IGNORECASE)


def scaler_will_skip(optimizer: Optimizer, run: Run) -> bool:
    """A scaler steps a fused optimizer regardless, and leaves the skipping to it."""
    if (found := getattr(optimizer, "found_inf", None)) is not None:
        return bool(found)
    is_scaled = run.scaler is not None and run.scaler.is_enabled()
    return is_scaled and unscales_itself(optimizer)


def may_repair(optimizer: Optimizer, run: Run) -> bool:
    """Whether code that is still to run inside `step` might look for NaN."""
    wrapped = [value for value in vars(optimizer).values() if isinstance(value, Optimizer)]
    hooked = wrapped if _gets_a_closure(optimizer, run) else [optimizer, *wrapped]
    return any(getattr(o, "_optimizer_step_pre_hooks", None) for o in hooked) or any(
        _has_own_test(type(o)) for o in (optimizer, *wrapped)
    )


def _gets_a_closure(optimizer: Optimizer, run: Run) -> bool:
    """Its hooks then run before the backward pass, and have had their turn."""
    is_lightnings = run.module.automatic_optimization and optimizer in run.trainer.optimizers
    is_usual_step = run.module.optimizer_step.__qualname__ == "LightningModule.optimizer_step"
    return is_lightnings and is_usual_step and run.scaler is None


def _has_own_test(optimizer_class: type) -> bool:
    methods = (
        inspect.unwrap(method)
        for kind in optimizer_class.__mro__
        if not kind.__module__.startswith("torch.")
        for name, method in vars(kind).items()
        # A constructor only tests its settings.
        if callable(method) and name != "__init__"
    )
    return any(_tests_for_nan(m.__code__) for m in methods if inspect.isfunction(m))


def _tests_for_nan(code: CodeType) -> bool:
    return any(_TESTS_FOR_NAN.search(name) for part in with_nested(code) for name in part.co_names)
