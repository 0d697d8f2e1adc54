"""Finding what may keep a score in the module and callbacks: metrics, totals and lists."""

import re
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

from torch import nn
from torchmetrics import Metric

from lit_guide.callbacks._guard.run import Run
from lit_guide.callbacks._support.searching import entries_of, fields_of, is_library, per_class

LOG_METHODS = frozenset({"log", "log_dict"})
_BOOKKEEPING = frozenset(vars(nn.Module())) | {"_hparams", "_hparams_initial", "_trainer"}
_SCALARS = (str, int, float, bool, type(None))
_LASTING = re.compile(r"best|lifetime|cumulative|history|so_far|all_time|replay|bank|queue|memory")
# "runtime" is a clock, and "sentiment" isn't.
_CLOCKS = re.compile(r"(?<!en)time|elapsed|seconds|duration")
_DEEPEST = 4
# A longer container holds data, and walking it would cost as much as the data is long.
_MOST_ITEMS = 64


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


def kept_values(run: Run) -> Iterator[tuple[str, Any]]:
    """Every value within reach of an owner, apart from torch's own layers, with its path."""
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
            kind = type(value)
            if not _is_torchs_layer(kind):
                yield path, value
            if isinstance(value, nn.Module):
                if vars(value).get("_modules") or not _is_sealed(kind):
                    yield from _walk(_attributes(f"{path}.", value), seen, depth)
            elif depth:
                yield from _walk(_contents(path, value), seen, depth - 1)


@per_class
def _is_torchs_layer(kind: type) -> bool:
    return issubclass(kind, nn.Module) and kind.__module__.startswith("torch.")


@per_class
def _is_sealed(kind: type) -> bool:
    """Whether only the layers inside are the user's."""
    return kind.__module__.startswith("torch") or issubclass(kind, Metric)


def _attributes(prefix: str, owner: Any) -> Iterator[tuple[str, Any]]:
    fields = vars(owner).get("_modules", {}) if _is_sealed(type(owner)) else fields_of(owner)
    return ((f"{prefix}{name}", item) for name, item in fields.items() if name not in _BOOKKEEPING)


def _contents(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, list | tuple):
        may_keep_score = bool(value) and isinstance(value[0], nn.Module)
    else:
        is_own = not (is_library(type(value).__module__) or callable(value))
        may_keep_score = is_own or isinstance(value, dict | SimpleNamespace)
    if may_keep_score:
        yield from ((path + step, item) for step, item in entries_of(value, _MOST_ITEMS))
