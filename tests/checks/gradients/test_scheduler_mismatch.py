"""The rule scheduler-mismatch: each fault beside its sound twin, and what must stay quiet."""

from functools import partial

import lightning.pytorch as pl
import pytest
import torch
from torch.optim import lr_scheduler as lr
from torch.utils.data import DataLoader, IterableDataset

from lit_guide import ClassificationModule
from lit_guide.callbacks import Guard
from tests.checks.jobs import Job, assert_named, assert_sound, run_job
from tests.helpers import blobs, mlp, quiet_trainer

RULE = "scheduler-mismatch"


class Scheduled(Job):
    def __init__(self, build, interval="epoch", **config):
        super().__init__()
        self.build, self.config = build, {"interval": interval, **config}

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [{"scheduler": self.build(optimizer), **self.config}]


class Manual(Scheduled):
    """Updates at every `window`th batch, and advances at every `every`th."""

    def __init__(self, build, every, window=1):
        super().__init__(build)
        self.automatic_optimization = False
        self.every, self.window = every, window

    def training_step(self, batch, batch_idx):
        self.manual_backward(self.loss(batch))
        if (batch_idx + 1) % self.window == 0:
            self.optimizers().step()
            self.optimizers().zero_grad()
        if (batch_idx + 1) % self.every == 0:
            self.lr_schedulers().step()


def cosine(length):
    return partial(lr.CosineAnnealingLR, T_max=length)


def warm_then_cosine(optimizer):
    parts = [lr.LinearLR(optimizer, total_iters=4), lr.CosineAnnealingLR(optimizer, 20)]
    return lr.SequentialLR(optimizer, parts, [4])


def hugging_face_formula(step, *, num_warmup_steps, num_training_steps):
    return min(step / num_warmup_steps, 1 - step / num_training_steps)


IN_STEPS = {
    "one cycle": partial(lr.OneCycleLR, max_lr=0.1, total_steps=24),
    "cosine": cosine(24),
    "sequential": warm_then_cosine,
    "formula": partial(lr.LambdaLR, lr_lambda=lambda step: 1 - step / 24),
    "warm-up": partial(lr.LambdaLR, lr_lambda=lambda step: min(1, (step + 1) / 100)),
    "hugging face": partial(
        lr.LambdaLR,
        lr_lambda=partial(hugging_face_formula, num_warmup_steps=4, num_training_steps=24),
    ),
    "milestones": partial(lr.MultiStepLR, milestones=[12, 18]),
}
IN_EPOCHS = {
    "cosine": cosine(3),
    "drops": partial(lr.StepLR, step_size=1, gamma=0.5),
    "milestones": partial(lr.MultiStepLR, milestones=[1, 2]),
    "formula": partial(lr.LambdaLR, lr_lambda=lambda epoch: max(0, 1 - epoch / 3)),
}


@pytest.mark.parametrize("kind", IN_STEPS)
def test_a_schedule_sized_in_steps_must_advance_by_step(kind):
    assert_named(RULE, lambda: Scheduled(IN_STEPS[kind]), where="once an epoch")
    assert_sound(lambda: Scheduled(IN_STEPS[kind], "step"))


@pytest.mark.parametrize("kind", IN_EPOCHS)
def test_a_schedule_sized_in_epochs_must_advance_by_epoch(kind):
    assert_named(RULE, lambda: Scheduled(IN_EPOCHS[kind], "step"), where="every step")
    assert_sound(lambda: Scheduled(IN_EPOCHS[kind]))


@pytest.mark.parametrize(
    ("length", "window", "wrong", "right", "seen"),
    [
        (24, 1, 99, 1, "never"),
        (24, 1, 8, 1, "an epoch"),
        (3, 1, 1, 8, "step"),
        (6, 4, 1, 4, "batch"),
    ],
)
def test_the_pace_is_measured_under_manual_optimization(length, window, wrong, right, seen):
    assert_named(RULE, lambda: Manual(cosine(length), wrong, window), where=seen)
    assert_sound(lambda: Manual(cosine(length), right, window))


