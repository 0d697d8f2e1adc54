"""What other threads run, train or draw is not taken for the job's own."""

import random
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks
from torch.optim.optimizer import _global_optimizer_pre_hooks

from lit_guide.callbacks import Guard
from lit_guide.callbacks._guard.reach import Reach
from lit_guide.callbacks._guard.side_pass import side_pass
from lit_guide.callbacks._support.module_hooks import ModuleHooks
from tests.checks.jobs import Job, assert_named, findings_of, run_job
from tests.helpers import mlp


def on_another_thread(work):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result()


class BesideALearner(Job):
    """In the middle of each batch, another thread trains a network of its own."""

    def __init__(self):
        super().__init__()
        network = mlp(dropout=0.2)
        optimizer = torch.optim.SGD(network.parameters(), lr=0.01)

        def learn():
            optimizer.zero_grad()
            network(torch.ones(5, 4)).square().mean().backward()
            optimizer.step()

        self.learn = learn

    def loss(self, batch):
        on_another_thread(self.learn)
        return super().loss(batch)


def test_another_threads_network_and_optimizer_draw_no_finding():
    assert findings_of(BesideALearner) == []


def test_the_jobs_optimizer_is_watched_on_any_thread():
    class StepsElsewhere(Job):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False

        def training_step(self, batch, batch_idx):
            optimizer = self.optimizers()
            optimizer.zero_grad()
            self.manual_backward(self.loss(batch) * (np.nan if self.global_step == 13 else 1))
            on_another_thread(optimizer.step)

    assert assert_named("non-finite", StepsElsewhere).step == 13


def test_a_guard_may_start_in_the_middle_of_another_threads_step():
    """As when a search runs its trials in threads."""
    tables = []

    class Trial(Job):
        def on_train_start(self):
            tables.append(list(_global_optimizer_pre_hooks))

    class Searches(Trial):
        def loss(self, batch):
            if self.training and self.global_step == 1:
                tables.append(on_another_thread(lambda: findings_of(Trial)))
            return super().loss(batch)

    guard = Guard()
    run_job(Searches, guard, max_epochs=1)

    outer, inner, inner_findings = tables
    # torch raises in a step if this table changes while it goes through it.
    assert outer == inner
    assert inner_findings == guard.findings == guard.failed_checks == []
    assert not _global_optimizer_pre_hooks


def test_a_side_pass_leaves_another_threads_hooks_to_it():
    job, seen = Job(), []
    with ThreadPoolExecutor(1) as other:
        hooks = other.submit(ModuleHooks, lambda *_: seen.append(1), lambda *_: None).result()
        hooks.switch_on()
        with side_pass(job, Reach([job], job)):
            job(torch.ones(2, 4))
            other.submit(nn.Tanh(), torch.ones(2)).result()
            hooks.remove()
    assert seen == [1]
    assert not _global_forward_hooks
    assert not _global_forward_pre_hooks


def seed_all():
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(0)


def draw():
    return random.random(), np.random.rand(), torch.rand(()).item()


def draws_around_a_side_pass(job, reader_draws):
    """What a reader thread draws during the pass, if it does, and then the next draws."""
    has_started, may_go = Event(), Event()

    def read():
        has_started.set()
        may_go.wait()
        return [draw()] if reader_draws else []

    seed_all()
    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit(read)
        has_started.wait()
        try:
            with side_pass(job, Reach([job], job)):
                job(torch.ones(2, 4))
                may_go.set()
                reading.result()
        finally:
            may_go.set()
    return [*reading.result(), draw()]


def test_a_reader_threads_draws_are_not_repeated_after_a_side_pass():
    job = Job().eval()
    seed_all()
    expected = [draw(), draw()]

    assert draws_around_a_side_pass(job, reader_draws=True) == expected


class Noisy(Job):
    def forward(self, inputs):
        return self.net(inputs) * np.random.rand() * random.random()


@pytest.mark.parametrize("build", [Job, Noisy])
def test_the_passes_own_draws_are_undone_beside_a_thread(build):
    job = build()
    seed_all()
    expected = [draw()]

    assert draws_around_a_side_pass(job, reader_draws=False) == expected
