"""Jobs for clipping under a loss scaler and for learning-rate schedules."""

import torch
from lightning.pytorch import Callback
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.optim import lr_scheduler

from .models import IMAGE, SEQUENCE, Job, ManualJob, Recurrent, Transformer, VaeJob, cnn


def fp16(**options):
    scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
    return {"plugins": [MixedPrecision("16-mixed", "cpu", scaler)], **options}


class ClipsAfterBackward(Job):
    """on_after_backward clips the norm of gradients that are still scaled."""

    expected = "clip-before-unscale"

    def on_after_backward(self):
        nn.utils.clip_grad_norm_(self.parameters(), 1.0)

    def trainer_options(self):
        return fp16()


class ClipsValuesBeforeManualStep(VaeJob, ManualJob):
    """Manual optimization clips by value between the scaled backward and the step."""

    expected = "clip-before-unscale"

    def update(self, optimizer, loss):
        optimizer.zero_grad()
        self.manual_backward(loss)
        nn.utils.clip_grad_value_(self.parameters(), 0.5)
        optimizer.step()

    def trainer_options(self):
        return fp16()


class ClipByFormula(Callback):
    def on_after_backward(self, trainer, module):
        if trainer.current_epoch >= 1:
            grads = [p.grad for p in module.parameters()]
            norm = torch.stack([grad.norm() for grad in grads]).norm()
            for grad in grads:
                grad.mul_((1.0 / (norm + 1e-6)).clamp(max=1.0))


class CallbackClipsByFormula(Job):
    """From the second epoch, a callback clips scaled gradients with its own formula."""

    expected = "clip-before-unscale"

    def trainer_options(self):
        return fp16(callbacks=[ClipByFormula()])


class TrainerClips(VaeJob):
    """The Trainer clips accumulated fp16 gradients itself."""

    expected = None

    def trainer_options(self):
        return fp16(gradient_clip_val=0.1, accumulate_grad_batches=2)


class ClipsBeforeOptimizerStep(Job):
    """The scaled norm is only read after backward, and clipping waits until after unscaling."""

    expected = None

    def on_after_backward(self):
        self.log("scaled_norm", nn.utils.get_total_norm([p.grad for p in self.parameters()]))

    def on_before_optimizer_step(self, optimizer):
        nn.utils.clip_grad_norm_(self.parameters(), 0.1)

    def trainer_options(self):
        return fp16()


class OwnScalerUnscalesFirst(ManualJob):
    """The module runs its own scaler, and unscales before it clips."""

    expected = None

    def on_fit_start(self):
        self.scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)

    def training_step(self, batch, batch_idx):
        optimizer = self.optimizers().optimizer
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = self.loss(*batch)
        self.manual_backward(self.scaler.scale(loss))
        self.scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(self.parameters(), 0.1)
        self.scaler.step(optimizer)
        self.scaler.update()


class ManualSchedulerNeverStepped(ManualJob):
    """Manual optimization returns a scheduler and waits in vain for Lightning to step it."""

    expected = "scheduler-mismatch"
    shape = SEQUENCE

    def build(self):
        return Recurrent()

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [lr_scheduler.ExponentialLR(optimizer, 0.5)]


class StepSchedulers(Callback):
    def on_train_batch_end(self, trainer, module, *args):
        module.lr_schedulers().step()


class SchedulerSteppedTwice(Job):
    """A callback steps a scheduler that Lightning already steps on every batch."""

    expected = "scheduler-mismatch"
    shape = IMAGE

    def build(self):
        return cnn()

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        scheduler = lr_scheduler.CosineAnnealingLR(optimizer, T_max=24)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    def trainer_options(self):
        return {"callbacks": [StepSchedulers()]}


class OneCycleByEpoch(Job):
    """A one-cycle schedule sized in steps keeps the default interval of an epoch."""

    expected = "scheduler-mismatch"
    shape = SEQUENCE

    def build(self):
        return Transformer()

    def configure_optimizers(self):
        optimizer, steps = super().configure_optimizers(), self.trainer.estimated_stepping_batches
        return [optimizer], [lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=steps)]


class PlateauNeverReached(Job):
    """A patient plateau scheduler never lowers the rate."""

    expected = None

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        plateau = lr_scheduler.ReduceLROnPlateau(optimizer, patience=10)
        return [optimizer], [{"scheduler": plateau, "monitor": "val_loss"}]


class RestartsByFractionalEpoch(ManualJob):
    """Warm restarts sized in epochs are stepped on each batch with a fractional epoch."""

    expected = None

    def training_step(self, batch, batch_idx):
        super().training_step(batch, batch_idx)
        progress = (batch_idx + 1) / self.trainer.num_training_batches
        self.lr_schedulers().step(self.current_epoch + progress)

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [lr_scheduler.CosineAnnealingWarmRestarts(optimizer, T_0=1)]


class ShortenedRun(VaeJob):
    """A schedule sized for 100 epochs and stepped by epoch is tried out for three."""

    expected = None

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [lr_scheduler.CosineAnnealingLR(optimizer, T_max=100)]
