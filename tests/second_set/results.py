"""Jobs for metric-carryover, monitor-direction, stale-checkpoint and unloadable-checkpoint."""

from collections import deque
from pathlib import Path

import numpy as np
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from torch import nn
from torchmetrics import MaxMetric, MetricCollection
from torchmetrics.classification import MulticlassAccuracy, MulticlassF1Score

from .pipelines import Job, PictureJob, Scored, TextJob, TwoLoaders


class Scorer(Callback):
    def __init__(self):
        self.metrics = MetricCollection({"acc": MulticlassAccuracy(3), "f1": MulticlassF1Score(3)})

    def on_fit_start(self, trainer, module):
        self.metrics.to(module.device)

    def on_validation_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.metrics.update(module(batch[0]), batch[1])

    def on_validation_epoch_end(self, trainer, module):
        module.log_dict(self.metrics.compute())


class NeverReset(PictureJob):
    """A callback computes its metric collection every epoch and never resets it."""

    expected = "metric-carryover"

    def trainer_options(self):
        return {"callbacks": [Scorer()]}


class OneMetricForTwoStages(Scored):
    """Training updates the metric that validation then computes."""

    expected = "metric-carryover"

    def training_step(self, batch, batch_idx):
        self.log("train_acc", self.accuracy(self(batch[0]).detach(), batch[1]))
        return self.loss(batch)


class OneMetricForTwoLoaders(TwoLoaders):
    """Reports a score per loader from one metric, which is not reset between them."""

    expected = "metric-carryover"

    def setup(self, stage):
        self.metrics = nn.ModuleList([MulticlassAccuracy(3)])

    def metric_for(self, index):
        return self.metrics[0]


class MetricPerLoader(TwoLoaders):
    """Has one metric per loader and resets them when validation starts."""

    expected = None

    def setup(self, stage):
        self.metrics = nn.ModuleList([MulticlassAccuracy(3), MulticlassAccuracy(3)])

    def metric_for(self, index):
        return self.metrics[index]


class BestSoFar(Scored):
    """Tracks the best accuracy in a metric that it never resets."""

    expected = None

    def setup(self, stage):
        self.best = MaxMetric()

    def on_validation_epoch_end(self):
        if not self.trainer.sanity_checking:
            self.best.update(self.accuracy.compute())
            self.log("val_acc_best", self.best.compute())
        super().on_validation_epoch_end()


class ResetByLightning(TextJob):
    """Logs the metric object, which leaves the reset to Lightning."""

    expected = None

    def setup(self, stage):
        self.f1 = MulticlassF1Score(3)

    def validation_step(self, batch, batch_idx):
        self.f1.update(self(batch[0]), batch[1])
        self.log("val_f1", self.f1)


class LowestAccuracyKept(Scored):
    """Checkpoints on accuracy with the default mode, which is min."""

    expected = "monitor-direction"

    def trainer_options(self):
        return {"callbacks": [ModelCheckpoint(monitor="val_acc")]}


class StopsWhenLossFalls(TextJob):
    """Its own configure_callbacks adds an early stop that maximizes the loss."""

    expected = "monitor-direction"

    def configure_callbacks(self):
        return [EarlyStopping("val_loss", mode="max", patience=2)]


class LowestMetricObjectKept(Scored):
    """Minimizes an accuracy object that is logged under a neutral name."""

    expected = "monitor-direction"

    def on_validation_epoch_end(self):
        self.log("val/main", self.accuracy)

    def trainer_options(self):
        return {"callbacks": [ModelCheckpoint(monitor="val/main", mode="min")]}


class NegatedLoss(Job):
    """Maximizes the negative of its loss."""

    expected = None

    def validation_step(self, batch, batch_idx):
        self.log("val_neg_loss", -self.loss(batch))

    def trainer_options(self):
        return {"callbacks": [ModelCheckpoint(monitor="val_neg_loss", mode="max")]}


class UnknownDirection(Job):
    """Minimizes a rising quantity of its own whose name gives no direction."""

    expected = None

    def validation_step(self, batch, batch_idx):
        self.log("val_spread", self(batch[0]).std())

    def trainer_options(self):
        return {"callbacks": [EarlyStopping("val_spread", mode="min", patience=5)]}


