"""Which training steps are probed."""

_OPENING_STEPS = 4
_SHORTEST_GAP = 4
_LONGEST_GAP = 1000
# Behaviour tends to change when an epoch starts, so a probe there needs less of a gap.
_LONGEST_GAP_AT_EPOCH_START = 64


class Schedule:
    """Probes the first steps, then two in a row after ever longer gaps.

    A step is a whole accumulation window. Only counts decide, so all ranks probe together.
    """

    def __init__(self) -> None:
        self._steps = 0
        self._probe_end = _OPENING_STEPS
        self._batches_to_trace = 2

    @property
    def is_probed(self) -> bool:
        return self._steps < self._probe_end

    def start_epoch(self, is_last: bool) -> None:
        gap = min(max(_SHORTEST_GAP, self._steps // 5), _LONGEST_GAP_AT_EPOCH_START)
        # The last epoch always is, so that a mistake which began late is named before the end.
        if is_last or self._steps - self._probe_end >= gap:
            self._start_probe()

    def take_trace(self) -> bool:
        """Whether to trace this batch. Tracing costs most, so a probe's first batch must do."""
        if not self.is_probed or not self._batches_to_trace:
            return False
        self._batches_to_trace -= 1
        return True

    def finish_step(self, steps_left: int) -> None:
        self._steps += 1
        gap = min(max(_SHORTEST_GAP, self._probe_end // 2), _LONGEST_GAP)
        if steps_left == 2 or self._steps - self._probe_end >= gap:
            self._start_probe()

    def _start_probe(self) -> None:
        self._probe_end = max(self._probe_end, self._steps + 2)
        self._batches_to_trace = max(self._batches_to_trace, 1)
