"""Which training steps are probed."""

_OPENING_STEPS = 4
_SHORTEST_GAP = 4
_LONGEST_GAP = 1000
# Behaviour tends to change when an epoch starts, so a probe there needs less of a gap.
_LONGEST_GAP_AT_EPOCH_START = 128
# Probes are about twice as dense up to here, so that a trial run of a few steps is covered well.
_EARLY_STEPS = 64


class Schedule:
    """Probes the first steps, then two in a row after ever longer gaps.

    A step is a whole accumulation window. Only counts decide, so all ranks probe together.

    Attributes:
        is_probed: Whether the coming step is.
    """

    def __init__(self) -> None:
        self._steps = self._probe_end = self._next_probe = 0
        self._batches_to_trace = 2
        self._probe_until(_OPENING_STEPS)

    def start_epoch(self, is_last: bool) -> None:
        gap = self._steps // (5 if self._steps < _EARLY_STEPS else 2)
        gap = min(max(_SHORTEST_GAP, gap), _LONGEST_GAP_AT_EPOCH_START)
        # The last epoch always is, so that a mistake which began late is named before the end.
        if is_last or self._steps - self._probe_end >= gap:
            self._start_probe()

    def take_trace(self) -> bool:
        """Whether to trace this probed batch. Tracing costs most, so a probe's first must do."""
        if not self._batches_to_trace:
            return False
        self._batches_to_trace -= 1
        return True

    def finish_step(self, steps_left: int) -> None:
        self._steps += 1
        self.is_probed = self._steps < self._probe_end
        if steps_left == 2 or self._steps >= self._next_probe:
            self._start_probe()

    def _start_probe(self) -> None:
        self._probe_until(max(self._probe_end, self._steps + 2))
        self._batches_to_trace = max(self._batches_to_trace, 1)

    def _probe_until(self, end: int) -> None:
        gap = end // 2 if end < _EARLY_STEPS else end
        self.is_probed, self._probe_end = True, end
        self._next_probe = end + min(max(_SHORTEST_GAP, gap), _LONGEST_GAP)
