import lightning.pytorch as pl
import pytest
import torch
from torch.nn.utils import clip_grad_norm_

from tests.checks.gradients.optimizing import Manual, fp16, fused_adam, varied
from tests.checks.jobs import Job, assert_named, assert_sound


def clip(job, *_):
    clip_grad_norm_(job.parameters(), 1.0)


def clip_hard(job):
    clip_grad_norm_(job.parameters(), 0.01)


def clip_to_a_scaled_limit(job):
    clip_grad_norm_(job.parameters(), 0.05 * job.trainer.precision_plugin.scaler.get_scale())


def divide(job):
    for parameter in job.parameters():
        parameter.grad /= 100


class ClampsLate(pl.Callback):
    def on_after_backward(self, trainer, pl_module):
        if trainer.current_epoch >= 1:
            for parameter in pl_module.parameters():
                parameter.grad.data.clamp_(-0.5, 0.5)


class ClipsByHand(Manual):
    def update(self, optimizer, batch, batch_idx):
        optimizer.zero_grad()
        self.manual_backward(self.loss(batch))
        self.clip_gradients(optimizer, 0.5, "norm")
        optimizer.step()


class ClampsInHooks(Job):
    def on_fit_start(self):
        for parameter in self.parameters():
            parameter.register_hook(lambda gradient: gradient.clamp(-1, 1))


class OwnScaler(Manual):
    unscales = False

    def on_fit_start(self):
        self.scaler = torch.amp.GradScaler("cpu")

    def update(self, optimizer, batch, batch_idx):
        optimizer = optimizer.optimizer
        optimizer.zero_grad()
        self.scaler.scale(self.loss(batch)).backward()
        if self.unscales:
            self.scaler.unscale_(optimizer)
        clip_grad_norm_(self.parameters(), 0.001 if self.unscales else 1.0)
        self.scaler.step(optimizer)
        self.scaler.update()


FAULTY = {
    "after backward": fp16(varied(Job, on_after_backward=clip), scale=2.0**16),
    "late, in a callback": fp16(
        varied(Job, trainer_options=lambda self: {"callbacks": [ClampsLate()]})
    ),
    "manual": fp16(ClipsByHand),
    "fused": fp16(varied(Job, on_before_optimizer_step=clip, configure_optimizers=fused_adam)),
    "tensor hooks": fp16(ClampsInHooks),
    "own scaler": OwnScaler,
}
SOUND = {
    "before the step": fp16(varied(Job, on_before_optimizer_step=clip)),
    "by the trainer": fp16(varied(Job, trainer_options=lambda self: {"gradient_clip_val": 1e-3})),
    "scaled limit": fp16(varied(Job, on_after_backward=clip_to_a_scaled_limit)),
    "constant factor": fp16(varied(Job, on_after_backward=divide)),
    "scale of one": fp16(varied(Job, on_after_backward=clip_hard), scale=1.0),
    "no scaler": ClipsByHand,
    "own scaler": varied(OwnScaler, unscales=True),
}


@pytest.mark.parametrize("kind", FAULTY)
def test_clipping_scaled_gradients_is_named(kind):
    assert_named("clip-before-unscale", FAULTY[kind], where="net.0")


@pytest.mark.parametrize("kind", SOUND)
def test_a_limit_in_the_right_units_is_quiet(kind):
    assert_sound(SOUND[kind])
