"""Epoch scores equal a hand calculation over all samples."""

import csv

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import EarlyStopping
from lightning.pytorch.loggers import CSVLogger
from torch.nn import functional
from torch.optim import SGD
from torchmetrics import MetricCollection
from torchmetrics.classification import MulticlassConfusionMatrix, MulticlassRecall

from lit_guide import ClassificationModule, GuideModule
from tests.helpers import blobs, mlp, quiet_trainer
from tests.module.jobs import classifier, fit, loader


def by_hand(network, size, seed=0):
    inputs, labels = blobs(size, seed=seed).tensors
    logits = network(inputs).detach()
    accuracy = (logits.argmax(1) == labels).sum().item() / size
    return pytest.approx([functional.cross_entropy(logits, labels).item(), accuracy], abs=1e-6)


def scores(logged, stage, suffix=""):
    return [float(logged[f"{stage}_{name}{suffix}"]) for name in ("loss", "accuracy")]


def test_a_short_last_batch_is_not_overweighted():
    module = classifier(optimizer=lambda parameters: SGD(parameters, lr=0.0), accumulate=2)
    trainer = fit(module, loader(33), loader(17, seed=1), max_epochs=2)
    assert scores(trainer.callback_metrics, "train") == by_hand(mlp(), 33)
    assert scores(trainer.callback_metrics, "val") == by_hand(mlp(), 17, seed=1)
    (tested,) = trainer.test(module, loader(9, seed=2))
    assert scores(tested, "test") == by_hand(mlp(), 9, seed=2)
    assert set(tested) == {"test_loss", "test_accuracy"}


@pytest.mark.parametrize("interval", [1.0, 2])
def test_each_validation_starts_afresh(interval):
    class Comparing(Callback):
        compared = 0

        def on_validation_epoch_end(self, trainer, module):
            if not trainer.sanity_checking:
                assert scores(trainer.callback_metrics, "val") == by_hand(module.model, 17, seed=1)
                self.compared += 1

    comparing = Comparing()
    options = {"max_epochs": 3, "val_check_interval": interval, "callbacks": [comparing]}
    fit(classifier(lr=0.05), loader(32), loader(17, seed=1), **options)
    assert comparing.compared == (3 if interval == 1.0 else 6)


def test_each_loader_has_its_own_scores():
    results = quiet_trainer().validate(classifier(), [loader(17, seed=1), loader(30, seed=2)])
    assert scores(results[0], "val", "/dataloader_idx_0") == by_hand(mlp(), 17, seed=1)
    assert scores(results[1], "val", "/dataloader_idx_1") == by_hand(mlp(), 30, seed=2)
    assert [len(result) for result in results] == [2, 2]


def test_the_logger_gets_every_score(tmp_path):
    logger = CSVLogger(tmp_path)
    fit(classifier(), loader(), [loader(), loader()], logger=logger, log_every_n_steps=2)
    with open(f"{logger.log_dir}/metrics.csv") as file:
        rows = list(csv.DictReader(file))
    assert [row["step"] for row in rows if row["train_loss_step"]] == ["1", "3"]
    assert {"train_loss", "train_accuracy", "val_loss/dataloader_idx_1"} <= set(rows[0])


def test_metrics_with_several_values_get_a_key_for_each():
    shared = MetricCollection(
        {"recall": MulticlassRecall(3, average=None), "confusion": MulticlassConfusionMatrix(3)}
    )

    class Detailed(ClassificationModule):
        def configure_metrics(self):
            return shared

    trainer = fit(module := Detailed(mlp(), 3), loader(), loader(30, seed=1))
    inputs, labels = blobs(30, seed=1).tensors
    guesses = module(inputs).argmax(1)
    logged = trainer.callback_metrics
    assert logged["val_recall_2"] == pytest.approx((guesses[labels == 2] == 2).float().mean())
    assert logged["val_confusion_1_0"] == ((labels == 1) & (guesses == 0)).sum()


def test_count_defaults_to_the_batch_size_of_a_nested_batch():
    class Mean(GuideModule):
        def step(self, batch):
            return batch["inner"][0].mean()

    batches = [{"names": ["a"] * n, "inner": [torch.full((n, 2), float(n))]} for n in (3, 1)]
    assert quiet_trainer().validate(Mean(), iter(batches)) == [{"val_loss": 2.5}]


def test_early_stopping_sees_the_scores():
    stopping = EarlyStopping("val_loss", min_delta=100, patience=1)
    assert (
        fit(classifier(), loader(), loader(), max_epochs=9, callbacks=[stopping]).current_epoch == 2
    )


def test_metrics_stay_out_of_the_state_dict():
    module = classifier()
    fit(module, loader(), loader())
    assert list(module.state_dict()) == [f"model.{key}" for key in mlp().state_dict()]


def test_a_score_that_the_users_step_logs_is_kept():
    class Penalized(ClassificationModule):
        def validation_step(self, batch, batch_idx):
            self.log("val_loss", super().validation_step(batch, batch_idx) + 100)

    (logged,) = quiet_trainer().validate(Penalized(mlp(), 3), loader(16))
    loss, accuracy = scores(logged, "val")
    assert [loss - 100, accuracy] == pytest.approx(by_hand(mlp(), 16).expected, abs=1e-4)


def test_the_count_of_a_detection_batch_is_its_number_of_images():
    class Counting(GuideModule):
        def step(self, batch):
            return torch.tensor(float(len(batch[0])))

    batches = [([torch.ones(3, 2, 2)] * n, [{"boxes": torch.ones(5, 4)}] * n) for n in (3, 1)]
    assert quiet_trainer().validate(Counting(), iter(batches)) == [{"val_loss": 2.5}]
    with pytest.warns(UserWarning, match="differ in length"):
        quiet_trainer().validate(Counting(), iter([[torch.ones(3), torch.ones(5)]]))
