"""The data rules' use of Lightning's private attributes."""

from typing import Any


def combined_loader(trainer: Any) -> tuple[list[Any], Any, str]:
    """The running loop's loaders in a flat list and as they were nested, and how they combine."""
    combined = trainer._active_loop._combined_loader
    if combined is None:
        return [], None, "sequential"
    return combined.flattened, combined.iterables, combined._mode
