import pytest
import torch


@pytest.fixture
def fresh_compiler():
    """Code compiled by an earlier test would be reused, or count towards torch's limit."""
    torch.compiler.reset()
    yield
    torch.compiler.reset()
