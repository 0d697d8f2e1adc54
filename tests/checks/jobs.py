"""Plain Lightning jobs for the rules, and the two verdicts that their tests ask for."""

import random

import lightning.pytorch as pl
import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader

from lit_guide.callbacks import Guard
from tests.helpers import blobs, mlp, quiet_trainer, weights


class Job(pl.LightningModule):
    """A sound job of three epochs of eight steps, which brings its own data, callbacks and options.

    Subclasses add one mistake, or one unusual thing that is no mistake.
    """

    def __init__(self, net=None):
        super().__init__()
        self.net = mlp(dropout=0.2) if net is None else net

    def forward(self, inputs):
        return self.net(inputs)

    def loss(self, batch):
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("val_loss", self.loss(batch), batch_size=8, sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05)

    def train_dataloader(self):
        return DataLoader(blobs(64), batch_size=8, shuffle=True)

    def val_dataloader(self):
        return DataLoader(blobs(32, seed=1), batch_size=8)

    def trainer_options(self):
        """Arguments for the Trainer, `callbacks` among them."""
        return {}

    def run(self, trainer):
        trainer.fit(self)


def resumed(build, after_steps):
    """The job, going on from a checkpoint that an unguarded copy of it has saved."""

    def build_resumed():
        job = build()

        def run(trainer):
            first = quiet_trainer(max_epochs=-1, max_steps=after_steps)
            first.fit(build())
            first.save_checkpoint("stop.ckpt")
            trainer.fit(job, ckpt_path="stop.ckpt")

        job.run = run
        return job

    return build_resumed


def run_job(build, *guards, guards_last=False, **options):
    """Returns the trained job and the random state that it left."""
    pl.seed_everything(0, verbose=False)
    job = build()
    options = {"max_epochs": 3, **job.trainer_options(), **options}
    own = options.pop("callbacks", ())
    callbacks = [*own, *guards] if guards_last else [*guards, *own]
    saves = any(isinstance(callback, pl.callbacks.Checkpoint) for callback in callbacks)
    job.run(quiet_trainer(callbacks=callbacks, **{"enable_checkpointing": saves, **options}))
    on_gpu = torch.cuda.is_initialized() and torch.rand((), device="cuda").item()
    return job, (torch.rand(()).item(), np.random.rand(), random.random(), on_gpu)


def findings_of(build, **options):
    guard = Guard(raise_on=None)
    run_job(build, guard, **options)
    assert not guard.failed_checks
    return guard.findings


def guarded_runs(build, options):
    """With the guard ahead of the job's own callbacks and, if there are any, behind them."""
    for guards_last in (False, True):
        guard = Guard(raise_on=None)
        job, draws = run_job(build, guard, guards_last=guards_last, **options)
        assert not guard.failed_checks
        yield guard.findings, job, draws
        # Lightning always puts checkpoints last.
        own = {**job.trainer_options(), **options}.get("callbacks", ())
        if all(isinstance(callback, pl.callbacks.Checkpoint) for callback in own):
            return


def assert_named(rule, build, *, severity=None, where="", **options):
    """Returns the rule's one finding, which is no hint unless that is asked for."""
    levels = (severity,) if severity else ("error", "warning")
    findings = []
    for found, _, _ in guarded_runs(build, options):
        named = [f for f in found if f.rule == rule and f.severity in levels]
        assert len(named) == 1, "\n".join(map(str, found)) or "no findings"
        assert where in f"{named[0].where} {named[0].message}", str(named[0])
        findings += named
    return findings[0]


def assert_sound(build, **options):
    """No rule warns, and weights and random state are as without the guard. Returns the hints."""
    runs = list(guarded_runs(build, options))
    plain, plain_draws = run_job(build, **options)
    for found, guarded, guarded_draws in runs:
        alarms = [finding for finding in found if finding.severity != "hint"]
        assert not alarms, "\n".join(map(str, alarms))
        assert torch.equal(weights(guarded), weights(plain)), weights(guarded) - weights(plain)
        assert guarded_draws == plain_draws
    return runs[0][0]
