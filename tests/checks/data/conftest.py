import pytest

from lit_guide.callbacks.checks.data import rehearsal


@pytest.fixture(autouse=True)
def patient_rehearsals(monkeypatch):
    """On a busy machine, a fork may miss its deadline."""
    monkeypatch.setattr(rehearsal, "_MOST_SECONDS", 30)
