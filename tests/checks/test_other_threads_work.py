"""What other threads run or train is not taken for the job's own."""

import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import nn
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks
from torch.optim.optimizer import _global_optimizer_pre_hooks
from torch.utils.checkpoint import checkpoint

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
            checkpoint(network, torch.ones(5, 4), use_reentrant=False).square().mean().backward()
            optimizer.step()

        self.learn = learn

    def loss(self, batch):
        on_another_thread(self.learn)
        return super().loss(batch)


def test_another_threads_network_and_optimizer_draw_no_finding():
    assert findings_of(BesideALearner) == []


def test_another_threads_nan_does_not_stop_the_job():
    weight = nn.Parameter(torch.ones(2))
    weight.grad = torch.full((2,), np.nan)

    def build():
        job = BesideALearner()
        job.learn = torch.optim.SGD([weight], lr=0.01).step
        return job

    assert findings_of(build) == []


def step_in_the_backward_pass(weight):
    optimizer = torch.optim.SGD([weight], lr=0.01)

    def step(_):
        optimizer.step()
        optimizer.zero_grad()

    weight.register_post_accumulate_grad_hook(step)


def test_nor_does_a_nan_that_it_applies_from_a_gradient_hook():
    weight = nn.Parameter(torch.ones(2))
    step_in_the_backward_pass(weight)

    def build():
        job = BesideALearner()
        job.learn = lambda: (weight.sum() * np.nan).backward()
        return job

    assert findings_of(build) == []
    assert weight.isnan().all()


def test_the_jobs_gradient_hooks_are_watched_on_any_thread():
    """As on a GPU, where the backward pass has threads of its own."""

    class StepsInHooks(Job):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False
            for weight in self.parameters():
                step_in_the_backward_pass(weight)

        def configure_optimizers(self):
            return None

        def training_step(self, batch, batch_idx):
            on_another_thread((self.loss(batch) * (np.nan if batch_idx == 6 else 1)).backward)

    assert "is about to reach" in assert_named("non-finite", StepsInHooks).message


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
    tables, before = [], list(_global_optimizer_pre_hooks)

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
    assert list(_global_optimizer_pre_hooks) == before


def test_a_side_pass_leaves_another_threads_hooks_to_it():
    job, seen = Job(), []
    before = {*_global_forward_hooks, *_global_forward_pre_hooks}
    with ThreadPoolExecutor(1) as other:
        handlers = (lambda *_: seen.append(1), lambda *_: None)
        hooks = other.submit(ModuleHooks, *handlers, only_this_thread=True).result()
        hooks.switch_on()
        with side_pass(job, Reach([job], job)):
            job(torch.ones(2, 4))
            other.submit(nn.Tanh(), torch.ones(2)).result()
            hooks.remove()
    assert seen == [1]
    assert {*_global_forward_hooks, *_global_forward_pre_hooks} == before


def test_a_side_pass_hides_warnings_and_keeps_filters_that_a_thread_adds():
    job = Job()
    with warnings.catch_warnings(record=True) as shown:
        warnings.simplefilter("always")
        with side_pass(job, Reach([job], job)):
            warnings.warn("from the pass", stacklevel=1)
            on_another_thread(lambda: warnings.filterwarnings("ignore", "unwanted"))
        for text in ("unwanted", "wanted"):
            warnings.warn(text, stacklevel=1)
    assert [str(warning.message) for warning in shown] == ["wanted"]
