"""The short run: its length, its validations, and that being short causes no findings."""

import itertools
from datetime import timedelta

import lightning.pytorch as pl
import pytest
import pytorch_lightning
import torch
from lightning.pytorch.callbacks import EarlyStopping, LearningRateMonitor, ModelCheckpoint
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, IterableDataset

from lit_guide.callbacks import Guard
from tests.checking.jobs import Long, alarms, check, long_job_of
from tests.helpers import blobs, quiet_trainer

pytestmark = pytest.mark.usefixtures("stopped_clock")


@pytest.mark.parametrize("namespace", [pl, pytorch_lightning])
def test_a_long_run_becomes_three_short_epochs_that_keep_their_last_batch(namespace):
    job = long_job_of(namespace)()
    outcome = check(job, namespace=namespace, min_epochs=50, min_steps=10_000)
    assert job.seen == [(epoch, batch) for epoch in range(3) for batch in (*range(39), 499)]
    assert (outcome.steps, outcome.epochs, outcome.evaluations) == (120, 3, 3)
    assert str(outcome) == "Checked 120 steps, 3 epochs and 3 evaluations: no findings."


def test_the_script_sees_the_length_that_it_asked_for():
    class Reading(Long):
        def on_train_end(self):
            trainer = self.trainer
            self.plan = trainer.max_epochs, trainer.estimated_stepping_batches

    check(job := Reading())
    assert job.plan == (100, 50_000)


@pytest.mark.parametrize(
    "options",
    [
        {"check_val_every_n_epoch": 10},
        {"val_check_interval": 0.3},
        {"val_check_interval": 5000, "check_val_every_n_epoch": None},
        {"val_check_interval": timedelta(hours=1)},
        {"max_epochs": 1, "val_check_interval": 400},
        {"limit_train_batches": 0.5, "limit_val_batches": 3, "max_time": "00:12:00:00"},
        {"fast_dev_run": True},
    ],
)
def test_validation_runs_however_rarely_the_script_asks(options):
    stopper = EarlyStopping("val_loss", check_on_train_epoch_end=False)
    callbacks = [stopper, ModelCheckpoint(monitor="val_loss"), LearningRateMonitor()]
    outcome = check(Long(), callbacks=callbacks, **options)
    assert (outcome.evaluations, alarms(outcome)) == (3, [])
    assert 115 < outcome.steps <= 120


@pytest.mark.parametrize("options", [{"max_epochs": 1}, {"max_epochs": None, "max_steps": 300}])
def test_a_run_of_one_epoch_gets_no_second(options):
    outcome = check(Long(), **options)
    assert (outcome.steps, outcome.epochs, outcome.evaluations) == (118, 1, 1)


def test_a_very_short_run_names_the_rules_that_saw_too_little():
    outcome = check(Long(), max_steps=2)
    unsure = str(outcome).partition("Too little evidence for:")[2]
    assert str(outcome).startswith("Checked 2 steps, 1 epoch and 1 evaluation")
    assert "retained-graph" in unsure
    assert "non-finite" not in unsure


def test_slow_steps_make_for_shorter_epochs(stopped_clock):
    class Slow(Long):
        def on_train_batch_start(self, *_):
            stopped_clock.now += 5

    assert check(Slow()).steps == 3 * 9


@pytest.mark.parametrize(
    ("batches", "seconds", "expected"),
    [([100], [0.01], [100]), ([600], [0], [32]), ([50, 60, 70], [0, 1, 0.05], [50, 9, 32])],
)
def test_only_a_long_validation_is_cut(stopped_clock, batches, seconds, expected):
    class Timed(Long):
        def val_dataloader(self):
            return [DataLoader(blobs(2 * size, seed=size), batch_size=2) for size in batches]

        def on_validation_start(self):
            self.counts = [0] * len(batches)

        def validation_step(self, batch, batch_idx, dataloader_idx=0):
            stopped_clock.now += seconds[dataloader_idx]
            self.counts[dataloader_idx] += 1
            super().validation_step(batch, batch_idx)

        def on_validation_end(self):
            assert self.trainer.sanity_checking or self.counts == expected

    outcome = check(Timed())
    assert (outcome.evaluations, alarms(outcome)) == (3, [])


def test_tiny_epochs_are_repeated_until_there_are_steps_enough():
    job = Long()
    job.train_dataloader = lambda: DataLoader(blobs(32), batch_size=8, shuffle=True)
    outcome = check(job)
    assert (outcome.steps, outcome.epochs) == (24, 6)


