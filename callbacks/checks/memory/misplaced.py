"""Finds the tensor behind a device error, from the frames of its traceback."""

import re
from collections import Counter
from dataclasses import dataclass
from types import TracebackType
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torchmetrics import Metric

from lit_guide.callbacks._guard.attributes import (
    Attribute,
    attributes_of,
    class_constants,
    constants_of,
    helpers_of,
    named_parts,
)
from lit_guide.callbacks._guard.call_site import describe_line
from lit_guide.callbacks._guard.nests import named_tensors
from lit_guide.callbacks._guard.run import Run
from lit_guide.callbacks._support.patching import NAMESPACES
from lit_guide.callbacks._support.searching import (
    Search,
    Steps,
    fields_of,
    is_library,
    is_of,
    is_tensor,
)
from lit_guide.callbacks.checks.memory.operands import failing_words, words_behind

Kind = Literal["attribute", "layer", "helper's layer", "registered", "batch", "other"]
_LOOPS = tuple(f"{namespace}.loops." for namespace in NAMESPACES)
_TRACERS = ("lit_guide.callbacks._guard.tracing", "lit_guide.callbacks.checks.")


@dataclass(frozen=True)
class Misplaced:
    """A tensor that isn't on the model's device.

    Attributes:
        kind: A plain "attribute" of a module, part of an unregistered "layer" or of a
            "helper's layer" in a callback, a "registered" parameter or buffer, part of the "batch",
            or any "other".
        words: The names by which code would reach it.
    """

    name: str
    kind: Kind
    tensor: Tensor
    words: frozenset[str] = frozenset()


def model_device(run: Run) -> torch.device:
    devices = Counter(parameter.device for parameter in run.module.parameters())
    root = run.trainer.strategy.root_device
    return root if root in devices or not devices else devices.most_common(1)[0][0]


def failing_line(error: BaseException) -> str:
    """The user's innermost line, as "model.py:12, in forward"."""
    entries = [entry for entry in _entries(error) if not _home(entry).startswith(_TRACERS)]
    entry = next((entry for entry in entries if _is_users(entry)), entries[0])
    return describe_line(entry.tb_frame.f_code, entry.tb_lineno)


def find_misplaced(run: Run, error: BaseException, device: torch.device) -> Misplaced | None:
    """Prefers an attribute to a variable, which may be just another name for it."""
    entries = _entries(error)
    kept = _kept_elsewhere(run, device) + _left_in_the_batch(entries, device)
    by_id = {id(one.tensor): one for one in reversed(kept)}
    for entry in entries:
        frame = entry.tb_frame
        is_users = _is_users(entry)
        if not is_users and not _home(entry).startswith("torch"):
            continue
        words = failing_words(entry)
        scope = {**frame.f_globals, **frame.f_locals}
        named = [
            pair for word in words if word in scope for pair in _read(word, scope[word], words)
        ]
        search = Search(lambda value: _is_elsewhere(value, device), seen=[run.module])
        found = [(name + "".join(way), t) for name, v in named for way, t in search.within(v)]
        # A tensor without dimensions mixes with any device, so it is the last suspect.
        found.sort(key=lambda pair: (pair[1].ndim == 0, len(_words_in(pair[0]) - {*words})))
        if known := [by_id[id(tensor)] for _, tensor in found if id(tensor) in by_id]:
            return max(known, key=lambda one: (one.tensor.ndim > 0, len(one.words & {*words})))
        if is_users and found:
            # The variable may be a slice or a result of an attribute.
            name, tensor = found[0]
            sources = words_behind(re.split(r"\W", name)[0], frame.f_code)
            read = [one for one in kept if any(map(str.isidentifier, one.words & sources))]
            return read[0] if len(read) == 1 else Misplaced(name, "other", tensor)
    return None


def _kept_elsewhere(run: Run, device: torch.device) -> list[Misplaced]:
    parts = named_parts(run.module)
    kept = [
        Misplaced(f"{path}.{name}".lstrip("."), "registered", tensor, frozenset({name}))
        for path, part in parts
        for name, tensor in (*part._parameters.items(), *part._buffers.items())
        if tensor is not None and tensor.device != device
    ]
    search = Search(
        lambda value: _is_elsewhere(value, device) or is_of(value, nn.Module),
        seen=[part for _, part in parts],
    )
    for attribute in (*attributes_of([*parts, *helpers_of(run.trainer)]), *class_constants(parts)):
        found = search.within(attribute.value)
        layers = [(way, value) for way, value in found if not is_tensor(value)]
        for way, value in found:
            if is_tensor(value):
                around = [(start, layer) for start, layer in layers if way[: len(start)] == start]
                kept.append(_described(attribute, way, value, around))
    return kept


def _left_in_the_batch(entries: list[TracebackType], device: torch.device) -> list[Misplaced]:
    if any(entry.tb_frame.f_code.co_name == "on_before_batch_transfer" for entry in entries):
        return []
    loops = (entry.tb_frame.f_locals for entry in entries if _home(entry).startswith(_LOOPS))
    batch = next((names["batch"] for names in loops if "batch" in names), None)
    found = Search(lambda value: _is_elsewhere(value, device)).within(batch)
    # One in a container that Lightning can move got there later, so the batch isn't at fault.
    movable = set(map(id, named_tensors(batch).values()))
    return [
        Misplaced("batch" + "".join(way), "batch", tensor, _words_in("".join(way)))
        for way, tensor in found
        if id(tensor) not in movable
    ]


def _described(
    attribute: Attribute, way: Steps, tensor: Tensor, layers: list[tuple[Steps, nn.Module]]
) -> Misplaced:
    """A metric goes by its own name, since its user never sees the tensors in it."""
    words = _words_in(attribute.name + "".join(way))
    if isinstance(attribute.owner, Metric) and _is_state(attribute.owner, attribute.name):
        return Misplaced(attribute.owner_path, "registered", tensor, words)
    way = next((start for start, layer in layers if is_of(layer, Metric)), way)
    kind: Kind = "layer" if layers else "attribute"
    if not isinstance(attribute.owner, nn.Module):
        kind = "helper's layer" if layers else "other"
    return Misplaced(attribute.path + "".join(way), kind, tensor, words)


def _words_in(path: str) -> frozenset[str]:
    return frozenset(re.findall(r"\w+", path))


def _is_state(metric: Metric, name: str) -> bool:
    return name in metric.metric_state or name in ("_defaults", "_cache")


def _read(name: str, value: Any, words: list[str]) -> list[tuple[str, Any]]:
    """The attributes of a variable that the expression names, or else the variable."""
    fields = {} if is_tensor(value) else constants_of(type(value)) | fields_of(value)
    return [(f"{name}.{word}", fields[word]) for word in words if word in fields] or [(name, value)]


def _is_elsewhere(value: Any, device: torch.device) -> bool:
    return is_tensor(value) and value.device != device


def _entries(error: BaseException) -> list[TracebackType]:
    """Innermost first."""
    entries, entry = [], error.__traceback__
    while entry is not None:
        entries.append(entry)
        entry = entry.tb_next
    return entries[::-1]


def _is_users(entry: TracebackType) -> bool:
    return not is_library(_home(entry))


def _home(entry: TracebackType) -> str:
    return str(entry.tb_frame.f_globals.get("__name__"))
