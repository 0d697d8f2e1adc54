"""The rule metric-carryover, on scores that are made by hand from counts."""

from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Subset
from torchmetrics import MeanMetric

from tests.checks.jobs import Job, assert_named, assert_sound
from tests.helpers import blobs

RULE = "metric-carryover"


class Counting(Job):
    """`clears` is when: at the "end" of validation, in its first "batch", or "never"."""

    def __init__(self, clears):
        super().__init__()
        self.clears = clears
        self.clear()

    def validation_step(self, batch, batch_idx):
        if self.clears == "batch" and batch_idx == 0:
            self.clear()
        self.count(self(batch[0]).argmax(1), batch[1])

    def on_validation_epoch_end(self):
        self.report()
        if self.clears == "end":
            self.clear()


class ConfusionBuffer(Counting):
    def clear(self):
        table = torch.zeros(3, 3, dtype=torch.long, device=self.device)
        self.register_buffer("table", table, persistent=False)

    def count(self, guesses, labels):
        self.table += torch.bincount(3 * labels + guesses, minlength=9).view(3, 3)

    def report(self):
        hits = self.table.diag()
        iou = hits / (self.table.sum(0) + self.table.sum(1) - hits)
        self.log("val_iou", iou.mean())


class Evaluator:
    def __init__(self):
        self.table = np.zeros((3, 3))

    def add(self, guesses, labels):
        np.add.at(self.table, (labels, guesses), 1)

    def scores(self):
        return {"val_accuracy": np.trace(self.table) / self.table.sum()}


class InAHelper(Counting):
    def clear(self):
        self.evaluator = Evaluator()

    def count(self, guesses, labels):
        self.evaluator.add(guesses.cpu().numpy(), labels.cpu().numpy())

    def report(self):
        for name, score in self.evaluator.scores().items():
            self.log(name, score)


class ByClass(Counting):
    def clear(self):
        self.both, self.either = torch.zeros(3), torch.zeros(3)

    def count(self, guesses, labels):
        guesses, labels = (nn.functional.one_hot(one.cpu(), 3) for one in (guesses, labels))
        self.both = self.both + (guesses & labels).sum(0)
        self.either = self.either + (guesses | labels).sum(0)

    def mean_iou(self):
        return (self.both / self.either).mean()

    def report(self):
        self.log("val_iou", self.mean_iou())


class ByThreshold(Counting):
    def clear(self):
        self.tables = {0.5: torch.zeros(3)}

    def count(self, guesses, labels):
        self.tables[0.5] += torch.bincount(guesses.cpu(), minlength=3)

    def report(self):
        self.log("val_share", self.tables[0.5][0] / self.tables[0.5].sum())


class F1(Counting):
    def clear(self):
        self.hits = self.alarms = self.misses = 0

    def count(self, guesses, labels):
        self.hits += int(((guesses > 0) & (labels > 0)).sum())
        self.alarms += int(((guesses > 0) & (labels == 0)).sum())
        self.misses += int(((guesses == 0) & (labels > 0)).sum())

    def report(self):
        self.log("val_f1", 2 * self.hits / (2 * self.hits + self.alarms + self.misses + 1e-9))


class Precision(F1):
    def report(self):
        self.log("val_precision", self.hits / (self.hits + self.alarms + 1e-9))


class RareAlarms(Precision):
    def validation_step(self, batch, batch_idx):
        super().validation_step(batch, batch_idx)
        self.alarms += batch_idx > 0

    def count(self, guesses, labels):
        self.hits += int(labels.sum()) + self.current_epoch


KINDS = {ConfusionBuffer: "table", InAHelper: "evaluator.table", ByClass: "either"}
KINDS |= {F1: "hits", Precision: "hits", RareAlarms: "hits", ByThreshold: "tables[0.5]"}


@pytest.mark.parametrize("kind", KINDS)
def test_counts_that_are_never_cleared_are_named(kind):
    assert_named(RULE, partial(kind, "never"), where=KINDS[kind])


@pytest.mark.parametrize("clears", ["end", "batch"])
@pytest.mark.parametrize("kind", KINDS)
def test_counts_that_are_cleared_are_sound(kind, clears):
    assert_sound(partial(kind, clears))


class NotLogged(ConfusionBuffer):
    def report(self):
        self.class_weights = torch.log(2 + self.table.sum(1))
        self.log("val_classes", 3.5)


class OnlyCounted(ConfusionBuffer):
    def report(self):
        self.log("samples_scored", self.table.sum().float())


class Router(nn.Linear):
    def __init__(self):
        super().__init__(4, 3)
        self.register_buffer("load", torch.zeros(3), persistent=False)

    def forward(self, inputs):
        scores = super().forward(inputs)
        self.load += torch.bincount(scores.argmax(1), minlength=3)
        return scores


class Overwritten(Job):
    def __init__(self):
        super().__init__()
        self.confidence = torch.zeros(32)

    def validation_step(self, batch, batch_idx):
        best = self(batch[0]).softmax(1).amax(1)
        self.confidence[8 * batch_idx : 8 * batch_idx + 8] = best.cpu()

    def on_validation_epoch_end(self):
        self.log("val_confidence", self.confidence.mean())


class ByEpoch(Job):
    def __init__(self):
        super().__init__()
        self.curve = np.zeros(3)

    def validation_step(self, batch, batch_idx):
        if not self.trainer.sanity_checking:
            self.curve[self.current_epoch] += self.loss(batch).item()

    def on_validation_epoch_end(self):
        self.log("val_loss", self.curve[self.current_epoch] / 4)


class Ensemble(Overwritten):
    def validation_step(self, batch, batch_idx):
        self.confidence[8 * batch_idx : 8 * batch_idx + 8] += self(batch[0]).softmax(1)[:, 0].cpu()


