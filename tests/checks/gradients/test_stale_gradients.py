import copy
import pickle

import lightning.pytorch as pl
import pytest
import torch
from torch import nn

from lit_guide.callbacks import Guard, GuardError
from tests.checks.gradients.optimizing import Gan, Manual, SparseAndComplex, Wrapper, fp16, varied
from tests.checks.jobs import Job, assert_named, assert_sound, run_job


class NeverZeroes(Manual):
    def update(self, optimizer, batch, batch_idx):
        self.loss(batch).backward()
        self.before_step()
        optimizer.step()

    def before_step(self):
        pass


class ClipsTheNorm(NeverZeroes):
    def before_step(self):
        nn.utils.clip_grad_norm_(self.parameters(), 0.1)


class ClipsEachNorm(NeverZeroes):
    def before_step(self):
        for parameter in self.parameters():
            nn.utils.clip_grad_norm_(parameter, 0.01)


class ClipsValues(NeverZeroes):
    def before_step(self):
        nn.utils.clip_grad_value_(self.parameters(), 0.01)


class StopsZeroing(Job):
    def optimizer_zero_grad(self, epoch, batch_idx, optimizer):
        if epoch < 2:
            optimizer.zero_grad()


class ZeroesOneLayer(Job):
    def optimizer_zero_grad(self, epoch, batch_idx, optimizer):
        self.net[0].zero_grad()


class Accumulates(Manual):
    def update(self, optimizer, batch, batch_idx):
        self.manual_backward(self.loss(batch) / 4)
        if batch_idx % 4 == 3:
            optimizer.step()
            self.clear(optimizer)

    def clear(self, optimizer):
        optimizer.zero_grad()


class DecaysBeforeBackward(Job):
    def optimizer_zero_grad(self, epoch, batch_idx, optimizer):
        for parameter in self.parameters():
            if parameter.grad is not None:
                parameter.grad.data.mul_(0.9)


class DecaysAfterBackward(NeverZeroes):
    def before_step(self):
        for parameter in self.parameters():
            parameter.grad.mul_(0.5)


class DecaysOnASchedule(NeverZeroes):
    def before_step(self):
        for parameter in self.parameters():
            parameter.grad.mul_(0.9 / (1 + 0.1 * self.global_step))


class DecaysInTheOptimizer(NeverZeroes):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        optimizer.register_step_post_hook(lambda *_: DecaysAfterBackward.before_step(self))
        return optimizer


class SetsByHand(Manual):
    def update(self, optimizer, batch, batch_idx):
        self.loss(batch).backward()
        parameters = list(self.parameters())
        gradients = torch.autograd.grad(self.loss(batch), parameters)
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad.copy_(gradient)
        optimizer.step()


class SharpnessAware(Manual):
    def update(self, optimizer, batch, batch_idx):
        self.manual_backward(self.loss(batch))
        nudges = {parameter: 0.01 * parameter.grad for parameter in self.parameters()}
        for parameter, nudge in nudges.items():
            parameter.data += nudge
        optimizer.zero_grad()
        self.manual_backward(self.loss(batch))
        for parameter, nudge in nudges.items():
            parameter.data -= nudge
        optimizer.step()


class SharesParameters(Manual):
    def configure_optimizers(self):
        return [torch.optim.SGD(self.parameters(), lr=0.02) for _ in range(2)]

    def update(self, optimizers, batch, batch_idx):
        self.zero_grad()
        for optimizer in optimizers:
            self.manual_backward(self.loss(batch))
            optimizer.step()


class AccumulatingWrapper(Wrapper):
    calls = 0

    def step(self, closure):
        closure()
        self.calls += 1
        if self.calls % 2 == 0:
            self.inner.step()
            self.inner.zero_grad()

    def zero_grad(self):
        pass


