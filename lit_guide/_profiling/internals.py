"""Profiling's uses of torch's private parts. Each function has a test of its own."""

from torch._dynamo.utils import counters


def compilations() -> int:
    """How many graphs this process has compiled so far."""
    return counters["stats"]["unique_graphs"]
