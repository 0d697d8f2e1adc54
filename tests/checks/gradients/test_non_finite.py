import itertools
import math
from functools import partial

import pytest
import torch
from torch import nn

from lit_guide.callbacks import Guard, GuardError
from lit_guide.callbacks.checks.gradients.reading import parameters_of
from tests.checks.gradients.optimizing import Manual, Wrapper, fp16, fused_adam, varied
from tests.checks.jobs import Job, assert_named, assert_sound, findings_of, run_job
from tests.helpers import mlp, weights

BAD_STEP = 13


class BadBatch(Job):
    def on_train_batch_start(self, batch, batch_idx):
        if 8 * self.current_epoch + batch_idx == BAD_STEP:
            batch[0][0, 0] = math.nan


class Root(nn.Module):
    shift = 100.0

    def forward(self, inputs):
        return (inputs + self.shift).sqrt() - 10


class BadLayer(Job):
    def __init__(self):
        block = nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(0.1), Root())
        super().__init__(nn.Sequential(nn.Linear(4, 4), block, mlp()))

    def training_step(self, batch, batch_idx):
        self.net[1][2].shift = 0.0 if self.global_step == BAD_STEP else 100.0
        return self.loss((batch[0].view(-1, 4).double().float(), batch[1]))


class Unrepeatable(BadLayer):
    def __init__(self):
        super().__init__()
        self.calls = itertools.count()

    def forward(self, inputs):
        return self.net(inputs) / (1 + next(self.calls))


class BadLoss(Job):
    def training_step(self, batch, batch_idx):
        return self.loss(batch) / (self.global_step != BAD_STEP)


class BadBackward(Job):
    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        return loss + (loss * (self.global_step != BAD_STEP)).sqrt()


class BadHook(Job):
    def on_before_optimizer_step(self, optimizer):
        if self.global_step == BAD_STEP:
            self.net[0].bias.grad[0] = math.inf


class BareBackward(BadLayer):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        super().training_step(batch, batch_idx).backward()
        self.optimizers().step()


def repair(parameters):
    for parameter in parameters:
        parameter.grad.nan_to_num_(0, 0, 0)


class Repairs(BadBatch):
    def on_before_optimizer_step(self, optimizer):
        repair(self.parameters())


class Skips(BadBatch):
    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        return loss if loss.isfinite() else None


class Careful(torch.optim.SGD):
    def step(self, closure):
        closure()
        if all(p.grad.isfinite().all() for p in self.param_groups[0]["params"]):
            super().step()


class Masks(Job):
    def forward(self, inputs):
        return nn.functional.pad(self.net(inputs), (0, 1), value=-math.inf)


class Huge(Manual):
    def update(self, optimizer, batch, batch_idx):
        optimizer.zero_grad()
        self.manual_backward(self.loss(batch) * 1e30)
        optimizer.step()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-32)


@pytest.mark.parametrize(
    ("job", "origin"),
    [
        (BadBatch, "input batch: batch[0]"),
        (BadLayer, "forward pass of net.1.2 (Root)"),
        (BareBackward, "forward pass of net.1.2 (Root)"),
        (Unrepeatable, "No layer was searched for, because a forward pass uses an iterator"),
        (BadLoss, "in the loss"),
        (BadBackward, "in the backward pass"),
        (BadHook, "later edit of the gradients"),
    ],
)
def test_the_run_stops_before_the_step_and_names_the_origin(job, origin):
    built = []
    with pytest.raises(GuardError) as stop:
        run_job(lambda: built.append(job()) or built[0], Guard())
    assert (stop.value.finding.rule, stop.value.finding.step) == ("non-finite", BAD_STEP)
    assert origin in stop.value.finding.message
    assert all(parameter.isfinite().all() for parameter in built[0].parameters())


def test_an_earlier_batch_of_the_window_is_named():
    assert_named("non-finite", BadBatch, where="earlier batch, 2 back", accumulate_grad_batches=4)


def test_running_the_batch_again_leaves_no_trace():
    options = {"max_steps": BAD_STEP + 1}
    guarded, guarded_draws = run_job(BadLayer, Guard(raise_on=None), **options)
    plain, plain_draws = run_job(BadLayer, **options)
    assert torch.equal(weights(guarded).nan_to_num(), weights(plain).nan_to_num())
    assert guarded_draws == plain_draws