@pytest.mark.parametrize("is_kept", [True, False])
def test_a_scheduler_that_lightning_never_got_is_named(is_kept):
    class Forgets(Job):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            scheduler = lr.StepLR(optimizer, 1)
            self.extras = {"scheduler": scheduler if is_kept else None}
            return optimizer

    assert_named(RULE, Forgets, where="never")


def test_a_schedule_sized_in_batches_is_named_under_accumulation():
    build = partial(Scheduled, cosine(24), "step")
    assert_named(RULE, build, where="24 batches", accumulate_grad_batches=2)


@pytest.mark.parametrize(
    ("intervals", "place"), [(("epoch", "step"), "1 of 2"), (("step", "epoch"), "2 of 2")]
)
def test_of_two_schedulers_of_one_class_the_wrong_one_is_named(intervals, place):
    class Twins(Job):
        def __init__(self, intervals):
            super().__init__()
            self.intervals = intervals

        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            configs = [{"scheduler": cosine(24)(optimizer), "interval": i} for i in self.intervals]
            return [optimizer], configs

    assert_named(RULE, lambda: Twins(intervals), where=f"CosineAnnealingLR (scheduler {place})")
    assert_sound(lambda: Twins(("step", "step")))
    both = assert_named(RULE, lambda: Twins(("epoch", "epoch")), where="(scheduler 1 of 2)")
    assert "The same mistake affects CosineAnnealingLR (scheduler 2 of 2)." in both.message
    guard = Guard(ignore=[f"{RULE}:CosineAnnealingLR"])
    run_job(lambda: Twins(intervals), guard)
    assert RULE not in [finding.rule for finding in guard.findings]


def test_a_callback_that_steps_as_well_as_lightning_is_named():
    class EachEpoch(pl.Callback):
        def on_train_epoch_end(self, trainer, module):
            module.lr_schedulers().step()

    class Late(pl.Callback):
        def on_train_batch_end(self, trainer, module, *_):
            if trainer.current_epoch == 2:
                module.lr_schedulers().step()

    assert_named(RULE, lambda: Scheduled(cosine(3)), where="twice", callbacks=[EachEpoch()])
    assert_named(RULE, lambda: Scheduled(cosine(24), "step"), where="twice", callbacks=[Late()])


class StopsEarly(pl.Callback):
    def on_validation_end(self, trainer, module):
        trainer.should_stop = trainer.current_epoch == 1


QUIET = {
    "plateau": (lambda: Scheduled(lr.ReduceLROnPlateau, monitor="val_loss"), {}),
    "restarts": (lambda: Scheduled(partial(lr.CosineAnnealingWarmRestarts, T_0=3), "step"), {}),
    "fewer epochs": (lambda: Scheduled(cosine(100)), {}),
    "fewer steps": (lambda: Scheduled(cosine(3)), {"max_steps": 6}),
    "fewer batches": (lambda: Scheduled(cosine(24), "step"), {"limit_train_batches": 2}),
    "as many steps as planned epochs": (
        lambda: Scheduled(cosine(24)),
        {"max_epochs": 24, "max_steps": 24},
    ),
    "a cycle in epochs, cut off": (
        lambda: Scheduled(partial(lr.OneCycleLR, max_lr=0.1, total_steps=50)),
        {"max_epochs": 50, "max_steps": 16},
    ),
    "a round limit": (lambda: Scheduled(cosine(10)), {"max_epochs": 2, "limit_train_batches": 5}),
    "a drop at the limit": (
        lambda: Scheduled(partial(lr.StepLR, step_size=7)),
        {"limit_train_batches": 7},
    ),
    "half of an accumulating run": (
        lambda: Scheduled(cosine(12), "step"),
        {"accumulate_grad_batches": 2, "limit_train_batches": 0.5},
    ),
    "stopped before it is due": (
        lambda: Manual(cosine(3), every=99),
        {"max_epochs": 9, "callbacks": [StopsEarly()]},
    ),
    "windows that change": (
        lambda: Scheduled(cosine(24), "step"),
        {"callbacks": [pl.callbacks.GradientAccumulationScheduler({0: 4, 2: 1})]},
    ),
    "fast_dev_run": (lambda: Scheduled(cosine(8)), {"fast_dev_run": 8}),
    "frequency": (lambda: Scheduled(cosine(3), "step", frequency=8), {}),
    "not yet due": (lambda: Scheduled(cosine(3), frequency=5), {}),
    "accumulation": (lambda: Scheduled(cosine(12), "step"), {"accumulate_grad_batches": 2}),
}