def test_accumulation_windows_stay_whole_and_the_last_is_the_real_one():
    outcome = check(job := Long(), accumulate_grad_batches=64)
    first_epoch = [batch for epoch, batch in job.seen if epoch == 0]
    assert first_epoch == [*range(320), *range(448, 500)]
    assert (outcome.steps, alarms(outcome)) == (24, [])


class Endless(IterableDataset):
    def __iter__(self):
        generator = torch.Generator().manual_seed(0)
        for _ in itertools.count():
            inputs = torch.randn(4, generator=generator)
            yield inputs, inputs.argmax() % 3


@pytest.mark.parametrize(
    ("options", "epochs"),
    [({"max_epochs": None, "max_steps": 10**6, "val_check_interval": 1000}, 1), ({}, 3)],
)
def test_endless_streams_end(options, epochs):
    job = Long()
    job.train_dataloader = job.val_dataloader = lambda: DataLoader(Endless(), batch_size=8)
    outcome = check(job, num_sanity_val_steps=-1, **options)
    assert (outcome.epochs, outcome.evaluations) == (epochs, 3)
    assert alarms(outcome) == ["split-leak"]


def test_samples_that_the_script_drops_are_named_and_those_skipped_are_not():
    job = Long()
    job.val_dataloader = lambda: DataLoader(blobs(1001, seed=1), batch_size=8, drop_last=True)
    assert alarms(check(job)) == ["dropped-eval-samples"]


def scheduled(build, **config):
    class Scheduled(Long):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            return [optimizer], [{"scheduler": build(optimizer, self.trainer), **config}]

    return Scheduled()


def one_cycle(optimizer, trainer):
    return lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=trainer.estimated_stepping_batches)


def cosine(optimizer, trainer):
    return lr_scheduler.CosineAnnealingLR(optimizer, trainer.max_epochs)


@pytest.mark.parametrize(
    ("build", "config", "expected"),
    [
        (one_cycle, {"interval": "step"}, []),
        (one_cycle, {"interval": "epoch"}, ["scheduler-mismatch"]),
        (cosine, {"interval": "epoch"}, []),
        (cosine, {"interval": "step"}, ["scheduler-mismatch"]),
        (lambda o, _: lr_scheduler.StepLR(o, 1), {"interval": "step", "frequency": 45}, []),
        (lambda o, _: lr_scheduler.ReduceLROnPlateau(o), {"monitor": "val_loss"}, []),
    ],
)
def test_schedules_are_judged_against_the_whole_run(build, config, expected):
    assert alarms(check(scheduled(build, **config))) == expected


class Manual(Long):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(self.loss(batch))
        self.optimizers().step()

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [lr_scheduler.StepLR(optimizer, 30)]


def test_a_scheduler_that_no_code_steps_is_named_and_one_that_waits_is_not():
    class Patient(Manual):
        def on_train_batch_end(self, *_):
            if self.global_step % 1000 == 0:
                self.lr_schedulers().step()

    assert alarms(check(Manual())) == ["scheduler-mismatch"]
    outcome = check(Patient())
    assert alarms(outcome) == []
    assert "first turn: scheduler-mismatch" in str(outcome).replace("\n ", "")


@pytest.mark.parametrize("ignore", [[], ["no-gradient"]])
def test_a_part_that_starts_late_is_waited_for(ignore):
    class Late(Long):
        def configure_optimizers(self):
            groups = [self.net[0].parameters(), self.net[3].parameters()]
            return torch.optim.SGD([{"params": groups[0], "lr": 0}, {"params": groups[1]}], 0.05)

        def on_train_batch_start(self, *_):
            if self.global_step == 200:
                self.optimizers().param_groups[0]["lr"] = 0.05

    outcome = check(Late(), callbacks=[Guard(ignore=ignore)])
    assert alarms(outcome) == []
    assert 200 < outcome.steps < 320


