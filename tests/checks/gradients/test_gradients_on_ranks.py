"""The gradient and memory rules on two real processes."""

import json

import pytest

from tests.helpers import run_python

SCRIPT = """
import json, math, pathlib, sys
import lightning.pytorch as pl, torch
from lightning.pytorch.strategies import DDPStrategy
from lit_guide.callbacks import Guard
from tests.checks.jobs import Job, run_job

class Stale(Job):
    def optimizer_zero_grad(self, *_):
        pass

class ZeroesInPlace(Job):
    def optimizer_zero_grad(self, epoch, batch_idx, optimizer):
        optimizer.zero_grad(set_to_none=False)

class BadOnOneRank(Job):
    def training_step(self, batch, batch_idx):
        return self.loss(batch) * (math.nan if (self.global_rank, batch_idx) == (1, 2) else 1)

class ThreeMistakes(Job):
    def __init__(self):
        super().__init__()
        self.projection, self.losses = torch.randn(4, 4), []

    def training_step(self, batch, batch_idx):
        self.losses.append(self.loss((batch[0] @ self.projection, batch[1])))
        return self.losses[-1]

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 12)]

class Write(pl.Callback):
    def teardown(self, trainer, pl_module, stage):
        if trainer.is_global_zero:
            rules = [f.rule for f in trainer.callbacks[0].findings if f.severity != "hint"]
            path = pathlib.Path(sys.argv[1], type(pl_module).__name__)
            path.write_text(json.dumps(rules + trainer.callbacks[0].failed_checks))

RULES = ["stale-gradients", "non-finite", "no-gradient", "missing-from-optimizer"]
RULES += ["weights-not-updating", "scheduler-mismatch", "retained-graph", "stray-tensor"]
for job in (Stale, ZeroesInPlace, BadOnOneRank, ThreeMistakes):
    strategy = DDPStrategy(start_method="fork", gradient_as_bucket_view=True)
    guard = Guard(raise_on=None, select=RULES)
    run_job(job, guard, Write(), devices=2, strategy=strategy)
"""


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    (folder / "jobs.py").write_text(SCRIPT)
    done = run_python(folder / "jobs.py", folder)
    assert done.returncode == 0, done.stderr
    return lambda job: json.loads((folder / job).read_text())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("job", "rules"),
    [("Stale", ["stale-gradients"]), ("ZeroesInPlace", []), ("BadOnOneRank", ["non-finite"])],
)
def test_gradients_in_bucket_views_are_judged_as_on_one_process(found, job, rules):
    assert found(job) == rules


@pytest.mark.slow
def test_schedules_and_attributes_are_judged_as_on_one_process(found):
    assert sorted(found("ThreeMistakes")) == [
        "retained-graph",
        "scheduler-mismatch",
        "stray-tensor",
    ]
