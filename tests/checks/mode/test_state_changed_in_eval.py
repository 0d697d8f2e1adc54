"""The rule state-changed-in-eval: each fault beside its sound twin, and what must stay quiet."""

import copy
import pickle
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from torch import nn
from torchmetrics import MeanMetric

from lit_guide.callbacks import Guard
from tests.callbacks.jobs import at
from tests.checks.jobs import Job, assert_named, assert_sound, run_job
from tests.checks.mode.pieces import ScoresByHand, around, with_callbacks
from tests.helpers import run_python

RULE = "state-changed-in-eval"


class Centers(nn.Module):
    def __init__(self, faulty, how="in place"):
        super().__init__()
        self.faulty, self.how = faulty, how
        self.register_buffer("center", torch.zeros(8))

    def forward(self, inputs):
        if self.training or self.faulty:
            center = self.center.lerp(inputs.detach().float().mean(0), 0.1)
            if self.how == "in place":
                self.center.data.copy_(center)
            else:
                self.center = center
        return inputs - self.center


@pytest.mark.parametrize("how", ["in place", "assigned"])
@pytest.mark.parametrize("kind", [Job, ScoresByHand])
def test_a_buffer_that_updates_in_any_mode(kind, how):
    def build(faulty):
        return lambda: kind(around(nn.Sequential(Centers(faulty, how))))

    assert_named(RULE, build(True), where="net.1.0.center")
    assert_sound(build(False))


def test_a_counter_that_drives_a_schedule():
    class Anneals(Job):
        def __init__(self):
            super().__init__()
            self.register_buffer("calls", torch.tensor(0))

        def forward(self, inputs):
            self.calls += 1
            return self.net(inputs) * min(1.0, self.calls.item() / 50)

    assert_named(RULE, Anneals, where="calls")


def test_a_single_test_run_is_enough():
    class Tested(Job):
        test_step = Job.validation_step

        def run(self, trainer):
            trainer.test(self, self.val_dataloader(), verbose=False)

    assert_named(RULE, lambda: Tested(around(Centers(True))), where="testing")


def test_batch_norm_in_train_mode():
    def build():
        job = Job(around(nn.BatchNorm1d(8)))
        return with_callbacks(job, at("on_validation_start", lambda module: module.train()))

    assert_named(RULE, build, where="running_mean")


def test_a_callback_that_edits_weights_late():
    def shrink(module):
        if module.current_epoch == 2:
            module.net[0].weight.data.mul_(0.99)

    found = assert_named(RULE, lambda: with_callbacks(Job(), at("on_validation_batch_end", shrink)))
    assert (found.where, found.step) == ("net.0.weight", 24)
    assert_sound(lambda: with_callbacks(Job(), at("on_train_epoch_end", shrink)))


class Adapts(Job):
    def __init__(self, restores):
        super().__init__()
        self.restores = restores

    def validation_step(self, batch, batch_idx):
        with torch.enable_grad():
            gradient = torch.autograd.grad(self.loss(batch), self.net[0].weight)[0]
        self.net[0].weight -= 0.01 * gradient
        super().validation_step(batch, batch_idx)
        if self.restores:
            self.net[0].weight += 0.01 * gradient


def test_learning_from_the_validation_data():
    assert_named(RULE, lambda: Adapts(restores=False), where="net.0.weight")
    assert_sound(lambda: Adapts(restores=True))


class Swaps(pl.Callback):
    def __init__(self, start, end):
        self.average = None
        setattr(self, start, self.swap)
        if end:
            setattr(self, end, self.swap)

    def on_fit_start(self, trainer, module):
        self.average = [weight.detach().clone() for weight in module.parameters()]

    def swap(self, trainer, module, *args):
        for weight, other in zip(module.parameters(), self.average, strict=True):
            kept = weight.detach().clone()
            weight.data.copy_(other)
            other.copy_(kept)


def test_averaged_weights_that_are_never_swapped_back():
    assert_named(RULE, lambda: with_callbacks(Job(), Swaps("on_validation_start", None)))


