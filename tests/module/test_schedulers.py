"""Each schedule advances at its own pace."""

from functools import partial

import pytest
import torch
from lightning.pytorch.tuner import Tuner
from torch.optim import SGD
from torch.optim.lr_scheduler import (
    CyclicLR,
    ExponentialLR,
    LambdaLR,
    OneCycleLR,
    ReduceLROnPlateau,
    StepLR,
)

from lit_guide import ClassificationModule, GuideDataModule
from tests.helpers import blobs, mlp, quiet_trainer
from tests.module.jobs import classifier, fit, loader, rates

halving = partial(StepLR, step_size=1, gamma=0.5)


def rates_of(module, val=None, **trainer_options):
    """The rate of each step, with two steps to an epoch."""
    spy = rates()
    fit(module, loader(16), val, callbacks=[spy], **trainer_options)
    return pytest.approx(spy.seen)


class Scripted(ClassificationModule):
    """Logs one given score per epoch."""

    def __init__(self, name, script, **options):
        super().__init__(mlp(), 3, optimizer=partial(SGD, lr=1.0), monitor=name, **options)
        self.script = script

    def on_validation_epoch_end(self):
        self.log(self.monitor, float(self.script[self.current_epoch]))


plateau = partial(ReduceLROnPlateau, patience=0, factor=0.5)


def test_the_interval_can_be_given():
    module = classifier(lr=1.0, scheduler=halving, scheduler_interval="step")
    assert rates_of(module, max_epochs=2) == [1, 0.5, 0.25, 0.125]


def test_cyclic_rates_move_every_step():
    cyclic = partial(CyclicLR, base_lr=0.1, max_lr=0.3, step_size_up=2)
    assert rates_of(classifier(scheduler=cyclic), max_epochs=2) == [0.1, 0.2, 0.3, 0.2]


def test_a_scheduler_of_unclear_unit_asks_for_it():
    with pytest.raises(ValueError, match=r"LambdaLR.*scheduler_interval='step'"):
        fit(classifier(scheduler=partial(LambdaLR, lr_lambda=lambda step: 1)))


def test_a_hugging_face_schedule_gets_the_runs_length():
    from transformers import get_linear_schedule_with_warmup

    scheduler = partial(get_linear_schedule_with_warmup, num_warmup_steps=2)
    module = classifier(lr=1.0, scheduler=scheduler, scheduler_interval="step")
    assert rates_of(module, max_epochs=3) == [0, 0.5, 1, 0.75, 0.5, 0.25]


def test_one_cycle_without_a_known_length_asks_for_one():
    with pytest.raises(ValueError, match="max_steps"):
        fit(classifier(scheduler=partial(OneCycleLR, max_lr=0.1)), iter(list(loader())))


@pytest.mark.parametrize(
    ("options", "scheduled"),
    [
        ({}, [1] * 6),
        ({"scheduler": halving}, [1, 1, 0.5, 0.5, 0.25, 0.25]),
        (
            {"scheduler": partial(ExponentialLR, gamma=0.5), "scheduler_interval": "step"},
            [0.5**step for step in range(6)],
        ),
    ],
)
def test_warm_up_scales_whatever_is_scheduled(options, scheduled):
    expected = [rate * min(1, (step + 1) / 4) for step, rate in enumerate(scheduled)]
    assert rates_of(classifier(lr=1.0, warmup_steps=4, **options), max_epochs=3) == expected


def test_plateau_follows_the_monitor_and_works_with_warm_up():
    module = Scripted("val_own_loss", [3, 2, 2, 1, 5], scheduler=plateau, warmup_steps=2)
    assert rates_of(module, loader(), max_epochs=5) == [0.5, 1, 1, 1, 1, 1, 0.5, 0.5, 0.5, 0.5]


def test_plateau_takes_a_rising_score_for_progress_where_higher_is_better():
    module = Scripted("val_score", [1, 2, 2, 3], scheduler=plateau, monitor_mode="max")
    assert rates_of(module, loader(), max_epochs=4) == [1] * 6 + [0.5] * 2


def test_plateau_does_not_count_epochs_without_validation():
    module = Scripted("val_own_loss", [9, 3, 9, 3, 9], scheduler=plateau)
    assert (
        rates_of(module, loader(), max_epochs=5, check_val_every_n_epoch=2) == [1] * 8 + [0.5] * 2
    )


@pytest.mark.parametrize(
    ("options", "val", "message"),
    [
        ({"scheduler": plateau}, None, "there is no validation"),
        ({"scheduler": plateau, "monitor": "val_los"}, loader(), "Did you mean 'val_loss'"),
        ({"scheduler": partial(plateau, mode="max")}, loader(), "lower 'val_loss' is better"),
    ],
)
def test_a_plateau_scheduler_that_cannot_work_says_why(options, val, message):
    with pytest.raises(ValueError, match=message):
        fit(classifier(**options), loader(), val)


@pytest.mark.parametrize(
    "scheduler", [halving, plateau, partial(OneCycleLR, max_lr=1, total_steps=8)]
)
def test_the_schedule_and_its_warm_up_go_on_after_a_resume(scheduler):
    def module():
        return Scripted("val_own_loss", [3, 3, 3, 3], scheduler=scheduler, warmup_steps=6)

    whole, resumed = rates(), rates()
    fit(module(), loader(16), loader(), max_epochs=4, callbacks=[whole])
    first = fit(module(), loader(16), loader(), max_epochs=2, enable_checkpointing=True)
    last = first.checkpoint_callback.last_model_path
    trainer = quiet_trainer(max_epochs=4, enable_checkpointing=True, callbacks=[resumed])
    trainer.fit(module(), loader(16), loader(), ckpt_path=last)
    assert resumed.seen == whole.seen[4:]


def test_the_tuner_sets_lr_and_leaves_the_weights():
    module, spy = classifier(), rates()
    trainer = quiet_trainer(callbacks=[spy])
    suggestion = Tuner(trainer).lr_find(module, loader(400), num_training=30).suggestion()
    torch.testing.assert_close(module.model.state_dict(), mlp().state_dict())
    trainer.fit(module, loader())
    assert spy.seen == [suggestion] * 5


@pytest.mark.parametrize(("warmup_steps", "is_said"), [(2, False), (3, True)])
def test_a_warm_up_that_outlasts_the_run_is_pointed_out(warmup_steps, is_said, capsys):
    module = ClassificationModule(mlp(), 3, warmup_steps=warmup_steps)
    quiet_trainer().fit(module, GuideDataModule(blobs()))
    assert ("never reaches its full value" in capsys.readouterr().out) == is_said
