"""Tells which training steps a tensor's autograd graph comes from."""

import heapq
from bisect import bisect_right
from typing import Any

from torch import Tensor
from torch.autograd import _get_sequence_nr

_MOST_MARKS = 4096
# A search gives up after this many nodes in a row that show no further step.
_PATIENCE = 3000
# The nodes that stand for parameters all have a number above this.
_NO_NUMBER = 2**63


def graph_of(tensor: Tensor) -> Any:
    try:
        return tensor.grad_fn
    except RuntimeError:
        # Torch refuses for some views whose base has since been changed in place.
        return None


class GraphAges:
    """Autograd numbers its nodes in order, so noting the count at each step dates every node."""

    def __init__(self) -> None:
        self._marks: list[int] = []

    def start_step(self) -> None:
        self._marks.append(_get_sequence_nr())
        if len(self._marks) > _MOST_MARKS:
            del self._marks[1 : _MOST_MARKS // 2 : 2]

    def step_of(self, node: Any) -> int | None:
        """A number that the nodes of one step share. None for a node from before training."""
        index = bisect_right(self._marks, node._sequence_nr())
        return self._marks[index - 1] if index else None

    def steps_behind(self, node: Any, visited: set[int], enough: int) -> set[int]:
        """The steps that the graph reaches back into, other than by way of `visited` nodes."""
        steps: set[int] = set()
        # Oldest first, which follows a running total without going through each step's layers.
        queue = [(node._sequence_nr(), node)]
        patience = _PATIENCE
        while queue and patience and len(steps) < enough:
            _, node = heapq.heappop(queue)
            if (step := self.step_of(node)) is None:
                continue
            patience = patience - 1 if step in steps else _PATIENCE
            steps.add(step)
            for source, _ in node.next_functions:
                number = _NO_NUMBER if source is None else source._sequence_nr()
                if number < _NO_NUMBER and number not in visited:
                    visited.add(number)
                    heapq.heappush(queue, (number, source))
        return steps