def test_a_backup_that_shares_the_weights_memory_restores_nothing():
    class Loads(pl.Callback):
        def __init__(self, keep):
            self.keep = keep

        def on_fit_start(self, trainer, module):
            self.average = copy.deepcopy(module.state_dict())

        def on_validation_start(self, trainer, module):
            self.backup = self.keep(module.state_dict())
            module.load_state_dict(self.average)

        def on_validation_end(self, trainer, module):
            module.load_state_dict(self.backup)

    assert_named(RULE, lambda: with_callbacks(Job(), Loads(dict)), where="net.0.weight")
    assert_sound(lambda: with_callbacks(Job(), Loads(copy.deepcopy)))


class PicklesItsTrainer(Job):
    def on_train_start(self):
        loop = pickle.loads(pickle.dumps(self.trainer.fit_loop.epoch_loop.val_loop))
        self.copy_is_unwrapped = loop.on_run_start.__self__ is loop


def test_the_validation_loop_can_be_pickled_in_a_run_and_is_unwrapped_after_it():
    job, _ = run_job(PicklesItsTrainer, Guard(), Guard(), max_epochs=1)
    assert job.copy_is_unwrapped
    assert "on_run_start" not in vars(job.trainer.fit_loop.epoch_loop.val_loop)


@pytest.mark.parametrize("is_ahead", [False, True])
@pytest.mark.parametrize(
    "hooks", [("start", "end"), ("start", "epoch_end"), ("batch_start", "batch_end")]
)
def test_averaged_weights_swapped_in_and_back_stay_quiet(hooks, is_ahead):
    class Ordered(Job):
        def run(self, trainer):
            swaps = Swaps(*(f"on_validation_{hook}" for hook in hooks))
            trainer.callbacks.insert(0 if is_ahead else len(trainer.callbacks), swaps)
            trainer.fit(self)

    assert_sound(Ordered)


class KeepsScore(Job):
    def __init__(self):
        super().__init__()
        self.mean = MeanMetric()
        self.mean.persistent(True)
        for name in ("total", "seen", "lowest"):
            self.register_buffer(name, torch.zeros(()))

    def loss(self, batch):
        loss = super().loss(batch)
        self.total += loss.detach()
        self.seen = self.seen + 1
        self.log("running", self.total / self.seen)
        return loss

    def validation_step(self, batch, batch_idx):
        self.mean.update(self.loss(batch))

    def on_validation_epoch_end(self):
        self.lowest = torch.minimum(self.lowest, -self.mean.compute())
        self.mean.reset()


class Caches(Job):
    """Has a table that grows, and one that is filled as each validation begins."""

    def __init__(self):
        super().__init__()
        self.register_buffer("table", torch.zeros(1, 4))
        self.register_buffer("folded", torch.zeros(4))

    def validation_step(self, batch, batch_idx):
        self.table = torch.zeros(len(self.table) + 1, 4, device=self.device)
        if batch_idx == 0:
            self.folded.copy_(self.net[0].weight.mean(0))
        self.log("val_loss", self(batch[0] + self.table[0] + self.folded).mean())


def recalibrates():
    def update(module):
        torch.optim.swa_utils.update_bn(module.train_dataloader(), module, module.device)

    return with_callbacks(Job(around(nn.BatchNorm1d(8))), at("on_train_epoch_end", update))


def lazy():
    return Job(nn.Sequential(nn.LazyLinear(8), nn.LazyBatchNorm1d(), nn.Linear(8, 3)))


@pytest.mark.parametrize("build", [KeepsScore, Caches, recalibrates, lazy])
def test_metric_state_caches_and_recalibration_stay_quiet(build):
    assert RULE not in {finding.rule for finding in assert_sound(build)}


class Constrained(nn.Linear):
    def __init__(self, constrain):
        super().__init__(8, 8)
        self.constrain = constrain

    def forward(self, inputs):
        self.constrain(self.weight)
        return super().forward(inputs)


CONSTRAINTS = {
    "mask": lambda weight: weight.data.mul_(torch.ones(8, 8, device=weight.device).tril()),
    "clamp": lambda weight: weight.data.clamp_(-0.01, 0.01),
    "norm": lambda weight: setattr(weight, "data", nn.functional.normalize(weight.data)),
}


