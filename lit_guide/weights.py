"""Getting trained weights out of a checkpoint."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from torch import Tensor, nn

from lit_guide.callbacks._support.checkpoint_file import read_training_checkpoint
from lit_guide.callbacks._support.compiled_names import uncompiled
from lit_guide.callbacks._support.errors import InputError
from lit_guide.callbacks._support.output import shortlist

__all__ = ["load_weights"]

_Network = TypeVar("_Network", bound=nn.Module)


def load_weights(network: _Network, checkpoint_path: str | Path) -> _Network:
    """Loads a module's checkpoint into the bare network, which needs no Lightning to run.

    Either side may be compiled. If the weights don't fit, the network is left as it was. Its mode
    stays too, so call `eval()` before predicting.

    Args:
        network: A network built like the one that was trained.
        checkpoint_path: The checkpoint of a task module, or of a module that held the network
            as an attribute.

    Returns:
        The same network.
    """
    saved = read_training_checkpoint(checkpoint_path)["state_dict"]
    wanted = network.state_dict()
    parts = {
        prefix: rename_like(_below(prefix, saved), wanted)
        for prefix in ("model.", "", *(key.partition(".")[0] + "." for key in saved))
    }
    fitting = [p for p, part in parts.items() if part and not describe_misfit(part, wanted)]
    if len(fitting) > 1 and fitting[0] != "model.":
        raise InputError(
            f"Several parts of {checkpoint_path} fit this network: {shortlist(fitting)}. "
            "Use the module's load_from_checkpoint, and take the one you want."
        )
    if not fitting:
        raise InputError(
            f"The weights in {checkpoint_path} don't fit this {type(network).__name__}: "
            f"{describe_misfit(parts['model.'] or parts[''], wanted)}. "
            "Build the network with the arguments that it was trained with."
        )
    network.load_state_dict(parts[fitting[0]])
    return network


def rename_like(saved: Mapping[str, Any], wanted: Mapping[str, Any]) -> dict[str, Any]:
    """Adds or drops the `_orig_mod` that `torch.compile(network)` puts into keys."""
    own_names = {uncompiled(name): name for name in wanted}
    return {own_names.get(uncompiled(name), name): value for name, value in saved.items()}


def describe_misfit(saved: Mapping[str, Any], wanted: Mapping[str, Any]) -> str:
    """Says how saved weights differ from those that a network has, or nothing if they fit."""
    problems = []
    if missing := [name for name in wanted if name not in saved]:
        problems.append(f"the file lacks {shortlist(missing)}")
    if extra := [name for name in saved if name not in wanted]:
        problems.append(f"the network has no {shortlist(extra)}")
    reshaped = [
        f"{name} is {list(saved[name].shape)} in the file but {list(value.shape)} here"
        for name, value in wanted.items()
        if isinstance(saved.get(name), Tensor)
        and not nn.parameter.is_lazy(value)
        and saved[name].shape != value.shape
    ]
    return "; ".join(problems + reshaped[:1])


def _below(prefix: str, saved: Mapping[str, Any]) -> dict[str, Any]:
    return {name.removeprefix(prefix): v for name, v in saved.items() if name.startswith(prefix)}
