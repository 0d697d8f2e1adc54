"""Copies a torchmetrics Metric's state between runs and between ranks."""

from typing import Any

import torch
from lightning.fabric.utilities.apply_func import move_data_to_device
from torch import Tensor, nn
from torchmetrics import Metric

from lit_guide.callbacks._support import internals, ranks


def within(module: nn.Module) -> dict[str, Metric]:
    """The Metrics among a module and all its parts, by name."""
    return {name: part for name, part in module.named_modules() if isinstance(part, Metric)}


def of(metric: Metric) -> dict[str, Any]:
    """The states and update counts of the metric and of those that it wraps."""
    return {name: (part.metric_state, part.update_count) for name, part in within(metric).items()}


def restore(metric: Metric, states: dict[str, Any]) -> None:
    for name, part in within(metric).items():
        if name in states and states[name][0].keys() == part.metric_state.keys():
            internals.set_metric_state(part, *states[name])


def merge_ranks(metric: Metric, device: torch.device) -> None:
    """Gives every rank the state of all. All ranks must call it.

    torchmetrics' own syncing hangs or crashes when a rank has had no sample to put in a list.
    """
    shares = ranks.gather(move_data_to_device(of(metric), torch.device("cpu")))
    if len(shares) == 1:
        return
    shares = [share for share in shares if share[""][1]] or shares
    shares = move_data_to_device(shares, device)
    for name, part in within(metric).items():
        merged = {
            key: _merged([share[name][0][key] for share in shares], reduce)
            for key, reduce in internals.reductions_for_own_merge(part).items()
        }
        internals.set_metric_state(part, merged, sum(share[name][1] for share in shares))


def _merged(values: list[Any], reduce: Any) -> Any:
    if len(values) == 1:
        return values[0]
    if not isinstance(values[0], Tensor):
        return [item for value in values for item in value]
    if getattr(reduce, "__name__", "") == "dim_zero_cat":
        return reduce(values)
    return torch.stack(values) if reduce is None else reduce(torch.stack(values))