class AccuracyAndError(Scored):
    """Maximizes accuracy, and minimizes the error rate that it derives from it."""

    expected = None

    def on_validation_epoch_end(self):
        self.log("val_top1_error", 1 - self.accuracy.compute())
        super().on_validation_epoch_end()

    def trainer_options(self):
        stop = EarlyStopping("val_top1_error", mode="min")
        return {"callbacks": [ModelCheckpoint(monitor="val_acc", mode="max"), stop]}


class SavedBetweenValidations(Job):
    """Ranks a checkpoint every five steps by a score that is computed once per epoch."""

    expected = "stale-checkpoint"

    def trainer_options(self):
        saver = ModelCheckpoint(monitor="val_loss", every_n_train_steps=5, save_top_k=2)
        return {"callbacks": [saver]}


class ScoreNoLongerLogged(Job):
    """Scores only every second epoch, but ranks a checkpoint after each."""

    expected = "stale-checkpoint"

    def validation_step(self, batch, batch_idx):
        if self.current_epoch % 2 == 0:
            self.log("val_loss", self.loss(batch))

    def trainer_options(self):
        return {"callbacks": [ModelCheckpoint(monitor="val_loss", save_top_k=2)]}


class LastFallsBehind(PictureJob):
    """Saves every second epoch, so last.ckpt lacks the third and final one."""

    expected = "stale-checkpoint"

    def trainer_options(self):
        return {"callbacks": [ModelCheckpoint(every_n_epochs=2, save_last=True)]}


class SavedAtEachValidation(Job):
    """Validates twice per epoch and ranks a checkpoint each time."""

    expected = None

    def trainer_options(self):
        saver = ModelCheckpoint(monitor="val_loss", save_top_k=2)
        return {"callbacks": [saver], "val_check_interval": 4}


class StepwiseScore(TextJob):
    """Ranks a checkpoint every four steps by a score that is logged on every step."""

    expected = None

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.log("train_loss", loss)
        return loss

    def trainer_options(self):
        return {"callbacks": [ModelCheckpoint(monitor="train_loss", every_n_train_steps=4)]}


class BestAndLastApart(PictureJob):
    """Keeps the best checkpoint with one callback and last.ckpt with another."""

    expected = None

    def trainer_options(self):
        best = ModelCheckpoint(monitor="val_loss", filename="best")
        return {"callbacks": [best, ModelCheckpoint(save_last=True)]}


class Saving(Job):
    def trainer_options(self):
        return {"callbacks": [ModelCheckpoint()]}


class PathInHyperparameters(Saving):
    """Saves a Path inside a nested hyperparameter."""

    expected = "unloadable-checkpoint"

    def __init__(self):
        super().__init__()
        self.save_hyperparameters({"data": {"root": Path("data"), "folds": 5}})


class Tracker(Callback):
    def __init__(self, convert):
        self.convert, self.mean = convert, None

    def on_train_epoch_start(self, trainer, module):
        if trainer.current_epoch >= 1:
            self.mean = self.convert(np.mean([trainer.callback_metrics["val_loss"].item()]))

    def state_dict(self):
        return {"mean": self.mean}


class NumpyInCallbackState(Job):
    """From the second epoch, a callback's state holds a NumPy scalar."""

    expected = "unloadable-checkpoint"

    def trainer_options(self):
        return {"callbacks": [Tracker(lambda mean: mean), ModelCheckpoint()]}


class QueueInManualCheckpoint(TextJob):
    """Adds a deque to the checkpoint that it saves by hand after each epoch."""

    expected = "unloadable-checkpoint"

    def on_save_checkpoint(self, checkpoint):
        checkpoint["replay"] = deque([1, 2, 3], maxlen=8)

    def on_train_epoch_end(self):
        self.trainer.save_checkpoint("manual.ckpt")


class NothingSaved(Job):
    """Has a Path among its hyperparameters, but saves no checkpoint."""

    expected = None

    def __init__(self, root=Path("data")):
        super().__init__()
        self.save_hyperparameters({"root": root})


class PathMadeString(PathInHyperparameters):
    """Turns the Path in its hyperparameters into a string as the checkpoint is written."""

    expected = None

    def on_save_checkpoint(self, checkpoint):
        data = self.hparams.data
        checkpoint["hyper_parameters"] = {"data": {**data, "root": str(data["root"])}}


class FloatInCallbackState(Job):
    """A callback converts its NumPy scalar to a float before it keeps it."""

    expected = None

    def trainer_options(self):
        return {"callbacks": [Tracker(float), ModelCheckpoint()]}
