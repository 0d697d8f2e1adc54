"""Finding what the user's module and callbacks hold, however deeply it is nested."""

import re
from collections.abc import Iterator
from itertools import islice
from typing import Any

from torch import nn
from torchmetrics import Metric

from lit_guide.callbacks._guard.run import Run

_LIBRARIES = ("torch", "lightning", "pytorch_lightning", "lit_guide", "builtins", "logging")
_MODULE_BOOKKEEPING = frozenset(vars(nn.Module())) | {"_hparams", "_hparams_initial", "_trainer"}
_SCALARS = (str, int, float, bool, type(None))
_LASTING = re.compile(r"best|lifetime|cumulative|history|so_far|all_time|replay|bank|queue|memory")
_DEEPEST = 4
# A longer container holds data, and walking it would cost as much as the data is long.
_MOST_ITEMS = 64


def is_library_class(kind: type) -> bool:
    return kind.__module__.partition(".")[0] in _LIBRARIES


def is_meant_to_last(path: str) -> bool:
    """Whether the name says that this is kept over the whole run."""
    return _LASTING.search(path.lower()) is not None


def owners(run: Run) -> Iterator[tuple[str, Any]]:
    """The module and the user's callbacks, each with the prefix of its attributes' paths."""
    yield "", run.module
    for callback in run.trainer.callbacks:
        if not is_library_class(type(callback)):
            yield f"{type(callback).__name__}.", callback


def holdings(run: Run) -> Iterator[tuple[str, Any]]:
    """Every value that is within reach of an owner, with its path."""
    roots = list(owners(run))
    seen = {id(owner) for _, owner in roots} | {id(run.trainer), id(run.trainer.datamodule)}
    for prefix, owner in roots:
        yield from _walk(_attributes(prefix, owner), seen, _DEEPEST)


def _walk(
    entries: Iterator[tuple[str, Any]], seen: set[int], depth: int
) -> Iterator[tuple[str, Any]]:
    for path, value in entries:
        if type(value) in _SCALARS:
            yield path, value
        elif id(value) not in seen:
            seen.add(id(value))
            yield path, value
            if isinstance(value, nn.Module):
                yield from _walk(_attributes(f"{path}.", value), seen, depth)
            elif depth:
                yield from _walk(_contents(path, value), seen, depth - 1)


def _attributes(prefix: str, owner: Any) -> Iterator[tuple[str, Any]]:
    attributes = vars(owner)
    if isinstance(owner, nn.Module):
        yield from ((f"{prefix}{name}", child) for name, child in attributes["_modules"].items())
        if isinstance(owner, Metric) or type(owner).__module__.startswith("torch"):
            return
        yield from ((f"{prefix}{name}", value) for name, value in attributes["_buffers"].items())
    for name, value in attributes.items():
        if name not in _MODULE_BOOKKEEPING:
            yield f"{prefix}{name}", value


def _contents(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        for key, item in islice(dict.items(value), _MOST_ITEMS):
            yield f"{path}[{key!r}]", item
    elif isinstance(value, list | tuple):
        if value and isinstance(value[0], nn.Module):
            yield from ((f"{path}[{index}]", item) for index, item in enumerate(value))
    elif not is_library_class(type(value)) and not callable(value) and hasattr(value, "__dict__"):
        yield from islice(_attributes(f"{path}.", value), _MOST_ITEMS)
