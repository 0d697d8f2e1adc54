import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import LambdaLR

from tests.checks.gradients.optimizing import Gan, Manual, fp16, varied
from tests.checks.jobs import Job, assert_sound, findings_of, run_job
from tests.helpers import mlp


class ZeroesTooLate(Manual):
    def update(self, optimizer, batch, batch_idx):
        self.manual_backward(self.loss(batch))
        optimizer.zero_grad()
        optimizer.step()


def with_rates(first, last):
    def configure_optimizers(self):
        rates = ((self.net[0], first), (self.net[3], last))
        return torch.optim.SGD([{"params": part.parameters(), "lr": lr} for part, lr in rates])

    return varied(Job, configure_optimizers=configure_optimizers)


def scheduled(factor):
    def configure_optimizers(self):
        optimizer = Job.configure_optimizers(self)
        return [optimizer], [LambdaLR(optimizer, factor)]

    return varied(Job, configure_optimizers=configure_optimizers)


def generator_steps(when):
    return varied(Gan, step_generator=lambda self, optimizer, i: when(i) and optimizer.step())


@pytest.mark.parametrize(
    ("job", "cause"),
    [
        (ZeroesTooLate, "gone when the optimizer stepped"),
        (with_rates(0.05, 0), "learning rate in SGD is 0"),
        (with_rates(1e-14, 1e-14), "rounded away"),
        (generator_steps(lambda batch_idx: False), "Optimizer 0 (Adam) never stepped"),
        (scheduled(lambda epoch: epoch == 0), "whole model has stopped"),
    ],
)
def test_weights_that_stand_still_are_one_finding_with_the_cause(job, cause):
    found = [finding for finding in findings_of(job) if finding.severity != "hint"]
    assert [finding.rule for finding in found] == ["weights-not-updating"]
    assert cause in found[0].message


SOUND = {
    "small rates": with_rates(1e-3, 1e-5),
    "warm-up from zero": scheduled(lambda epoch: epoch / 3),
    "decay to zero": scheduled(lambda epoch: max(0, 1 - epoch / 2)),
    "alternating": generator_steps(lambda batch_idx: batch_idx == 6),
    "scaler skips the first steps": fp16(Job, scale=2.0**28),
    "bias before a norm": lambda: Job(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), mlp())),
}


@pytest.mark.parametrize("kind", SOUND)
def test_weights_that_move_in_their_own_time_are_quiet(kind):
    assert_sound(SOUND[kind])


@pytest.mark.parametrize("precision", ["bf16-true", "bf16-mixed"])
def test_a_norms_gain_that_half_precision_holds_at_one_gets_a_hint(precision):
    def build():
        job = varied(Job, configure_optimizers=lambda self: torch.optim.Adam(self.parameters()))()
        job.net.insert(1, nn.LayerNorm(8))
        return job

    is_stuck = bool((run_job(build, precision=precision)[0].net[1].weight == 1).all())
    assert is_stuck == (precision == "bf16-true")
    hints = assert_sound(build, precision=precision)
    said = [hint.message for hint in hints if hint.rule == "weights-not-updating"]
    assert ["net.1.weight" in text and "rounded away" in text for text in said] == [True] * is_stuck


@pytest.mark.parametrize("factors", [(1, 0.5, 0.2, 0), (0, 1, 0.5, 0)])
def test_a_schedule_that_ends_at_zero_is_not_blamed_for_a_bias_before_a_norm(factors):
    def build():
        net = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), mlp())
        nn.init.ones_(net[0].bias)
        return scheduled(factors.__getitem__)(net)

    assert (run_job(build)[0].net[0].bias == 1).all()
    assert_sound(build)


@pytest.mark.filterwarnings("ignore:Detected call of")
@pytest.mark.parametrize("period", [1, 20])
def test_a_network_that_is_toggled_off_keeps_the_rates_that_it_had(period):
    steps = 24 if period == 1 else 160

    class Toggles(Manual):
        def __init__(self):
            super().__init__()
            self.net.insert(0, nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)))
            nn.init.ones_(self.net[0][0].bias)

        def training_step(self, batch, batch_idx):
            for optimizer, scheduler in zip(self.optimizers(), self.lr_schedulers(), strict=True):
                is_first = scheduler is self.lr_schedulers()[0]
                if not is_first or (scheduler.last_epoch + 1) % period == 0:
                    with self.toggled_optimizer(optimizer):
                        optimizer.zero_grad()
                        self.manual_backward(self.loss(batch))
                        optimizer.step()
                scheduler.step()

        def configure_optimizers(self):
            parts = (self.net[0], self.net[1:])
            optimizers = [torch.optim.SGD(part.parameters(), lr=0.05) for part in parts]
            return optimizers, [LambdaLR(each, lambda at: 1 - at / steps) for each in optimizers]

    assert_sound(Toggles, max_epochs=steps // 8)


def test_a_rate_that_was_too_small_all_along_is_named_as_such():
    (found,) = findings_of(scheduled(lambda epoch: 1e-12 * (epoch < 3)))
    assert "at most 5e-14 are rounded away" in found.message


def test_a_part_that_is_unfrozen_once_the_rate_is_zero_is_told_so():
    def on_train_epoch_start(self):
        self.net[0].requires_grad_(self.current_epoch > 0)

    job = varied(scheduled(lambda epoch: epoch == 0), on_train_epoch_start=on_train_epoch_start)
    (found,) = findings_of(job, max_epochs=2, limit_val_batches=0)
    assert "learning rate in SGD is 0" in found.message


def test_a_rate_that_a_hook_holds_at_zero_is_named():
    def on_before_optimizer_step(self, optimizer):
        optimizer.param_groups[0]["lr"] = 0

    (found,) = findings_of(varied(Job, on_before_optimizer_step=on_before_optimizer_step))
    assert "learning rate in SGD is 0" in found.message


def test_a_run_that_ends_within_its_warm_up_is_quiet():
    assert_sound(SOUND["warm-up from zero"], max_epochs=1)


def test_a_run_that_ends_within_a_late_parts_own_warm_up_is_quiet():
    def on_train_epoch_start(self):
        self.net[0].requires_grad_(self.current_epoch == 2)

    restarts = scheduled([1, 1, 0, 0.2].__getitem__)
    assert_sound(varied(restarts, on_train_epoch_start=on_train_epoch_start))


def test_weights_that_hold_nan_are_left_to_non_finite():
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())

    # Adam's eps is zero in float16, so its first step divides by zero.
    found = findings_of(varied(Job, configure_optimizers=configure_optimizers), precision="16-true")
    assert [finding.rule for finding in found if finding.severity != "hint"] == ["non-finite"]