class ChecksItsSettings(torch.optim.SGD):
    def __init__(self, parameters, lr):
        assert math.isfinite(lr)
        super().__init__(parameters, lr)

    def dominant_group(self):
        return self.determinant


def with_a_hook(parameters, lr, hook=lambda *_: None):
    optimizer = torch.optim.SGD(parameters, lr)
    optimizer.register_step_pre_hook(hook)
    return optimizer


def stepped_by(build, job=BadLoss):
    return varied(job, configure_optimizers=lambda self: build(self.parameters(), lr=0.01))


ORDINARY = [
    partial(kind, **{way: True})
    for kind in (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD)
    for way in ("foreach", "fused")
]


@pytest.mark.parametrize("build", [*ORDINARY, ChecksItsSettings, with_a_hook])
def test_an_optimizer_that_cannot_repair_is_stopped_before_its_step(build):
    job = stepped_by(build)()
    with pytest.raises(GuardError, match="about to reach"):
        run_job(lambda: job, Guard(), precision="bf16-mixed")
    assert all(parameter.isfinite().all() for parameter in job.parameters())


class StepsWithoutClosure(BadLoss):
    def optimizer_step(self, epoch, batch_idx, optimizer, optimizer_closure):
        optimizer_closure()
        optimizer.optimizer.step()


def test_an_optimizer_whose_hook_repairs_nothing_is_named_after_its_step():
    assert_named("non-finite", stepped_by(with_a_hook, StepsWithoutClosure), where="has reached")


def ruins_a_weight(job, value):
    """As an overflow inside the optimizer would."""

    @torch.no_grad()
    def on_train_batch_end(self, outputs, batch, batch_idx):
        if 8 * self.current_epoch + batch_idx == BAD_STEP:
            self.net[0].weight[0] = value

    return varied(job, on_train_batch_end=on_train_batch_end)


class RepairsEveryStep(Job):
    on_before_optimizer_step = Repairs.on_before_optimizer_step


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize(
    "job",
    [fp16(Job), fp16(varied(Job, configure_optimizers=fused_adam)), RepairsEveryStep],
    ids=["scaler", "scaler and fused optimizer", "repair"],
)
def test_ruined_weights_are_named_though_every_later_step_is_skipped(job, value):
    finding = assert_named("non-finite", ruins_a_weight(job, value), where="has reached")
    assert finding.where == "net.0.weight"


def test_a_step_hook_that_makes_nan_under_a_scaler_is_named():
    def divide_by_zero(optimizer, *_):
        parameters_of(optimizer)[0].grad.mul_(0).div_(0)

    job = fp16(stepped_by(partial(with_a_hook, hook=divide_by_zero), Job))
    assert_named("non-finite", job, where="net.0.weight already holds NaN")


class HasOddWeights(Job):
    """Each third batch is bad, beside a learned mask and a weight that is never used."""

    def __init__(self):
        super().__init__()
        self.mask = nn.Parameter(torch.tensor([0, 0, 0, -math.inf]))
        self.unused = nn.Parameter(torch.tensor(math.nan))

    def forward(self, inputs):
        return nn.functional.pad(self.net(inputs), (0, 1)) + self.mask

    def on_train_batch_start(self, batch, batch_idx):
        if batch_idx % 3 == 2:
            batch[0][0, 0] = math.nan


def test_a_skipped_step_does_not_accuse_masks_or_unused_weights():
    assert "non-finite" not in {finding.rule for finding in findings_of(fp16(HasOddWeights))}


def with_a_repairing_hook(parameters, lr):
    return with_a_hook(parameters, lr, lambda optimizer, *_: repair(parameters_of(optimizer)))


SOUND = {
    "repaired": Repairs,
    "skipped by the step": Skips,
    "skipped by the optimizer": varied(
        BadBatch, configure_optimizers=lambda self: Careful(self.parameters(), lr=0.05)
    ),
    "skipped by a wrapped optimizer": stepped_by(lambda p, lr: Wrapper(Careful(p, lr))),
    "repaired by a step hook": stepped_by(with_a_repairing_hook, StepsWithoutClosure),
    "skipped by the scaler": fp16(BadBatch),
    "skipped by a fused optimizer": fp16(varied(BadBatch, configure_optimizers=fused_adam)),
    "mask": Masks,
    "norm overflows": Huge,
}


@pytest.mark.parametrize("kind", SOUND)
def test_what_never_reaches_the_weights_is_quiet(kind):
    assert_sound(SOUND[kind])
