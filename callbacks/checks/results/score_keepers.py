"""Finding what may keep a score in the module and callbacks: metrics, totals and lists."""

import re
from collections.abc import Iterable, Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple

from torch import nn
from torchmetrics import Metric

from lit_guide.callbacks._guard.run import Run
from lit_guide.callbacks._support.searching import (
    SCALARS,
    entries_of,
    fields_of,
    glance,
    is_library,
    is_of,
    per_class,
    starts_with,
)

LOG_METHODS = frozenset({"log", "log_dict"})
_BOOKKEEPING = frozenset(vars(nn.Module())) | {"_hparams", "_hparams_initial", "_trainer"}
_LASTING = re.compile(r"best|lifetime|cumulative|history|so_far|all_time|replay|bank|queue|memory")
# "runtime" is a clock, and "sentiment" isn't.
_CLOCKS = re.compile(r"(?<!en)time|elapsed|seconds|duration")
_DEEPEST = 4
# A longer container holds data, and walking it would cost as much as the data is long.
_MOST_ITEMS = 64

_Entry = tuple[str, Any]


def is_meant_to_last(path: str) -> bool:
    """Whether the name says that this is kept over the whole run."""
    return _LASTING.search(path.lower()) is not None


def is_clock(path: str) -> bool:
    return _CLOCKS.search(path) is not None


def holder_and_attribute(path: str) -> tuple[str, str]:
    """Splits "meter.counts['val']" into "meter" and "counts"."""
    holder, _, name = re.sub(r"(\[[^\[\]]*\])+$", "", path).rpartition(".")
    return holder, name


def first_attribute(path: str) -> str:
    return re.split(r"[.\[]", path)[0]


def owners(run: Run) -> Iterator[tuple[str, Any]]:
    """The module and the user's callbacks, each with the prefix of its attributes' paths."""
    yield "", run.module
    for callback in run.trainer.callbacks:
        if not is_library(type(callback).__module__):
            yield f"{type(callback).__name__}.", callback


def kept_values(run: Run) -> list[_Entry]:
    """Every value within reach of an owner, apart from torch's own layers, with its path."""
    roots = list(owners(run))
    seen = {id(owner) for _, owner in roots} | {id(run.trainer), id(run.trainer.datamodule)}
    found: list[_Entry] = []
    for prefix, owner in roots:
        _walk(prefix, _attributes(owner), _DEEPEST, seen, found)
    return found


def _walk(
    prefix: str, entries: Iterable[_Entry], depth: int, seen: set[int], found: list[_Entry]
) -> None:
    for step, value in entries:
        if (kind := type(value)) in SCALARS:
            found.append((prefix + step, value))
        elif id(value) not in seen:
            seen.add(id(value))
            path, (is_layer, is_torchs, is_sealed, is_own) = prefix + step, _traits(kind)
            if not (is_layer and is_torchs):
                found.append((path, value))
            if not is_layer:
                if depth and _may_keep_score(value, is_own):
                    _walk(path, entries_of(value, _MOST_ITEMS), depth - 1, seen, found)
            elif not is_sealed:
                _walk(f"{path}.", _attributes(value), depth, seen, found)
            elif layers := vars(value).get("_modules"):
                _walk(f"{path}.", glance(layers.items()), depth, seen, found)


class _Traits(NamedTuple):
    """What a class says of its objects.

    Attributes:
        is_sealed: Whether only the layers inside are the user's.
    """

    is_layer: bool
    is_torchs: bool
    is_sealed: bool
    is_own: bool


@per_class
def _traits(kind: type) -> _Traits:
    home = str(kind.__module__)
    return _Traits(
        is_layer=issubclass(kind, nn.Module),
        is_torchs=home.startswith("torch."),
        is_sealed=home.startswith("torch") or issubclass(kind, Metric),
        is_own=not is_library(home),
    )


def _attributes(owner: Any) -> list[_Entry]:
    fields = vars(owner).get("_modules", {}) if _traits(type(owner)).is_sealed else fields_of(owner)
    return [entry for entry in fields.items() if entry[0] not in _BOOKKEEPING]


def _may_keep_score(value: Any, is_own: bool) -> bool:
    if is_of(value, (list, tuple)):
        return starts_with(value, nn.Module)
    return (is_own and not callable(value)) or is_of(value, (dict, SimpleNamespace))
