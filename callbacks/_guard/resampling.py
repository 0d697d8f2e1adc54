"""Telling Monte Carlo dropout from dropout that was left on."""

from typing import Any

import torch
from torch import Tensor, nn

_MOST_INPUTS = 1000


class InputMemory:
    """Fingerprints of what random layers were given during one evaluation."""

    def __init__(self) -> None:
        self._seen: set[tuple[Any, ...]] = set()

    def is_repeat(self, layer: nn.Module, args: tuple[Any, ...]) -> bool:
        """Whether the layer had this input before, or has each of its samples several times."""
        if torch._C._are_functorch_transforms_active():
            # Values can't be read under vmap, where dropout only runs if the user asked for it.
            return True
        value = args[0] if args else None
        if not isinstance(value, Tensor) or value.is_nested or value.is_sparse:
            return False
        if value.numel() < 2 or len(self._seen) >= _MOST_INPUTS:
            return False
        numbers = value.detach().float()
        spread = float(numbers.std())
        # A constant input, such as a recurrent net's zero state, repeats by itself.
        if not spread > 0:
            return False
        fingerprint = (id(layer), value.shape, float(numbers.sum()), spread)
        repeated = fingerprint in self._seen or (not self._seen and _is_tiled(numbers))
        self._seen.add(fingerprint)
        return repeated


def _is_tiled(batch: Tensor) -> bool:
    """Whether several different samples each appear equally often, as after `repeat`."""
    rows = batch.reshape(len(batch), -1)
    # Weighted, because the rows of a normalized layer all have the same plain sum.
    marks = (rows * torch.linspace(1, 2, rows.shape[1], device=rows.device)).sum(1).sort().values
    tolerance = 1e-5 * float(marks[-1] - marks[0])
    copies = int((marks - marks[0] <= tolerance).sum())
    if not 1 < copies < len(marks) or len(marks) % copies:
        return False
    groups = marks.reshape(-1, copies)
    return bool((groups[:, -1] - groups[:, 0] <= tolerance).all())