@pytest.mark.parametrize("kind", QUIET)
def test_plateaus_restarts_and_shortened_runs_are_quiet(kind):
    build, options = QUIET[kind]
    assert_sound(build, **options)


@pytest.mark.parametrize(
    "scheduler", [None, lr.ReduceLROnPlateau, cosine(3), partial(lr.OneCycleLR, max_lr=0.1)]
)
def test_the_bases_with_their_warm_up_draw_no_finding(scheduler):
    guard = Guard(select=[RULE, "retained-graph", "stray-tensor", "mutable-default"])
    module = ClassificationModule(
        mlp(), 3, optimizer=torch.optim.Adam, scheduler=scheduler, warmup_steps=12
    )
    loader = DataLoader(blobs(64), batch_size=8)
    quiet_trainer(callbacks=[guard], max_epochs=3).fit(module, loader, loader)
    assert not guard.findings


def test_a_frequency_beyond_the_epoch_is_told_to_be_lowered():
    finding = assert_named(RULE, lambda: Scheduled(cosine(2), "step", frequency=10))
    assert "frequency of 10" in finding.fix
    assert "8 batches" in finding.fix


def test_a_frequency_that_misses_every_update_is_told_to_be_changed():
    build = partial(Scheduled, cosine(2), "step", frequency=5)
    finding = assert_named(RULE, build, accumulate_grad_batches=2, max_epochs=6)
    assert "change its frequency of 5" in finding.fix


class Streamed(Scheduled):
    def train_dataloader(self):
        class Stream(IterableDataset):
            def __iter__(self):
                return iter(blobs(64))

        return DataLoader(Stream(), batch_size=8)


def test_a_frequency_beyond_a_streams_end_is_told_to_be_lowered():
    finding = assert_named(RULE, lambda: Streamed(cosine(2), "step", frequency=10))
    assert "lower its frequency of 10" in finding.fix
    assert "8 batches" in finding.fix


@pytest.mark.parametrize(
    ("job", "frequency", "window"), [(Scheduled, 2, 2), (Scheduled, 8, 3), (Streamed, 2, 1)]
)
def test_an_override_that_wastes_its_turns_is_blamed_and_not_the_frequency(job, frequency, window):
    turns = []

    class Wastes(job):
        def lr_scheduler_step(self, scheduler, metric):
            turns.append(self.global_step)

    build = partial(Wastes, cosine(2), "step", frequency=frequency)
    finding = assert_named(RULE, build, accumulate_grad_batches=window, max_epochs=6)
    assert turns
    assert "lr_scheduler_step" in finding.fix


def test_the_lost_schedulers_of_two_optimizers_are_both_named():
    class LosesBoth(Job):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False

        def training_step(self, batch, batch_idx):
            self.manual_backward(self.loss(batch))
            for optimizer in self.optimizers():
                optimizer.step()
                optimizer.zero_grad()

        def configure_optimizers(self):
            first, *rest = self.parameters()
            optimizers = [torch.optim.Adam(part) for part in ([first], rest)]
            for optimizer in optimizers:
                lr.StepLR(optimizer, 1)
            return optimizers

    finding = assert_named(RULE, LosesBoth, where="(optimizer 0)")
    assert "(optimizer 1)" in finding.message
