from types import SimpleNamespace

import pytest


@pytest.fixture
def stopped_clock(monkeypatch):
    """So that the length of a check doesn't depend on how busy the machine is."""
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    for module in ("shortener", "evaluations"):
        monkeypatch.setattr(f"lit_guide._checking.{module}.time", clock)
    return clock
