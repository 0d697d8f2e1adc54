"""Storing a module's constructor arguments as plain data, for `load_from_checkpoint`."""

import inspect
import warnings
from pathlib import PurePath
from typing import Any

import numpy as np

from lit_guide.callbacks._support.checkpoint_file import read_training_checkpoint, stamp, stamped
from lit_guide.callbacks._support.errors import InputError

_NOT_PLAIN = "<not plain data>"
_ONLY_FOR_TRAINING = {"optimizer", "scheduler"}


def constructor_arguments(module: object) -> dict[str, Any]:
    """The arguments of the outermost `__init__` that is running for this module.

    Unlike `save_hyperparameters`, this leaves out what a subclass passed on to its base, which
    the subclass would not accept, or would pass twice.
    """
    arguments: dict[str, Any] = {}
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == "__init__":
            names, _, keywords, values = inspect.getargvalues(frame)
            if names and values.get(names[0]) is module:
                arguments = {name: values[name] for name in names[1:] if name in values}
                arguments.update(values.get(keywords or "", {}))
        frame = frame.f_back
    return {name: _plain(value) for name, value in arguments.items()}


def store_arguments(arguments: dict[str, Any], checkpoint: dict[str, Any]) -> None:
    """Leaves only plain values under "hyper_parameters", so that `weights_only=True` loads it."""
    saved = dict(checkpoint.get("hyper_parameters", {}))
    # The command's config, and a choice made with `save_hyperparameters(config)`, stand alone.
    if "_instantiator" in saved or checkpoint.get("hparams_name", "kwargs") not in ("kwargs", None):
        arguments = {}
    merged = {**arguments, **{name: _plain(value) for name, value in saved.items()}}
    left_out = {name for name, value in merged.items() if _is_left_out(value)}
    checkpoint["hyper_parameters"] = {n: v for n, v in merged.items() if n not in left_out}
    checkpoint.pop("hparams_type", None)
    if of_data := checkpoint.get("datamodule_hyper_parameters"):
        plain = ((name, _plain(value)) for name, value in of_data.items())
        checkpoint["datamodule_hyper_parameters"] = {n: v for n, v in plain if not _is_left_out(v)}
        checkpoint.pop("datamodule_hparams_type", None)
    left_out.update(stamped(checkpoint).get("arguments_left_out", ()) if arguments else ())
    stamp(checkpoint, arguments_left_out=sorted(left_out))


def check_rebuildable(cls: type, path: Any, passed: dict[str, Any]) -> None:
    if not isinstance(path, str | PurePath):
        return
    left_out = stamped(read_training_checkpoint(path)).get("arguments_left_out", [])
    parameters = inspect.signature(cls).parameters
    for name in left_out:
        if name in passed or name in _ONLY_FOR_TRAINING:
            continue
        call = f"{cls.__name__}.load_from_checkpoint(path, {name}=...)"
        if name in parameters and parameters[name].default is inspect.Parameter.empty:
            raise InputError(
                f"{path} doesn't hold `{name}`, because checkpoints hold only weights and plain "
                f"values. Build it as for training, and pass it: {call}."
            )
        warnings.warn(
            f"{path} was trained with its own `{name}`, which a checkpoint can't hold, so the "
            f"default is used. To keep it: {call}.",
            stacklevel=3,
        )


def _plain(value: Any) -> Any:
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, PurePath):
        return str(value)
    if type(value) in (list, tuple):
        items = [_plain(item) for item in value]
        return _NOT_PLAIN if any(map(_is_left_out, items)) else type(value)(items)
    if isinstance(value, dict):
        pairs = _plain([(key, item) for key, item in value.items()])
        return pairs if _is_left_out(pairs) else dict(pairs)
    return _NOT_PLAIN


def _is_left_out(value: Any) -> bool:
    return isinstance(value, str) and value == _NOT_PLAIN
