"""The bases, with every default on, beside the rest of Lightning and its neighbours."""

import csv
from contextlib import redirect_stderr, redirect_stdout
from functools import partial
from pathlib import Path

import datasets
import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch import callbacks as stock
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from lightning.pytorch.tuner import Tuner
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.optim.swa_utils import get_ema_avg_fn

from lit_guide import ClassificationModule, GuideDataModule
from lit_guide.callbacks import Guard, MemoryReport
from tests.helpers import blobs, mlp, weights


def parts(module=None, data=None, **options):
    module = module or ClassificationModule(mlp(dropout=0.2), 3, lr=0.02, seed=0)
    data = data or GuideDataModule(blobs(80), test=blobs(9), batch_size=8)
    return pl.Trainer(**{"accelerator": "cpu", "max_epochs": 3, **options}), module, data


def fit(*arguments, **options):
    trainer, module, data = parts(*arguments, **options)
    trainer.fit(module, data)
    assert_calm(trainer)
    return trainer


def assert_calm(trainer):
    (guard,) = (callback for callback in trainer.callbacks if isinstance(callback, Guard))
    assert (guard.findings, guard.failed_checks) == ([], [])


def trained(trainer):
    return weights(trainer.lightning_module)


def test_tensorboard_gets_each_epochs_scores():
    trainer = fit(logger=TensorBoardLogger("logs"))
    events = EventAccumulator(trainer.logger.log_dir).Reload()
    for name in ("train_loss", "val_loss", "val_accuracy"):
        assert [event.step for event in events.Scalars(name)] == [8, 17, 26]
        assert events.Scalars(name)[-1].value == trainer.callback_metrics[name].item()
    assert Path(trainer.logger.log_dir, "checkpoints", "best.ckpt").is_file()


def test_csv_gets_the_scores_and_the_learning_rate():
    scheduler = partial(torch.optim.lr_scheduler.StepLR, step_size=1, gamma=0.5)
    module = ClassificationModule(mlp(), 3, lr=0.08, scheduler=scheduler, warmup_steps=2)
    trainer = fit(module, logger=CSVLogger("logs"), callbacks=[stock.LearningRateMonitor("epoch")])
    rows = list(
        csv.DictReader(Path(trainer.logger.log_dir, "metrics.csv").read_text().splitlines())
    )
    assert [float(row["lr-AdamW"]) for row in rows if row["lr-AdamW"]] == [0.04, 0.04, 0.02]
    assert len([row for row in rows if row["val_loss"]]) == 3


@pytest.mark.parametrize("bar", [stock.TQDMProgressBar, stock.RichProgressBar])
def test_output_in_a_file_has_each_report_on_a_line_of_its_own(bar):
    with (
        open("out.txt", "w", encoding="ascii", errors="replace") as file,
        redirect_stdout(file),
        redirect_stderr(file),
    ):
        trainer = fit(callbacks=[bar(), MemoryReport()])
    lines = Path("out.txt").read_text().splitlines()
    assert [line[:8] for line in lines if line.startswith("epoch ")] == [
        f"epoch {n} " for n in range(3)
    ]
    assert torch.equal(trained(trainer), trained(fit(enable_progress_bar=False)))


def test_early_stopping_ends_the_run_with_both_checkpoints():
    trainer = fit(
        callbacks=[stock.EarlyStopping("val_loss", min_delta=9, patience=1)], max_epochs=9
    )
    assert trainer.current_epoch == 2
    assert torch.load(trainer.checkpoint_callback.last_model_path)["global_step"] == 18
    assert Path(trainer.checkpoint_callback.best_model_path).is_file()


class WithBackbone(ClassificationModule):
    def __init__(self):
        torch.manual_seed(0)
        backbone = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh())
        super().__init__(nn.Sequential(backbone, nn.Linear(8, 3)), 3, lr=0.02, seed=0)

    @property
    def backbone(self):
        return self.model[0]


