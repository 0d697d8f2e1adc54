"""`lit-guide check` as one line of a test."""

import tempfile
from contextlib import suppress
from typing import Any

import lightning.pytorch
import pytorch_lightning

from lit_guide._checking.session import Session
from lit_guide.callbacks import Finding, GuardError
from lit_guide.callbacks._support.errors import InputError

__all__ = ["assert_trains_cleanly"]


def assert_trains_cleanly(
    module: Any, data: Any = None, val_data: Any = None, **trainer_options: Any
) -> list[Finding]:
    """Trains the module for a few short epochs, and fails if the guard has an error or a warning.

    The module's weights change. Lightning writes no files, and starts no remote logger.

    Args:
        module: A LightningModule of either namespace.
        data: A data module or a training loader. None takes the module's own loaders.
        val_data: The validation loader, beside a training loader.
        **trainer_options: Arguments for the Trainer. Schedules are judged against `max_epochs`,
            which is 3 unless it or `max_steps` is given. The run is on one device. To let a rule
            pass, give `callbacks=[Guard(ignore=[...])]`.

    Returns:
        The hints.

    Raises:
        AssertionError: With the findings, or if there was no training step to check.
    """
    __tracebackhide__ = True
    namespace = next(
        (n for n in (lightning.pytorch, pytorch_lightning) if _is_module_of(n, module)), None
    )
    if namespace is None:
        raise InputError(f"module must be a LightningModule, not this {type(module).__name__}.")
    length = {} if "max_steps" in trainer_options else {"max_epochs": 3}
    options = {**length, **trainer_options, "devices": 1, "num_nodes": 1, "strategy": "auto"}
    # The Trainer adds its own callbacks to the list that it is given.
    if isinstance(options.get("callbacks"), list):
        options["callbacks"] = list(options["callbacks"])
    with tempfile.TemporaryDirectory(prefix="lit-guide-") as scratch, Session(scratch) as session:
        with suppress(GuardError):
            namespace.Trainer(**options).fit(module, data, val_data)
        outcome = session.outcome()
    if not outcome.is_clean:
        raise AssertionError(f"{type(module).__name__} does not train cleanly.\n\n{outcome}")
    if not outcome.steps:
        raise AssertionError("There was no training step to check. Is the training data empty?")
    return outcome.findings


def _is_module_of(namespace: Any, module: Any) -> bool:
    """`torch.compile` wraps a module in one of its own."""
    return isinstance(getattr(module, "_orig_mod", module), namespace.LightningModule)
