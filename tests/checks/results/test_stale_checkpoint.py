import tempfile
from datetime import timedelta
from pathlib import Path

import pytest
from lightning.pytorch.callbacks import ModelCheckpoint

from lit_guide.callbacks import Checkpoint
from tests.checks.jobs import Job, assert_named, assert_sound, findings_of
from tests.helpers import quiet_trainer

RULE = "stale-checkpoint"
BEST_AND_LAST = {"monitor": "val_loss", "save_last": True}


class Saving(Job):
    """Its validation loss follows a script, with one entry for each epoch."""

    def __init__(self, losses=(3, 2, 1), kind=ModelCheckpoint, **settings):
        super().__init__()
        self.losses = losses
        self.saver = kind(**{"dirpath": tempfile.mkdtemp(dir="."), **settings})

    def training_step(self, batch, batch_idx):
        self.log("step_loss", 1 / (1 + self.global_step))
        return self.loss(batch)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.losses[self.current_epoch] - self.global_step / 1000)

    def on_train_epoch_end(self):
        self.log("epoch_loss", 1 / (1 + self.current_epoch))

    def trainer_options(self):
        return {"callbacks": [self.saver]}


@pytest.mark.parametrize(
    ("settings", "options"),
    [
        ({"every_n_train_steps": 5}, {}),
        ({"every_n_train_steps": 2, "save_weights_only": True}, {"val_check_interval": 4}),
        ({"train_time_interval": timedelta(0)}, {}),
        ({"save_on_train_epoch_end": True}, {"val_check_interval": 5}),
    ],
)
def test_a_choice_on_an_old_score_is_named(settings, options):
    settings = {"monitor": "val_loss", **settings}
    assert_named(RULE, lambda: Saving(**settings), where="on a score from step", **options)


@pytest.mark.parametrize(
    ("settings", "options"),
    [
        ({}, {}),
        (BEST_AND_LAST, {}),
        (BEST_AND_LAST, {"val_check_interval": 4, "accumulate_grad_batches": 2}),
        ({"monitor": "val_loss", "save_top_k": -1}, {"check_val_every_n_epoch": 2}),
        ({"monitor": "val_loss", "save_top_k": 3}, {"max_steps": 20}),
        ({"monitor": "step_loss", "every_n_train_steps": 5}, {}),
        ({"monitor": "epoch_loss", "save_last": "link"}, {}),
        ({"save_top_k": 0, "save_last": True}, {}),
        (BEST_AND_LAST, {"fast_dev_run": True}),
    ],
)
def test_saves_on_fresh_scores_are_sound(settings, options):
    assert_sound(lambda: Saving(**settings), **options)


def test_a_last_that_misses_the_end_is_named():
    assert_named(RULE, lambda: Saving((3, 2, 4), **BEST_AND_LAST), where="holds step 16")


def test_a_last_that_falls_far_behind_is_named_during_the_run():
    finding = assert_named(RULE, lambda: Saving((2, 3, 4, 1), **BEST_AND_LAST), max_epochs=4)
    assert finding.step == 24


def test_a_last_that_an_earlier_run_wrote_is_not_given_a_step():
    def build():
        job = Saving((3, 2, 1), **BEST_AND_LAST)
        quiet_trainer(max_epochs=3, callbacks=[job.saver], enable_checkpointing=True).fit(job)
        job.losses = (5, 5, 5)
        return job

    finding = assert_named(RULE, build, where="last.ckpt is still the file from before this run")
    assert "holds step" not in finding.message


def test_a_last_that_catches_up_at_once_is_sound():
    assert_sound(lambda: Saving((2, 3, 1), **BEST_AND_LAST))


def test_a_last_that_skips_the_final_epoch_is_named():
    assert_named(RULE, lambda: Saving(every_n_epochs=2, save_last=True), where="holds step 16")


def test_the_fix_for_a_last_that_waits_for_a_validation_works():
    options = {"check_val_every_n_epoch": 2}
    finding = assert_named(RULE, lambda: Saving(save_last=True), **options)
    assert "save_on_train_epoch_end=True" in finding.fix
    assert not assert_sound(lambda: Saving(save_last=True, save_on_train_epoch_end=True), **options)


def test_a_hint_does_not_repeat_the_warning_about_an_old_score():
    settings = {"monitor": "val_loss", "save_on_train_epoch_end": True, "save_top_k": 9}
    found = findings_of(
        lambda: Saving([1] * 5, **settings), check_val_every_n_epoch=2, max_epochs=5
    )
    assert [finding.severity for finding in found] == ["warning"]


def test_a_periodic_last_is_a_hint():
    hints = assert_sound(lambda: Saving(every_n_train_steps=5, save_last=True))
    assert RULE in [hint.rule for hint in hints]


@pytest.mark.filterwarnings("ignore:Checkpoint directory")
def test_a_last_from_an_earlier_run_is_named():
    Path("last.ckpt").touch()
    assert_named(RULE, lambda: Saving(dirpath=".", save_last=True), where="last-v1.ckpt")


def test_a_last_that_is_rewritten_by_hand_is_sound():
    class Rewriting(ModelCheckpoint):
        def on_train_epoch_end(self, trainer, module):
            super().on_train_epoch_end(trainer, module)
            trainer.save_checkpoint(self.last_model_path)

    assert_sound(lambda: Saving((1, 2, 3), Rewriting, **BEST_AND_LAST))


def test_our_own_checkpoint_is_sound():
    assert_sound(lambda: Saving((1, 2, 3), Checkpoint, every_n_steps=5))
