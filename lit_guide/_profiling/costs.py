"""Reads the cost of each operator and each module out of torch.profiler's events."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from statistics import median_low
from typing import Any, NamedTuple

from torch.autograd import DeviceType

from lit_guide._profiling.parts import FORWARD, PHASES
from lit_guide._profiling.spans import STEP

_BACKWARD_NODE = "autograd::engine::evaluate_function"
_BLOCK_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")


class Layer(NamedTuple):
    """A module's path and class."""

    path: str
    kind: str
    is_compiled: bool = False

    def __str__(self) -> str:
        remarks = filter(None, [self.kind, "compiled" * self.is_compiled])
        return f"{self.path} ({', '.join(remarks)})"


STEP_ITSELF = Layer("training_step", "outside modules")
_COMPILED_CODE = Layer("step code", "", is_compiled=True)


@dataclass
class OperatorCost:
    """Per step, without the operators that it calls."""

    name: str
    calls: float = 0.0
    seconds: float = 0.0


@dataclass
class LayerCost:
    """Per step, without the modules inside it. `count` is how many like layers it stands for."""

    layer: Layer
    forward_seconds: float = 0.0
    backward_seconds: float = 0.0
    count: int = 1

    @property
    def seconds(self) -> float:
        return self.forward_seconds + self.backward_seconds


@dataclass(frozen=True)
class Costs:
    """Each list has the costliest first. On a GPU, all times are those of its kernels."""

    operators: list[OperatorCost]
    layers: list[LayerCost]
    step_seconds: float
    on_gpu: bool


def read_costs(events: Iterable[Any], layers: Mapping[str, Layer], steps: int) -> Costs:
    """Leaves out whatever ran between the steps, such as validation."""
    events = _within_steps([event for event in events if event.device_type == DeviceType.CPU])
    on_gpu = any(event.self_device_time_total for event in events)
    operators: dict[str, OperatorCost] = {}
    by_layer: dict[Layer, LayerCost] = {}
    total = 0.0
    for event, layer, is_backward in _with_owners(events, layers):
        microseconds = event.self_device_time_total if on_gpu else event.self_cpu_time_total
        seconds = microseconds / 1e6 / steps
        total += seconds
        if not event.is_user_annotation and not event.name.startswith(_BACKWARD_NODE):
            operator = operators.setdefault(event.name, OperatorCost(event.name))
            operator.calls += 1 / steps
            operator.seconds += seconds
        if layer is not None:
            cost = by_layer.setdefault(layer, LayerCost(layer))
            cost.backward_seconds += seconds * is_backward
            cost.forward_seconds += seconds * (not is_backward)
    return Costs(
        sorted(operators.values(), key=lambda cost: -cost.seconds),
        sorted(_merge_blocks(by_layer.values()), key=lambda cost: -cost.seconds),
        total,
        on_gpu,
    )


def _within_steps(events: list[Any]) -> list[Any]:
    """By time rather than by parent, because a GPU's backward pass has a thread of its own."""
    steps = [event.time_range for event in events if event.name == STEP]
    inside = (e for e in events if any(s.start <= e.time_range.start < s.end for s in steps))
    return sorted(inside, key=lambda event: (event.time_range.start, -event.time_range.end))


def _with_owners(
    events: list[Any], layers: Mapping[str, Layer]
) -> Iterator[tuple[Any, Layer | None, bool]]:
    """Each event with the module that caused it, and whether it is part of a backward pass."""
    owners: dict[int, tuple[Layer | None, bool]] = {}
    # A backward node carries the number of the operator that made it. Operators that make none
    # report the coming number too, so the last one counts.
    makers: dict[tuple[int, int], Layer | None] = {}
    for event in events:
        layer, is_backward = owners.get(id(event.cpu_parent), (None, False))
        if event.name in layers:
            layer = layers[event.name]
        elif event.name.startswith(_BACKWARD_NODE):
            layer, is_backward = makers.get((event.fwd_thread, event.sequence_nr)), True
        elif event.name.startswith("Torch-Compiled Region") and layer and not layer.is_compiled:
            layer = _COMPILED_CODE
        elif event.name == FORWARD:
            layer = STEP_ITSELF
        elif event.is_user_annotation and _is_another_phase(event.name):
            layer = None
        elif event.sequence_nr >= 0 and not event.fwd_thread:
            makers[event.thread, event.sequence_nr] = layer
        owners[id(event)] = layer, is_backward
        yield event, layer, is_backward


def _is_another_phase(span: str) -> bool:
    return span.partition(": ")[0] in PHASES


def _merge_blocks(costs: Iterable[LayerCost]) -> Iterator[LayerCost]:
    """Gives one row to the same layer of numbered blocks, unless one of them stands out."""
    alike: dict[Layer, list[LayerCost]] = defaultdict(list)
    for cost in costs:
        alike[cost.layer._replace(path=_BLOCK_NUMBER.sub("*", cost.layer.path))].append(cost)
    for layer, group in alike.items():
        seconds = [cost.seconds for cost in group]
        if len(group) == 1 or max(seconds) > 2 * median_low(seconds):
            yield from group
        else:
            forward = sum(cost.forward_seconds for cost in group)
            yield LayerCost(layer, forward, sum(seconds) - forward, len(group))