class EnsembleOnASubset(Ensemble):
    def __init__(self):
        super().__init__()
        self.confidence = torch.zeros(48)

    def val_dataloader(self):
        return DataLoader(Subset(blobs(48, seed=1), range(32)), batch_size=8)


class LoggedInTestOnly(ConfusionBuffer):
    def on_validation_epoch_end(self):
        pass

    def on_test_start(self):
        self.clear()

    def on_test_epoch_end(self):
        self.report()


class BesideAMetricWithTheSameMethod(InAHelper):
    def __init__(self):
        super().__init__("never")
        self.mean = MeanMetric()
        self.mean.scores = self.mean.compute

    def report(self):
        self.mean.update(0.5)
        self.log("val_mean", self.mean.scores())
        self.mean.reset()


class ClearedAsEachLoaderBegins(Job):
    def __init__(self):
        super().__init__()
        self.guesses = {0: torch.zeros(3), 1: torch.zeros(3)}

    def val_dataloader(self):
        return [DataLoader(blobs(32, seed=seed), batch_size=8) for seed in (1, 2)]

    def validation_step(self, batch, batch_idx, dataloader_idx):
        if batch_idx == 0:
            self.guesses[dataloader_idx].zero_()
        self.guesses[dataloader_idx] += torch.bincount(batch[1].cpu(), minlength=3)
        self.guesses[dataloader_idx] += self.current_epoch

    def on_validation_epoch_end(self):
        self.log("val_share", self.guesses[1][0] / self.guesses[1].sum())


class ClearedToEpsilon(ByClass):
    def clear(self):
        self.both, self.either = torch.zeros(3), torch.full((3,), 1e-6)

    def trainer_options(self):
        return {"num_sanity_val_steps": 0}


@pytest.mark.parametrize(
    "build",
    [
        partial(NotLogged, "never"),
        partial(OnlyCounted, "never"),
        partial(ClearedToEpsilon, "end"),
        Overwritten,
        ByEpoch,
        Ensemble,
        EnsembleOnASubset,
        partial(LoggedInTestOnly, "never"),
        BesideAMetricWithTheSameMethod,
        ClearedAsEachLoaderBegins,
        lambda: Job(Router()),
    ],
)
def test_an_array_that_spoils_no_score_may_last(build):
    assert_sound(build)


class CountsSamples(Job):
    """`scores` has one for each epoch, in which `seen` grows by 60 and `hits` reaches 21."""

    def __init__(self, scores):
        super().__init__()
        self.scores, self.seen, self.hits = scores, 0, 0

    def train_dataloader(self):
        return DataLoader(blobs(60), batch_size=8, shuffle=True)

    def training_step(self, batch, batch_idx):
        self.seen += len(batch[0])
        self.hits += batch_idx % 7
        return self.loss(batch)

    def on_train_epoch_end(self):
        self.log("score", self.scores[self.current_epoch])
        self.hits = 0


def test_a_counter_is_not_paired_with_counts_that_are_cleared():
    assert_sound(partial(CountsSamples, [0.5, 120 / (120 + 21), 0.5]))


def test_a_score_that_fits_a_counter_once_in_a_long_run_is_chance():
    assert_sound(partial(CountsSamples, [0.5, 0.5, 0.5, 240 / 21, 0.5, 360 / 21]), max_epochs=6)


def test_a_total_that_is_logged_only_from_a_later_epoch_on_is_named():
    assert_named(RULE, partial(CountsSamples, [0.5, 0.5, 0.5, 240 / 21, 300 / 21]), max_epochs=5)


def test_a_rising_score_that_one_batch_overwrites_is_sound():
    class KeepsTheLatest(Job):
        def val_dataloader(self):
            return DataLoader(blobs(97, seed=1), batch_size=97)

        def validation_step(self, batch, batch_idx):
            self.accuracy = (self(batch[0]).argmax(1) == batch[1]).float().mean()
            self.log("val_accuracy", self.accuracy)

    assert_sound(KeepsTheLatest)


class Accuracy(Counting):
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.05)

    def clear(self):
        self.hits = self.seen = 0

    def count(self, guesses, labels):
        self.hits += int((guesses == labels).sum())
        self.seen += len(labels)

    def report(self):
        self.log("val_accuracy", self.hits / self.seen)


@pytest.mark.parametrize("sanity_batches", [1, 2])
def test_a_first_batch_that_clears_a_total_may_outdo_the_sanity_check(sanity_batches):
    assert_sound(partial(Accuracy, "batch"), num_sanity_val_steps=sanity_batches)
    assert_named(RULE, partial(Accuracy, "never"), num_sanity_val_steps=sanity_batches)


def test_a_total_is_named_if_only_its_count_starts_anew():
    class Forgets(Job):
        def __init__(self):
            super().__init__()
            self.total = self.batches = 0

        def validation_step(self, batch, batch_idx):
            self.total += self.loss(batch).item()
            self.batches = batch_idx + 1

        def on_validation_epoch_end(self):
            self.log("val_loss", self.total / self.batches)

    assert_named(RULE, Forgets, where="total")


def test_a_first_batch_may_outdo_a_sanity_check_of_the_whole_set():
    class Small(Accuracy):
        def count(self, guesses, labels):
            self.hits += 1 if self.trainer.sanity_checking else 7
            self.seen += len(labels)

    assert_sound(partial(Small, "batch"), limit_val_batches=2)


def test_a_first_batch_may_outdo_a_short_epoch_again_and_again():
    class Improves(Accuracy):
        def count(self, guesses, labels):
            self.hits += 3**self.current_epoch
            self.seen += 50

    options = {"limit_val_batches": 2, "num_sanity_val_steps": 0, "max_epochs": 4}
    assert_sound(partial(Improves, "batch"), **options)
