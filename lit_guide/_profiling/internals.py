"""Profiling's uses of torch's private parts. Each function has a test of its own."""

from torch._dynamo.utils import counters


def compilations() -> int:
    """A count that rises whenever the compiler works, even on code that makes no graph."""
    return counters["stats"]["unique_graphs"] + counters["frames"]["total"]
