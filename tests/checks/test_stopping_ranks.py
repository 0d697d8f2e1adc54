"""Under DDP, all ranks stop together, and no failure on one of them hangs the run."""

import json
import re
from pathlib import Path

import pytest

from tests.helpers import run_python

pytestmark = pytest.mark.slow

SCRIPT = """
import json
from pathlib import Path
import lightning.pytorch as pl
import torch
from lit_guide.callbacks import Guard, GuardError
from lit_guide.callbacks.checks.results.ranks_out_of_sync import RanksOutOfSync
from tests.checks.jobs import Job, run_job
from tests.helpers import weights

class Outcome(pl.Callback):
    def __init__(self, guard):
        self.guard = guard

    def write(self, module, stopped_by):
        is_finite = bool(weights(module).isfinite().all())
        outcome = [stopped_by, module.global_step, is_finite, self.guard.failed_checks]
        Path(f"{type(module).__name__}{module.global_rank}.json").write_text(json.dumps(outcome))

    def teardown(self, trainer, module, stage):
        self.write(module, None)

    def setup(self, trainer, module, stage):
        # Lightning calls on_exception only in the parent of forked ranks.
        def run(loop=trainer.fit_loop.run):
            try:
                loop()
            except GuardError as error:
                self.write(module, error.finding.rule)
                # The launcher ends the other rank as soon as one has failed.
                trainer.strategy.barrier()
                raise

        trainer.fit_loop.run = run

class PoisonedOnOneRank(Job):
    def on_before_optimizer_step(self, optimizer):
        if self.global_rank == 1 and self.global_step == 6:
            self.net[0].weight.grad.fill_(torch.nan)

class PoisonedInAManualStep(Job):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(self.loss(batch))
        # No probe follows this step, so the ranks have no meeting there.
        if self.global_rank == 1 and self.global_step == 6:
            self.net[0].weight.grad.fill_(torch.nan)
        self.optimizers().step()
        self.log("norm", self.net[0].weight.grad.norm())

class DropoutOnOneRank(Job):
    def on_validation_start(self):
        self.train(self.global_rank == 1 and self.current_epoch == 1)

class BrokenCheckOnOneRank(Job):
    def prepare_data(self):
        RanksOutOfSync.share = lambda check: 1 / 0

for job in (PoisonedOnOneRank, PoisonedInAManualStep, DropoutOnOneRank, BrokenCheckOnOneRank):
    guard = Guard(raise_on="warning")
    try:
        run_job(job, guard, Outcome(guard), devices=2, strategy="ddp_fork")
    except torch.multiprocessing.ProcessRaisedException:
        pass
"""

VOTES = """
import lightning.pytorch as pl
import torch
from lit_guide.callbacks import Guard
from tests.checks.jobs import Job, run_job

class Counts(Job):
    def on_train_start(self):
        self.steps, reduce = set(), torch.distributed.all_reduce

        def counted(*args, **kwargs):
            if self.trainer.training:
                self.steps.add(self.global_step)
            return reduce(*args, **kwargs)

        torch.distributed.all_reduce = counted

    def on_train_end(self):
        if self.global_rank == 0:
            print("steps", len(self.steps))

class StepsRarely(Job):
    # Its steps fall between probes. Rank 1 stops clearing its gradients after a while.
    def optimizer_step(self, epoch, batch_idx, optimizer, closure):
        if batch_idx != 2:
            return closure()
        optimizer.step(closure=closure)
        if self.global_rank == 0 or epoch < 10:
            optimizer.zero_grad()

    def optimizer_zero_grad(self, *_):
        pass

class StepsRarelyByHand(StepsRarely):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        closure = lambda: self.manual_backward(self.loss(batch))
        self.optimizer_step(self.current_epoch, batch_idx, self.optimizers(), closure)

class Overdue(pl.Callback):
    def on_train_batch_start(self, trainer, *_):
        assert not trainer.callbacks[0]._watch.run.unannounced, "an error had to wait"

options = {"devices": 2, "strategy": "ddp_fork", "max_epochs": 50, "limit_val_batches": 0}
for ignore in ([], ["non-finite"]):
    run_job(Counts, Guard(ignore=ignore), **options)
for job in (StepsRarely, StepsRarelyByHand):
    try:
        run_job(job, Guard(select=["stale-gradients"]), Overdue(), **options)
    except torch.multiprocessing.ProcessRaisedException as error:
        print("stopped", "error[stale-gradients]" in str(error))
"""


def test_ranks_vote_between_probes_only_while_a_rule_may_stop_them():
    done = run_python("-c", VOTES)
    assert done.returncode == 0, done.stderr
    with_non_finite, without = map(int, re.findall(r"steps (\d+)", done.stdout))
    assert with_non_finite >= 200 > 3 * without > 0
    assert re.findall(r"stopped (\w+)", done.stdout) == ["True", "True"]


def test_what_happens_on_one_rank_ends_both_alike():
    done = run_python("-c", SCRIPT)
    assert done.returncode == 0, done.stderr

    def outcomes(job):
        return [json.loads(Path(f"{job}{rank}.json").read_text()) for rank in (0, 1)]

    assert outcomes("PoisonedOnOneRank") == [["non-finite", 6, True, []]] * 2
    assert outcomes("PoisonedInAManualStep") == [["non-finite", 7, True, []]] * 2
    assert outcomes("DropoutOnOneRank") == [["train-mode-in-eval", 8, True, []]] * 2
    assert outcomes("BrokenCheckOnOneRank") == [
        [None, 12, True, ["ranks-out-of-sync"]],
        [None, 12, True, []],
    ]
