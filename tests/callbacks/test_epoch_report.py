"""EpochReport's line."""

import re

import pytest
import torch
from torch import nn

from lit_guide import ClassificationModule
from lit_guide.callbacks import Checkpoint, EpochReport
from tests.callbacks.jobs import Plain, Scripted, fit
from tests.helpers import blobs, mlp


@pytest.fixture
def lines(capsys):
    """Reads each epoch's line as a dict of its fields."""

    def read():
        found = re.findall(r"^(epoch .*)  \d+\.\ds$", capsys.readouterr().out, re.MULTILINE)
        return [dict(re.findall(r"(\S+) +(\S+)", line)) for line in found]

    return read


class Slope(Plain):
    """Its four batches have gradients of 1, 2, 3 and 4 in each of four weights."""

    def __init__(self):
        super().__init__(nn.Linear(4, 1, bias=False))

    def training_step(self, batch, batch_idx):
        return self.net.weight.sum() * (batch_idx + 1)


def test_a_line_holds_the_epochs_scores_with_losses_first(lines):
    module = ClassificationModule(mlp(), 3, lr=1e-12, clip_norm=None)
    fit(module, EpochReport())
    expected = {"epoch": "0"}
    for stage, size in [("train", 16), ("val", 8)]:
        inputs, labels = blobs(size).tensors
        logits = mlp()(inputs)
        expected[f"{stage}_loss"] = f"{nn.functional.cross_entropy(logits, labels):.4f}"
        expected[f"{stage}_accuracy"] = f"{(logits.argmax(1) == labels).float().mean():.4f}"
    (line,) = lines()
    assert line == {**expected, "lr": "1.00e-12"}
    assert list(line)[:3] == ["epoch", "train_loss", "val_loss"]


def test_an_epoch_without_validation_shows_no_old_score(lines):
    fit(Scripted(2, 1e-5), EpochReport(), max_epochs=4, check_val_every_n_epoch=2)
    assert [line.get("val_loss") for line in lines()] == [None, "2.0000", None, "1.00e-05"]


def test_what_the_module_logs_at_the_epochs_end_is_in_that_epochs_line(lines):
    class Job(Plain):
        def on_train_epoch_end(self):
            self.log("late", float(self.current_epoch))

    fit(Job(), EpochReport(), max_epochs=2)
    assert [line["late"] for line in lines()] == ["0.0000", "1.0000"]


def test_a_score_logged_by_step_and_by_epoch_is_shown_once_as_the_mean(lines):
    class Job(Slope):
        def training_step(self, batch, batch_idx):
            self.log("index", float(batch_idx), on_step=True, on_epoch=True)
            return super().training_step(batch, batch_idx)

    fit(Job(), EpochReport(), validate=False)
    assert lines() == [{"epoch": "0", "index": "1.5000", "lr": "1.00e-01"}]


@pytest.mark.parametrize("number", [float, torch.tensor])
def test_the_rates_are_those_that_the_epoch_used(number, lines):
    class Job(Plain):
        def configure_optimizers(self):
            parts = [(self.net[0], 0.1), (self.net[3], 0.4)]
            groups = [{"params": part.parameters(), "lr": number(lr)} for part, lr in parts]
            optimizer = torch.optim.SGD(groups)
            return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]

    fit(Job(), EpochReport(), max_epochs=2)
    assert [line["lr"] for line in lines()] == ["1.00e-01/4.00e-01", "5.00e-02/2.00e-01"]


@pytest.mark.parametrize(
    ("options", "share"),
    [
        ({}, None),
        ({"gradient_clip_val": 3.5}, "75%"),
        ({"gradient_clip_val": 3.5, "gradient_clip_algorithm": "value"}, "25%"),
        ({"gradient_clip_val": 3.5, "accumulate_grad_batches": 2}, "50%"),
    ],
)
def test_the_share_of_steps_clipped(options, share, lines):
    fit(Slope(), EpochReport(), max_epochs=2, validate=False, **options)
    assert [line.get("clipped") for line in lines()] == [share, share]


@pytest.mark.parametrize(("limit", "share"), [(1e-6, "100%"), (1e6, "0%")])
def test_the_bases_clipping_is_counted(limit, share, lines):
    fit(ClassificationModule(mlp(), 3, clip_norm=limit), EpochReport())
    assert lines()[0]["clipped"] == share


def test_a_resumed_run_goes_on_counting(lines):
    fit(Plain(), Checkpoint("run"), max_epochs=2)
    fit(Plain(), Checkpoint("run"), EpochReport(), max_epochs=4, ckpt_path="last")
    assert [line["epoch"] for line in lines()] == ["2", "3"]
