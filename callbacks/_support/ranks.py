"""Passing Python objects between ranks."""

from typing import Any

from torch import distributed


def gather(mine: Any) -> list[Any]:
    """Every rank's object, in rank order. All ranks must call it; alone, it returns `[mine]`."""
    if not (distributed.is_available() and distributed.is_initialized()):
        return [mine]
    shares: list[Any] = [None] * distributed.get_world_size()
    distributed.all_gather_object(shares, mine)
    return shares
