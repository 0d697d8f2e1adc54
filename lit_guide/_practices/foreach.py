"""Has AdamW update a small model's tensors together on a CPU, which gives the same bits sooner."""

from typing import Any

from torch import Tensor
from torch.nn import Parameter
from torch.optim import AdamW, Optimizer

# Larger weights leave the CPU's caches between foreach's passes, which makes it the slower form.
_MOST_BYTES = 2**21


class Foreach:
    """Sets `foreach` for one update at a time.

    Left on, it would travel with checkpoints, and raise if a schedule made the rate a tensor.
    """

    def __init__(self) -> None:
        self._groups: list[dict[str, Any]] = []

    def switch_on(self, optimizer: Optimizer) -> None:
        if type(optimizer) is AdamW:
            for group in filter(_suits_foreach, optimizer.param_groups):
                group["foreach"] = True
                self._groups.append(group)

    def switch_off(self) -> None:
        while self._groups:
            self._groups.pop()["foreach"] = None


def _suits_foreach(group: dict[str, Any]) -> bool:
    if group["foreach"] is not None or group["fused"] is not None or group["differentiable"]:
        return False
    for setting in (group["lr"], *group["betas"], group["eps"], group["weight_decay"]):
        if isinstance(setting, Tensor):
            return False
    room = _MOST_BYTES
    for parameter in group["params"]:
        is_plain = type(parameter) is Parameter and parameter.is_cpu and not parameter.is_sparse
        if not is_plain or (room := room - parameter.nbytes) < 0:
            return False
    return True
