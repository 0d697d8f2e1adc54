"""Sound jobs in which something happens that only a long run brings about, here within epochs."""

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
from torch.optim.lr_scheduler import ExponentialLR, LambdaLR
from torchmetrics import Accuracy

from tests.checks.gradients.optimizing import Manual
from tests.checks.jobs import Job, assert_named, assert_sound

SHORT_EPOCHS = {"limit_train_batches": 2, "limit_val_batches": 1}


def test_a_model_whose_rate_has_decayed_to_almost_nothing_gets_a_hint():
    class Decays(Job):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            return [optimizer], [ExponentialLR(optimizer, 1e-6)]

    hints = assert_sound(Decays, max_epochs=6)
    assert any("whole model has stopped" in hint.message for hint in hints)


def test_a_model_may_come_to_rest_just_before_its_schedule_ends_at_zero():
    class Anneals(Job):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            return [optimizer], [LambdaLR(optimizer, [1, 1e-12, 1e-13, 0].__getitem__)]

    assert_sound(Anneals)


def test_a_frozen_groups_rate_does_not_excuse_a_model_that_has_stopped():
    class Stops(Job):
        def configure_optimizers(self):
            frozen, *others = self.parameters()
            groups = [{"params": [frozen.requires_grad_(False)]}, {"params": others}]
            optimizer = torch.optim.SGD(groups, lr=0.05)
            return [optimizer], [LambdaLR(optimizer, [lambda _: 1, lambda epoch: int(not epoch)])]

    assert_named("weights-not-updating", Stops, where="learning rate of 0", max_epochs=6)


def test_an_optimizer_that_no_longer_steps_is_named():
    class Stops(Manual):
        def update(self, optimizer, batch, batch_idx):
            optimizer.zero_grad()
            self.manual_backward(self.loss(batch))
            if self.current_epoch == 0:
                optimizer.step()

    assert_named("weights-not-updating", Stops, where="whole model has stopped", max_epochs=4)


def test_gradients_that_are_cleared_too_late_from_some_epoch_on_are_named():
    class Clears(Job):
        def on_before_optimizer_step(self, optimizer):
            if self.current_epoch > 0:
                optimizer.zero_grad()

    assert_named("weights-not-updating", Clears, where="gone when", max_epochs=4)


@pytest.mark.parametrize("draws", [lambda epoch: epoch >= 2, lambda epoch: epoch % 2])
def test_a_generator_that_some_epochs_leave_alone_repeats_nothing(draws):
    class Scales(Job):
        def training_step(self, batch, batch_idx):
            scale = np.random.uniform(0.9, 1.1) if draws(self.current_epoch) else 1
            return self.loss((scale * batch[0], batch[1]))

    assert_sound(Scales, max_epochs=4)


class DecaysLate(Manual):
    first_epoch = 12

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [ExponentialLR(optimizer, 0.9)]

    def on_train_epoch_end(self):
        if self.current_epoch >= self.first_epoch:
            self.lr_schedulers().step()


def test_a_scheduler_that_is_stepped_by_hand_may_begin_late():
    assert_sound(DecaysLate, max_epochs=14, **SHORT_EPOCHS)


def test_a_scheduler_whose_turn_never_comes_is_named_at_the_end():
    found = assert_named("scheduler-mismatch", DecaysLate, max_epochs=12, **SHORT_EPOCHS)
    assert found.step == 24


def test_a_first_batch_that_clears_a_total_may_outdo_the_last_epoch():
    class Sums(Job):
        def __init__(self):
            super().__init__()
            self.total = 0

        def training_step(self, batch, batch_idx):
            if batch_idx == 0:
                self.total = 0
            self.total += [[0.9, 0.8], [0.1, 0.2], [0.6, 0.1]][self.current_epoch][batch_idx]
            return self.loss(batch)

        def on_train_epoch_end(self):
            self.log("penalty", self.total / 2)

    assert_sound(Sums, **SHORT_EPOCHS)


class Plots(Job):
    """Keeps a value of each step for a plot, and logs a score of 0.3."""

    def __init__(self, values):
        super().__init__()
        self.values, self.curve = tuple(values), []

    def training_step(self, batch, batch_idx):
        self.curve.append(self.values[self.current_epoch])
        self.log("score", 0.3)
        return self.loss(batch)


@pytest.mark.parametrize("values", [[0.3] * 3, [0.6, 0.4, 0.2, 0.2, 0.1]], ids=["flat", "crosses"])
def test_the_mean_of_a_curve_may_equal_a_score(values):
    assert_sound(lambda: Plots(values), max_epochs=len(values), **SHORT_EPOCHS)


def test_a_monitor_that_meets_a_metric_later_does_not_come_from_it():
    class Costs(Job):
        def __init__(self):
            super().__init__()
            self.accuracy = Accuracy("binary")

        def validation_step(self, batch, batch_idx):
            self.accuracy.update(torch.tensor([1, 1, 1, 0]), torch.ones(4, dtype=torch.long))
            self.log("val_accuracy", self.accuracy)
            self.log("val_cost", [0.875, 0.75, 0.625][self.current_epoch])

        def trainer_options(self):
            return {"callbacks": [pl.callbacks.EarlyStopping("val_cost")]}

    assert_sound(Costs)
