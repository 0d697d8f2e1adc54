"""Finds the attributes and globals that hold autograd graphs."""

from collections import defaultdict, deque
from dataclasses import dataclass
from typing import Any

from torch.utils.data import DataLoader, Dataset

from lit_guide.callbacks._guard.attributes import (
    Attribute,
    SharedNames,
    attributes_of,
    helpers_of,
    named_parts,
)
from lit_guide.callbacks._guard.run import Run
from lit_guide.callbacks._support.searching import Search, Steps, is_tensor
from lit_guide.callbacks.checks.memory.graph_ages import GraphAges, graph_of

# Windows over the last hundred steps are common, so only more than that is sure to be a pile.
LONGEST_WINDOW = 100


@dataclass(frozen=True)
class Holding:
    """What one attribute holds. It refers to no tensor.

    Attributes:
        place: The innermost container or tensor that accounts for the graphs.
        cause: The same for one attribute in all the layers of a class.
        steps: The steps that the graphs come from, as `GraphAges` numbers them.
        is_chain: Whether one tensor's graph reaches through all of them.
    """

    place: str
    cause: str
    steps: frozenset[int]
    is_chain: bool
    is_dict: bool
    is_library_metric: bool


class GraphHolders:
    """Searches the modules, the callbacks, their classes and their globals."""

    def __init__(self, run: Run, ages: GraphAges) -> None:
        self._run = run
        self._ages = ages
        self._shared: SharedNames | None = None

    def find(self) -> dict[str, Holding]:
        """Each holding, by the path of its attribute."""
        visited: set[int] = set()
        holdings = {}
        # A loss also leads to the state that went into it, so the earlier tensor goes first.
        for attribute, nodes in sorted(self._graphs(), key=_latest_node):
            steps = {way: {self._ages.step_of(node)} - {None} for way, node in nodes}
            if len(set().union(*steps.values())) <= 2:
                for way, node in nodes:
                    steps[way] = {*self._ages.steps_behind(node, visited, LONGEST_WINDOW + 1)}
            if any(steps.values()):
                holdings[attribute.path] = _describe(attribute, steps)
        return holdings

    def _graphs(self) -> list[tuple[Attribute, list[tuple[Steps, Any]]]]:
        parts = named_parts(self._run.module)
        owners = [*parts, *helpers_of(self._run.trainer)]
        objects = [owner for _, owner in owners]
        self._shared = self._shared or SharedNames(objects)
        buffers = [
            Attribute(part, path, name, buffer)
            for path, part in parts
            for name, buffer in part._buffers.items()
            if buffer is not None and buffer.requires_grad
        ]
        search = Search(_is_graph_or_window, closed=(Dataset, DataLoader), seen=objects)
        graphs = []
        for attribute in (*attributes_of(owners), *buffers, *self._shared):
            if found := search.within(attribute.value):
                windows = [way for way, value in found if not is_tensor(value)]
                nodes = [
                    (way, graph_of(value))
                    for way, value in found
                    if not any(way[: len(window)] == window for window in windows)
                ]
                if nodes:
                    graphs.append((attribute, nodes))
        return graphs


def _is_graph_or_window(value: Any) -> bool:
    if type(value) is deque:
        return value.maxlen is not None and value.maxlen <= LONGEST_WINDOW
    return is_tensor(value) and graph_of(value) is not None


def _latest_node(entry: tuple[Attribute, list[tuple[Steps, Any]]]) -> int:
    return max(node._sequence_nr() for _, node in entry[1])


def _describe(attribute: Attribute, steps: dict[Steps, Any]) -> Holding:
    everything = frozenset().union(*steps.values())
    way: Steps = ()
    while way not in steps:
        by_next: dict[str, set[int]] = defaultdict(set)
        for inner, found in steps.items():
            if inner[: len(way)] == way:
                by_next[inner[len(way)]] |= found
        largest = max(by_next, key=lambda step: len(by_next[step]))
        if len(by_next[largest]) < 0.75 * len(everything):
            break
        way += (largest,)
    owner = type(attribute.owner)
    return Holding(
        place=attribute.path + "".join(way),
        cause=f"{owner.__name__}.{attribute.name}",
        steps=everything,
        is_chain=way in steps,
        is_dict=not way and isinstance(attribute.value, dict),
        is_library_metric=owner.__module__.startswith("torchmetrics."),
    )
