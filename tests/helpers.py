"""Tiny models, data and Trainers for the tests."""

import os
import subprocess
import sys
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

REPOSITORY = Path(__file__).parent.parent

# "cuda" moves every job of one process to a GPU.
ACCELERATOR = os.environ.get("TEST_ACCELERATOR", "cpu")

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
needs_mps = pytest.mark.skipif(not torch.backends.mps.is_available(), reason="needs an MPS device")


def blobs(size=40, features=4, classes=3, seed=0):
    """A classification dataset that a linear layer can learn."""
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(classes, (size,), generator=generator)
    inputs = torch.randn(size, features, generator=generator)
    return TensorDataset(inputs + 2 * nn.functional.one_hot(labels, features), labels)


def mlp(features=4, outputs=3, dropout=0.0, seed=0):
    """The same weights for the same seed, without touching the global generator."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return nn.Sequential(
            nn.Linear(features, 8), nn.Tanh(), nn.Dropout(dropout), nn.Linear(8, outputs)
        )


def quiet_trainer(namespace=pl, **options):
    """A real Trainer that writes and shows nothing unless the test asks for it."""
    has_ranks = options.get("devices", 1) != 1
    defaults = {
        "accelerator": "cpu" if has_ranks else ACCELERATOR,
        "devices": 1,
        "max_epochs": 1,
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    return namespace.Trainer(**{**defaults, **options})


def weights(module):
    """Every parameter and buffer, in one vector."""
    return torch.cat([value.detach().double().flatten() for value in module.state_dict().values()])


def process_environment():
    """Lets a process import these helpers, and keeps the Lightning that `make test-lowest` set."""
    path = os.pathsep.join(filter(None, [str(REPOSITORY), os.environ.get("PYTHONPATH")]))
    return {**os.environ, "PYTHONPATH": path}


def run_python(*arguments, timeout=240):
    """Runs Python in a real process, which can import these helpers."""
    environment = process_environment()
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=timeout, env=environment)