@pytest.mark.parametrize("epochs", [1, 3])
def test_backbone_finetuning_thaws_the_backbone_at_its_epoch(epochs):
    module = WithBackbone()
    fit(module, callbacks=[stock.BackboneFinetuning(1)], max_epochs=epochs)
    is_unchanged = torch.equal(module.backbone[0].weight, WithBackbone().backbone[0].weight)
    assert is_unchanged == (epochs == 1)


def test_weight_averaging_ends_with_the_average_of_the_steps():
    class Steps(pl.Callback):
        average = None

        def on_train_batch_end(self, trainer, module, *args):
            now = weights(module)
            self.average = now if self.average is None else 0.9 * self.average + 0.1 * now

    averaged = fit(callbacks=[stock.WeightAveraging(avg_fn=get_ema_avg_fn(0.9))])
    fit(callbacks=[steps := Steps()])
    torch.testing.assert_close(trained(averaged), steps.average, rtol=0, atol=1e-5)


def test_the_learning_rate_finder_sets_lr_and_leaves_no_trace():
    trainer, module, data = parts()
    Tuner(trainer).lr_find(module, datamodule=data, num_training=30, max_lr=0.5)
    assert module.lr != 0.02
    trainer.fit(module, data)
    assert_calm(trainer)
    direct = fit(ClassificationModule(mlp(dropout=0.2), 3, lr=module.lr, seed=0))
    assert torch.equal(trained(trainer), trained(direct))


def test_the_batch_size_finder_sets_batch_size_and_leaves_no_trace():
    trainer, module, data = parts()
    Tuner(trainer).scale_batch_size(module, datamodule=data, max_trials=3, init_val=4)
    assert data.batch_size != 8
    trainer.fit(module, data)
    assert_calm(trainer)
    direct = fit(data=GuideDataModule(blobs(80), batch_size=data.batch_size))
    assert torch.equal(trained(trainer), trained(direct))


def test_fast_dev_run_takes_one_step_and_writes_nothing():
    assert fit(fast_dev_run=True).global_step == 1
    assert list(Path().iterdir()) == []


@pytest.mark.filterwarnings("ignore:You requested to overfit")
def test_overfit_batches_trains_on_the_same_batches_every_epoch():
    class Inputs(pl.Callback):
        seen = ()

        def on_train_batch_start(self, trainer, module, batch, batch_idx):
            self.seen += (batch[0],)

    fit(callbacks=[inputs := Inputs()], overfit_batches=2)
    assert torch.equal(torch.stack(inputs.seen), torch.stack(inputs.seen[:2] * 3))


def test_barebones_trains_the_same_weights_and_writes_nothing():
    bare = fit(barebones=True)
    assert list(Path().iterdir()) == []
    assert torch.equal(trained(bare), trained(fit()))


def test_load_from_checkpoint_gives_the_best_epochs_score():
    trainer = fit()
    checkpoint = trainer.checkpoint_callback
    module = ClassificationModule.load_from_checkpoint(
        checkpoint.best_model_path, model=mlp(seed=5)
    )
    (scores,) = trainer.validate(module, trainer.datamodule)
    assert scores["val_loss"] == checkpoint.best_model_score.item()


class Keywords(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = mlp(dropout=0.2)

    def forward(self, x):
        return self.layers(x)


def test_a_hugging_face_dataset_trains_as_its_tensors_do():
    inputs, labels = blobs(80).tensors
    table = datasets.Dataset.from_dict({"x": inputs.tolist(), "labels": labels.tolist()})
    module = ClassificationModule(Keywords(), 3, lr=0.02, seed=0)
    from_table = fit(module, GuideDataModule(table.with_format("torch"), batch_size=8))
    assert torch.equal(trained(from_table), trained(fit()))


def test_a_hugging_face_dataset_of_lists_is_told_to_take_torch_format():
    inputs, labels = blobs(80).tensors
    table = datasets.Dataset.from_dict({"x": inputs.tolist(), "labels": labels.tolist()})
    with pytest.raises(ValueError, match=r"with_format\('torch'\)"):
        fit(ClassificationModule(Keywords(), 3), GuideDataModule(table, batch_size=8))