@pytest.mark.parametrize("kind", CONSTRAINTS)
def test_weights_that_every_forward_pass_constrains_stay_quiet(kind):
    class Validated(Job):
        def run(self, trainer):
            trainer.validate(self, verbose=False)
            trainer.fit(self)

    assert_sound(lambda: Validated(around(Constrained(CONSTRAINTS[kind]))), max_epochs=2)


class Constrains(pl.Callback):
    def __init__(self, constrain):
        self.constrain = constrain

    def on_validation_start(self, trainer, module, *_):
        self.constrain(module)

    on_train_batch_start = on_validation_start


@pytest.mark.parametrize(
    ("kind", "options", "may_hint"),
    [
        ("mask", {}, False),
        ("norm", {}, False),
        ("mask", {"max_steps": 17}, False),
        ("mask", {"limit_train_batches": 1}, True),
        ("mask", {"accumulate_grad_batches": 8}, True),
    ],
)
def test_a_callback_that_constrains_weights_before_steps_and_validations_is_quiet(
    kind, options, may_hint
):
    def build():
        callback = Constrains(lambda module: CONSTRAINTS[kind](module.net[1].weight))
        return with_callbacks(Job(around(nn.Linear(8, 8))), callback)

    hints = assert_sound(build, **options)
    assert may_hint or RULE not in [hint.rule for hint in hints]


@pytest.mark.parametrize("limit", [0.05, 0.3])
def test_a_clamp_that_moves_only_some_weights_in_a_step_is_quiet(limit):
    def clamp(module):
        for weight in module.parameters():
            weight.data.clamp_(-limit, limit)

    assert_sound(lambda: with_callbacks(Job(), Constrains(clamp)), max_epochs=6)


def test_a_swap_gets_a_hint_if_every_step_is_followed_by_a_validation():
    def swaps():
        return with_callbacks(Job(), Swaps("on_validation_start", None))

    assert_named(RULE, swaps, severity="hint", limit_train_batches=1, num_sanity_val_steps=0)
    assert_named(RULE, swaps, limit_train_batches=2, num_sanity_val_steps=0)


def test_a_decay_by_hand_does_not_hide_a_swap():
    class Decays(pl.Callback):
        def on_train_batch_end(self, trainer, module, *_):
            for weight in module.parameters():
                weight.data.mul_(0.999)

    def build(end):
        return lambda: with_callbacks(Job(), Swaps("on_validation_start", end), Decays())

    assert_named(RULE, build(None))
    assert_sound(build("on_validation_end"))


def test_weights_that_every_forward_pass_moves_further_are_named():
    decays = Constrained(lambda weight: weight.data.mul_(0.99))
    assert_named(RULE, lambda: Job(around(decays)), where="net.1.weight")


def test_a_constraint_that_only_evaluation_applies_is_named():
    class Clamps(Job):
        def validation_step(self, batch, batch_idx):
            self.net[0].weight.data.clamp_(-0.1, 0.1)

    assert_named(RULE, Clamps, where="net.0.weight")


TWO_RANKS = """
from torch import nn

from lit_guide.callbacks import Guard
from tests.checks.jobs import Job, run_job
from tests.checks.mode.pieces import around
from tests.checks.mode.test_state_changed_in_eval import RULE, Centers


class Prints(Job):
    def teardown(self, stage):
        if self.global_rank == 0:
            print("found", [finding.where for finding in guard.findings], flush=True)


two_ranks = {"devices": 2, "strategy": "ddp_fork"}
for faulty, sanity_steps in ((False, 0), (False, 2), (True, 0)):
    guard = Guard(select=RULE)
    net = around(nn.BatchNorm1d(8), Centers(faulty))
    run_job(lambda: Prints(net), guard, num_sanity_val_steps=sanity_steps, **two_ranks)
"""


@pytest.mark.slow
def test_the_buffers_that_ddp_copies_between_ranks_are_no_change():
    Path("ranks.py").write_text(TWO_RANKS)
    done = run_python("ranks.py")
    found = [line for line in done.stdout.splitlines() if line.startswith("found")]
    assert found == ["found []", "found []", "found ['net.2.center']"], done.stderr
