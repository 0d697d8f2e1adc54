"""When to count what the attributes hold: ever more rarely, but often again once memory rises."""

from itertools import chain, cycle

from lit_guide.callbacks._memory.sizes import KIB, MIB

# Batches between counts. They differ, so that a list which is emptied at regular times can't seem
# to grow. With the opening ones they put the first verdict at batch 96: in time for the first
# hundred, and as late as can be, to let caches fill.
SHORTEST_GAP = 4
_OPENING_GAPS, _GAPS = (SHORTEST_GAP,) * 3, (7, 12, 8, 13, 9, 14, 10, 11)
EVIDENCE = sum(_GAPS)
FIRST_VERDICT = sum(_OPENING_GAPS) + EVIDENCE
_LONGEST_GAP_FACTOR = 100
_BATCHES_BETWEEN_GLANCES = 12
_WORTH_A_LOOK = 3 * MIB
_CALM_BYTES_PER_BATCH = KIB


class Pacing:
    """Decides by glances at the bytes in use, by process and device, which cost far less.

    Attributes:
        next_glance: The batch at which to call `wants_count` and then `plan`.
        last_count: The batch of the latest count, or 0.
    """

    def __init__(self) -> None:
        self._gaps = chain(_OPENING_GAPS, cycle(_GAPS))
        self.next_glance = self._next_count = next(self._gaps)
        self.last_count = self._rising_since = 0
        self._risen: set[str] = set()
        self._rising: set[str] = set()
        self._highest: dict[str, int] = {}
        self._at_last_count: dict[str, int] = {}
        self._first_found_bytes = self._found_bytes = 0.0

    def wants_count(self, batches: int, in_use: dict[str, int]) -> bool:
        self._risen = _risen(self._highest, in_use)
        self._highest = {at: max(size, self._highest.get(at, 0)) for at, size in in_use.items()}
        # In the opening steps, which are counted often anyway, the schedule must not shift.
        if self._risen - self._rising and batches > FIRST_VERDICT:
            self._next_count = batches
        elif batches < self._next_count:
            return False
        has_grown = (
            self._found_bytes - self._first_found_bytes >= _CALM_BYTES_PER_BATCH * self.last_count
        )
        # While nothing grows, one count for each doubling of the run's length is enough.
        is_stale = batches >= 2 * self.last_count
        return is_stale or has_grown or bool(self._risen or _risen(self._at_last_count, in_use))

    def note_count(self, batches: int, in_use: dict[str, int], found_bytes: float) -> None:
        if not self.last_count:
            self._first_found_bytes = found_bytes
        self.last_count, self._at_last_count, self._found_bytes = batches, in_use, found_bytes

    def plan(self, batches: int, growing: set[str]) -> None:
        """Takes the names of whatever grew fast between the last two counts."""
        if batches >= self._next_count:
            rising = self._risen | growing
            if rising - self._rising:
                self._rising_since = batches
            self._rising = rising
            factor = min(max((batches - self._rising_since) // 50, 1), _LONGEST_GAP_FACTOR)
            self._next_count = batches + factor * next(self._gaps)
        self.next_glance = min(self._next_count, batches + _BATCHES_BETWEEN_GLANCES)


def _risen(before: dict[str, int], now: dict[str, int]) -> set[str]:
    return {at for at, size in before.items() if now[at] > size + _WORTH_A_LOOK}
