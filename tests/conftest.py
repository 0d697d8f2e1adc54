import gc
import os
import random
from pathlib import Path

import numpy as np
import pytest
import torch

from tests import helpers
from tests.ports import free_port

# Hundreds of short fits each. checks/test_pages.py keeps a pair for every rule in the quick run.
_SLOW_TOGETHER = (
    *(f"checks/{family}/" for family in ("data", "gradients", "loss", "memory", "mode", "results")),
    "checks/test_conditions.py",
    "second_set/",
    "checking/test_shortening.py",
    "checking/test_traces.py",
    "command/test_saved_configs.py",
    "profiling/test_blame.py",
)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.nodeid.removeprefix("tests/").startswith(_SLOW_TOGETHER):
            item.add_marker(pytest.mark.slow)


def pytest_collection_finish():
    # Otherwise each full collection walks all that torch and the tests have imported.
    gc.freeze()


@pytest.fixture(autouse=True, scope="session")
def quick_new_processes():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(Path(__file__).with_name("startup")), prepend=os.pathsep)
        # Kernels, ranks and trials would each start a thread per core, and wait for one another.
        patch.setenv("OMP_NUM_THREADS", "1")
        yield


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Runs each test in its own folder, with no seed in force and torch's default flags."""
    monkeypatch.chdir(tmp_path)
    environment = dict(os.environ)
    for name in ("PL_GLOBAL_SEED", "PL_SEED_WORKERS", "CUBLAS_WORKSPACE_CONFIG"):
        os.environ.pop(name, None)
    # Lightning's launchers take this in place of a port that the system picks.
    os.environ["STANDALONE_PORT"] = str(free_port())
    torch.set_num_threads(1)
    # Repeatable, and too large to be taken for a seed that a user chose.
    torch.manual_seed(2**40)
    np.random.seed(0)
    random.seed(0)
    yield
    os.environ.clear()
    os.environ.update(environment)
    torch.use_deterministic_algorithms(False)
    torch.backends.cudnn.benchmark = False


@pytest.fixture(autouse=True)
def chosen_accelerator(request, monkeypatch):
    if request.node.get_closest_marker("on_cpu"):
        monkeypatch.setattr(helpers, "ACCELERATOR", "cpu")
    elif helpers.ACCELERATOR == "cuda":
        # Otherwise two runs of a convolution differ even without a callback.
        monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)


@pytest.fixture
def fresh_compiler():
    """Code compiled by an earlier test would be reused, or count towards torch's limit."""
    torch.compiler.reset()
    yield
    torch.compiler.reset()


@pytest.fixture(autouse=True)
def patient_rehearsals(monkeypatch):
    """On a busy machine, the fork that reads a few samples may miss its deadline."""
    monkeypatch.setattr("lit_guide.callbacks.checks.data.rehearsal._MOST_SECONDS", 30)