FAULTY = {
    "bare backward": NeverZeroes,
    "norm clipped": ClipsTheNorm,
    "clipped between validations": varied(
        ClipsTheNorm, trainer_options=lambda self: {"val_check_interval": 4}
    ),
    "each norm clipped": ClipsEachNorm,
    "clipped by Lightning": varied(
        StopsZeroing, trainer_options=lambda self: {"gradient_clip_val": 0.05}
    ),
    "values clipped": ClipsValues,
    "begins late": StopsZeroing,
    "under a scaler": fp16(StopsZeroing, scale=64.0),
    "accumulation": varied(Accumulates, clear=lambda self, optimizer: None),
    "critic": varied(Gan, clear_critic=lambda self, optimizer: None),
}
SOUND = {
    "manual": Manual,
    "gan": Gan,
    "accumulation by hand": Accumulates,
    "accumulation": varied(Job, trainer_options=lambda self: {"accumulate_grad_batches": 3}),
    "decay before backward": DecaysBeforeBackward,
    "decay after backward": DecaysAfterBackward,
    "varying decay": DecaysOnASchedule,
    "decay in the optimizer": DecaysInTheOptimizer,
    "set by hand": SetsByHand,
    "sam": SharpnessAware,
    "shared parameters": SharesParameters,
    "closure": varied(
        Job, configure_optimizers=lambda self: torch.optim.LBFGS(self.parameters(), 0.1, 3)
    ),
    "wrapper that accumulates": varied(
        Job, configure_optimizers=lambda self: AccumulatingWrapper(Job.configure_optimizers(self))
    ),
    "wrapped": varied(
        Job, configure_optimizers=lambda self: Wrapper(Job.configure_optimizers(self))
    ),
}


@pytest.mark.parametrize("kind", FAULTY)
def test_gradients_that_are_used_twice_are_named(kind):
    assert_named("stale-gradients", FAULTY[kind], severity="error")


@pytest.mark.parametrize("lapses", [{0, 1}, {0}, {1}], ids=["always", "even", "odd"])
def test_lapses_after_a_long_clean_stretch_are_named_in_their_first_probe(lapses):
    class Lapses(Job):
        def optimizer_zero_grad(self, epoch, batch_idx, optimizer):
            if epoch < 9 or batch_idx % 2 not in lapses:
                optimizer.zero_grad()

    finding = assert_named("stale-gradients", Lapses, max_epochs=10, limit_val_batches=0)
    assert 9 * 8 <= finding.step <= 9 * 8 + 2


def test_a_second_update_that_begins_after_a_long_clean_stretch_is_named():
    class StepsAgain(Job):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            if self.current_epoch == 9:
                self.loss(batch).backward()
                self.trainer.optimizers[0].step()

    assert_named("stale-gradients", StepsAgain, max_epochs=10)


class LinearProbe(pl.Callback):
    def __init__(self, clears):
        self.clears = clears
        self.head = nn.Linear(4, 3)

    def on_train_start(self, trainer, module):
        self.optimizer = torch.optim.SGD(self.head.to(module.device).parameters(), lr=0.1)

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        nn.functional.cross_entropy(self.head(batch[0]), batch[1]).backward()
        self.optimizer.step()
        if self.clears:
            self.optimizer.zero_grad()


def with_a_probe(clears):
    return varied(Job, trainer_options=lambda self: {"callbacks": [LinearProbe(clears)]})


def test_a_callbacks_own_network_is_named():
    assert_named("stale-gradients", with_a_probe(clears=False), where="LinearProbe.head")
    assert_sound(with_a_probe(clears=True))


def test_a_backward_pass_through_frozen_layers_hides_nothing():
    class Freezes(Manual):
        def update(self, optimizer, batch, batch_idx):
            loss = self.loss(batch)
            self.net.requires_grad_(False)
            loss.backward(retain_graph=True)
            self.net.requires_grad_(True)
            loss.backward()
            optimizer.step()

    assert_named("stale-gradients", Freezes, severity="error")


def test_only_the_layer_that_is_not_zeroed_is_named():
    assert "net.0" not in assert_named("stale-gradients", ZeroesOneLayer, where="net.3").message


@pytest.mark.parametrize("kind", SOUND)
def test_sound_handling_of_gradients_is_quiet(kind):
    assert_sound(SOUND[kind])


def test_sparse_complex_and_lazy_parameters_are_quiet():
    assert_sound(SparseAndComplex, num_sanity_val_steps=1)


def test_the_run_stops_at_the_second_step():
    with pytest.raises(GuardError) as stop:
        run_job(NeverZeroes, Guard())
    assert stop.value.finding.step == 1


def test_hooks_leave_the_model_copyable_and_come_off():
    def copy_the_model(self, *_):
        pickle.dumps(copy.deepcopy(self.net))
        pickle.dumps(self.net)

    job, _ = run_job(varied(Job, on_train_batch_end=copy_the_model), Guard())
    assert not any(p._backward_hooks or p._post_accumulate_grad_hooks for p in job.parameters())