@pytest.mark.parametrize(
    ("settings", "options", "is_stale"),
    [
        ({}, {}, False),
        ({"save_last": True}, {}, False),
        ({"every_n_epochs": 4}, {"check_val_every_n_epoch": 4}, False),
        ({}, {"val_check_interval": 30}, False),
        ({"every_n_train_steps": 500, "save_on_train_epoch_end": False}, {}, False),
        ({"every_n_train_steps": 700}, {}, True),
        ({"every_n_train_steps": 250}, {"val_check_interval": 250}, False),
        ({"every_n_train_steps": 100}, {"val_check_interval": 100}, True),
        ({"save_on_train_epoch_end": True}, {"val_check_interval": 300}, True),
        ({"save_on_train_epoch_end": True, "save_top_k": 3}, {"check_val_every_n_epoch": 2}, True),
    ],
)
@pytest.mark.slow
def test_checkpoint_settings_get_the_verdict_of_the_whole_run(settings, options, is_stale):
    def run(how):
        saver = ModelCheckpoint(monitor="val_loss", **settings)
        return how(Long(), callbacks=[saver], max_epochs=4, **options)

    assert alarms(run(check)) == ["stale-checkpoint"] * is_stale
    assert run(scores_are_old_in_whole_run) == is_stale


def scores_are_old_in_whole_run(job, **options):
    guard = Guard(raise_on=None, select=["stale-checkpoint"])
    job.training_step = lambda batch, batch_idx: job.net[0].bias.sum() * 0
    job.validation_step = lambda batch, batch_idx: job.log("val_loss", -float(job.global_step))
    job.train_dataloader = lambda: [0] * 500
    options["callbacks"].append(guard)
    quiet_trainer(enable_checkpointing=True, limit_val_batches=1, **options).fit(job)
    return any("on a score from" in finding.message for finding in guard.findings)


@pytest.mark.parametrize(("every", "expected"), [(10, []), (7, ["stale-checkpoint"])])
def test_a_last_checkpoint_is_judged_against_the_planned_epochs(every, expected):
    saver = ModelCheckpoint(every_n_epochs=every, save_last=True)
    assert alarms(check(Long(), callbacks=[saver], max_epochs=100)) == expected


def test_a_checkpoint_that_would_come_late_is_tried_now():
    class Unloadable(Long):
        def on_save_checkpoint(self, checkpoint):
            checkpoint["interval"] = timedelta(1)

    saver = ModelCheckpoint(every_n_train_steps=10_000)
    assert alarms(check(Unloadable(), callbacks=[saver])) == ["unloadable-checkpoint"]
    assert alarms(check(Unloadable(), enable_checkpointing=False)) == []


@pytest.mark.parametrize("is_windowed", [True, False])
def test_a_window_longer_than_the_short_epochs_is_no_carryover(is_windowed):
    class Whole(Long):
        def training_step(self, batch, batch_idx):
            self.seen.append((loss := self.loss(batch)).item())
            return loss

        def on_train_epoch_end(self):
            self.log("loss", torch.tensor(self.seen).mean())

    class Windowed(Whole):
        def on_train_epoch_end(self):
            self.log("loss", torch.tensor(self.seen[-200:]).mean())

    job, expected = (Windowed(), []) if is_windowed else (Whole(), ["metric-carryover"])
    assert alarms(check(job)) == expected


def test_the_run_ends_at_the_first_nan():
    class Diverging(Long):
        def training_step(self, batch, batch_idx):
            return self.loss(batch) * (float("nan") if batch_idx == 6 else 1)

    outcome = check(Diverging())
    assert (alarms(outcome), outcome.steps) == (["non-finite"], 7)


def test_hand_written_evaluations_count():
    class ByHand(Long):
        @torch.no_grad()
        def on_train_epoch_end(self):
            self.eval()
            self.log("loss", sum(map(self.loss, self.val_dataloader())))
            self.train()

    assert check(ByHand(), limit_val_batches=0).evaluations == 3


@pytest.mark.parametrize("hook", ["on_train_epoch_end", "on_train_batch_end"])
def test_a_rare_hand_written_evaluation_is_waited_for(hook):
    @torch.no_grad()
    def evaluate(job, outputs=None, batch=None, batch_idx=None):
        if (job.current_epoch == 9) if batch_idx is None else (batch_idx == 99):
            job.score = sum(map(job.loss, job.val_dataloader()))

    outcome = check(type("Rare", (Long,), {hook: evaluate})(), limit_val_batches=0)
    assert (outcome.evaluations, alarms(outcome)) == (1, ["train-mode-in-eval"])


def test_without_a_hook_no_evaluation_is_waited_for():
    assert check(Long(), limit_val_batches=0).epochs == 3
