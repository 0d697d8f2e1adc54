"""Under DDP, each rank ends with the weights and random state that it has without the guard."""

import json
from pathlib import Path

import pytest

from tests.helpers import run_python

pytestmark = pytest.mark.slow

SCRIPT = """
import json, random
from pathlib import Path
import lightning.pytorch as pl
import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader
from lit_guide.callbacks import Guard
from tests.checks.jobs import Job, run_job
from tests.exact.jobs import Augmented

class Automatic(Job):
    def __init__(self):
        super().__init__()
        self.net.insert(1, nn.BatchNorm1d(8))

    def setup(self, stage):
        pl.seed_everything(self.global_rank, verbose=False)

    def train_dataloader(self):
        return DataLoader(Augmented(64), batch_size=8, shuffle=True)

class Manual(Automatic):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(self.loss(batch))
        self.optimizers().step()

class Draws(pl.Callback):
    def on_train_end(self, trainer, module):
        if trainer.global_rank == 1:
            random.random()

class Outcome(pl.Callback):
    def __init__(self, name):
        self.name = name

    def teardown(self, trainer, module, stage):
        outcome = {name: value.tolist() for name, value in module.state_dict().items()}
        outcome["draws"] = [torch.rand(()).item(), np.random.rand(), random.random()]
        guards = [callback for callback in trainer.callbacks if isinstance(callback, Guard)]
        outcome["alarms"] = [f.rule for g in guards for f in g.findings if f.severity != "hint"]
        outcome["failed"] = [rule for guard in guards for rule in guard.failed_checks]
        Path(f"{self.name}{trainer.global_rank}.json").write_text(json.dumps(outcome))

runs = [(job, kind) for job in (Automatic, Manual) for kind in (pl.Callback, Guard)]
for job, kind in [*runs, (Automatic, Draws)]:
    run_job(job, kind(), Outcome(job.__name__ + kind.__name__), devices=2, strategy="ddp_fork")
"""


def test_every_rank_trains_bit_for_bit():
    done = run_python("-c", SCRIPT)
    assert done.returncode == 0, done.stderr

    def outcomes(name):
        return [json.loads(Path(f"{name}{rank}.json").read_text()) for rank in (0, 1)]

    assert outcomes("AutomaticGuard") == outcomes("AutomaticCallback")
    assert outcomes("ManualGuard") == outcomes("ManualCallback")
    # The control: one draw on one rank shows.
    pairs = zip(outcomes("AutomaticDraws"), outcomes("AutomaticCallback"), strict=True)
    assert [ours == plain for ours, plain in pairs] == [True, False]
