import copy
import pickle

import lightning.pytorch as pl
import pytest
import torch
import torchmetrics as tm
from torch import nn
from torch.utils.data import DataLoader
from torchmetrics.functional.classification import multiclass_accuracy

from lit_guide.callbacks import Guard
from tests.checks.jobs import Job, assert_named, assert_sound, run_job
from tests.helpers import quiet_trainer

RULE = "metric-carryover"


def accuracy():
    return tm.Accuracy("multiclass", num_classes=3)


def collection():
    options = {"task": "multiclass", "num_classes": 3, "average": "macro"}
    return tm.MetricCollection([tm.Precision(**options), tm.Recall(**options)])


class Twin(Job):
    """Makes its mistake only if it is faulty."""

    def __init__(self, faulty=False):
        super().__init__()
        self.faulty = faulty
        self.score = accuracy()


class NeverReset(Twin):
    def validation_step(self, batch, batch_idx):
        self.score.update(self(batch[0]), batch[1])

    def on_validation_epoch_end(self):
        self.log("val_acc", self.score.compute())
        if not self.forgets():
            self.score.reset()

    def forgets(self):
        return self.faulty


class SanityLeftovers(NeverReset):
    def forgets(self):
        return self.faulty and self.trainer.sanity_checking


class StopsResettingLate(NeverReset):
    def forgets(self):
        return self.faulty and self.current_epoch >= 1


class SharedByStages(Twin):
    def __init__(self, faulty=False):
        super().__init__(faulty)
        self.train_score = self.score if faulty else accuracy()

    def training_step(self, batch, batch_idx):
        self.train_score(self(batch[0]), batch[1])
        self.log("train_acc", self.train_score)
        return self.loss(batch)

    def validation_step(self, batch, batch_idx):
        self.score(self(batch[0]), batch[1])
        self.log("val_acc", self.score)


class SharedByLoaders(Twin):
    def __init__(self, faulty=False):
        super().__init__(faulty)
        self.scores = nn.ModuleList([self.score, self.score if faulty else accuracy()])

    def val_dataloader(self):
        return [super().val_dataloader(), super().val_dataloader()]

    def validation_step(self, batch, batch_idx, dataloader_idx):
        self.scores[dataloader_idx].update(self(batch[0]), batch[1])
        self.log("val_acc", self.scores[dataloader_idx])


class NestedCollection(Twin):
    def __init__(self, faulty=False):
        super().__init__(faulty)
        self.scores = nn.ModuleDict({"fit": collection()})

    def training_step(self, batch, batch_idx):
        self.scores["fit"].update(self(batch[0]), batch[1])
        return self.loss(batch)

    def on_train_epoch_end(self):
        self.log_dict(self.scores["fit"].compute())
        if not self.faulty:
            self.scores["fit"].reset()


class Scorer(pl.Callback):
    def __init__(self, faulty):
        self.faulty, self.scores = faulty, {"val": {"loss": tm.MeanMetric()}}

    def on_fit_start(self, trainer, module):
        self.scores["val"]["loss"].to(module.device)

    def on_validation_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.scores["val"]["loss"](batch[0].mean())

    def on_validation_epoch_end(self, trainer, module):
        module.log("mean", self.scores["val"]["loss"].compute())
        if not self.faulty:
            self.scores["val"]["loss"].reset()


class InCallback(Twin):
    def trainer_options(self):
        return {"callbacks": [Scorer(self.faulty)]}


class LeftForTheTest(Twin):
    def validation_step(self, batch, batch_idx):
        self.log("val_acc", self.score(self(batch[0]), batch[1]))

    def on_test_start(self):
        if not self.faulty:
            self.score.reset()

    def test_step(self, batch, batch_idx):
        self.score.update(self(batch[0]), batch[1])
        self.log("test_acc", self.score)

    def run(self, trainer):
        trainer.fit(self)
        trainer.test(self, self.val_dataloader(), verbose=False)


class Totals(Twin):
    loss_sum = seen = 0

    def validation_step(self, batch, batch_idx):
        if batch_idx == 0 and not self.faulty:
            self.loss_sum = self.seen = 0
        self.loss_sum += self.loss(batch) * 8
        self.seen += 8

    def on_validation_epoch_end(self):
        self.log("val_loss", self.loss_sum / self.seen)


class Meter:
    def __init__(self):
        self.total, self.count = 0.0, 0


class TrainingMeter(Twin):
    def on_train_epoch_start(self):
        if not self.faulty or self.current_epoch == 0:
            self.meter = Meter()

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.meter.total += loss.item()
        self.meter.count += 1
        return loss

    def on_train_epoch_end(self):
        self.log("train_loss", self.meter.total / self.meter.count)


class NamedLikeAClock(Twin):
    sentiment_loss = 0

    def validation_step(self, batch, batch_idx):
        if batch_idx == 0 and not self.faulty:
            self.sentiment_loss = 0
        self.sentiment_loss += self.loss(batch)

    def on_validation_epoch_end(self):
        self.log("val_loss", self.sentiment_loss / 4)


class Outputs(Twin):
    def __init__(self, faulty=False):
        super().__init__(faulty)
        self.outputs = []

    def validation_step(self, batch, batch_idx):
        self.outputs.append({"hits": self(batch[0]).argmax(1) == batch[1]})

    def on_validation_epoch_end(self):
        self.log("val_acc", torch.cat([output["hits"] for output in self.outputs]).float().mean())
        if not self.faulty:
            self.outputs.clear()


CULPRITS = {
    NeverReset: "score",
    SanityLeftovers: "the sanity check",
    StopsResettingLate: "earlier epochs",
    SharedByStages: "from training",
    SharedByLoaders: "another loader",
    NestedCollection: "scores.fit.Multiclass",
    InCallback: "Scorer.scores['val']['loss']",
    LeftForTheTest: "an earlier Trainer call",
    Totals: "loss_sum",
    TrainingMeter: "meter.total",
    NamedLikeAClock: "sentiment_loss",
    Outputs: "outputs",
}


@pytest.mark.parametrize("job", CULPRITS)
def test_state_that_spills_over_is_named(job):
    assert_named(RULE, lambda: job(faulty=True), where=CULPRITS[job])


@pytest.mark.parametrize("job", CULPRITS)
def test_state_that_is_cleared_is_sound(job):
    assert not [hint for hint in assert_sound(job) if hint.rule == RULE]


class BestSoFar(NeverReset):
    def __init__(self):
        super().__init__()
        self.peak, self.over_epochs = tm.MaxMetric(), tm.MeanMetric()
        self.tracker = tm.MetricTracker(accuracy())

    def on_validation_epoch_start(self):
        self.tracker.increment()

    def validation_step(self, batch, batch_idx):
        super().validation_step(batch, batch_idx)
        self.tracker.update(self(batch[0]), batch[1])
        self.peak(self.loss(batch))

    def on_validation_epoch_end(self):
        self.over_epochs(self.score.compute())
        self.log_dict({"peak": self.peak.compute(), "mean": self.over_epochs.compute()})
        self.log("tracked", self.tracker.compute())
        super().on_validation_epoch_end()


class BatchValuesOnly(Twin):
    def loss(self, batch):
        self.log("acc", self.score(self(batch[0]), batch[1]))
        return super().loss(batch)


class Windows(Twin):
    def __init__(self):
        super().__init__()
        self.recent, self.samples = tm.RunningMean(window=5), tm.SumMetric()

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.recent.update(loss.detach())
        self.samples.update(8)
        self.score.update(self(batch[0]), batch[1])
        self.log_dict({name: getattr(self, name).compute() for name in ("recent", "samples")})
        self.log("windowed", self.score.compute())
        if self.global_step % 10 == 9:
            self.score.reset()
        return loss


class CountersAndHistories(Twin):
    def __init__(self):
        super().__init__()
        self.samples, self.steps, self.losses, self.val_losses = 0, 0, [], []

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.samples, self.steps = self.samples + 8, self.steps + 1
        self.losses.append(loss.item())
        return loss

    def validation_step(self, batch, batch_idx):
        self.val_losses.append(self.loss(batch).item())

    def on_validation_epoch_end(self):
        self.log_dict({"val_loss": sum(self.val_losses[-4:]) / 4, "n": len(self.val_losses) / 1})

    def on_train_epoch_end(self):
        self.log_dict({"samples": float(self.samples), "lowest": min(self.losses)})


class KeepsHistoryOnRequest(CountersAndHistories):
    keeps_history = True

    def on_validation_epoch_end(self):
        if self.val_losses:
            self.log("val_loss", self.val_losses[-1])
        if not self.keeps_history:
            self.val_losses.clear()


class CopiedMidRun(NeverReset):
    def on_train_epoch_end(self):
        for twin in (copy.deepcopy(self.score), pickle.loads(pickle.dumps(self.score))):
            twin.update(torch.tensor([1]), torch.tensor([1]))
            assert (twin.update_count, self.score.update_count) == (1, 0)


@pytest.mark.parametrize(
    "job",
    [
        BestSoFar,
        BatchValuesOnly,
        Windows,
        CountersAndHistories,
        KeepsHistoryOnRequest,
        CopiedMidRun,
    ],
)
def test_state_that_is_meant_to_last_is_sound(job):
    assert_sound(job)


class Rewards:
    def __init__(self):
        self.values, self.size = [], 20

    def recent(self):
        return self.values[-self.size :]


class Smoothed(Job):
    """Logs the mean of a window that takes more than two epochs to fill."""

    def __init__(self):
        super().__init__()
        self.losses, self.rewards = [], Rewards()

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.losses.append(loss.item())
        self.rewards.values.append(-loss.item())
        self.log("smooth_loss", torch.tensor(self.losses[-20:]).mean())
        self.log("reward", torch.tensor(self.rewards.recent()).mean())
        return loss


def test_a_window_that_has_yet_to_fill_is_sound():
    assert_sound(Smoothed)


def test_a_mean_of_the_whole_list_is_named_once_it_outgrows_the_window():
    class AlsoWhole(Smoothed):
        def on_train_epoch_end(self):
            self.log("train_loss", torch.tensor(self.losses).mean())

    assert assert_named(RULE, AlsoWhole, where="losses").step == 24


class SlicesNearby(Job):
    def __init__(self):
        super().__init__()
        self.losses, self.shown = [], 5

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        each = loss.detach().expand(3)
        self.losses.append(each[-1:].item())
        self.log("recent", sum(self.losses[-self.shown :]) + sum(self.losses[:3]))
        return loss

    def on_train_epoch_end(self):
        self.log("train_loss", torch.tensor(self.losses).mean())


def test_other_slices_do_not_hide_a_mean_of_the_whole_list():
    assert assert_named(RULE, SlicesNearby, where="losses").step == 16


def mean_of_latest(values, count):
    return sum(values[-count:]) / len(values[-count:])


class MovingMean(Job):
    """Each subclass takes its mean over at most 100 values."""

    def __init__(self):
        super().__init__()
        self.losses, self.config, self.size = [], {"size": 100}, 100

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.losses.append(loss.item())
        self.log("smooth_loss", torch.tensor(self.recent()).mean())
        return loss


class ByKey(MovingMean):
    def recent(self):
        return self.losses[-self.config["size"] :]


class FromAStart(MovingMean):
    def recent(self):
        values = torch.tensor(self.losses)
        self.start = max(0, len(values) - 100)
        return values[self.start :].tolist()


class InAFunction(MovingMean):
    def recent(self):
        return [mean_of_latest(self.losses, 100)]


class InAProperty(MovingMean):
    @property
    def latest(self):
        return self.losses[-min(100, len(self.losses)) :]

    def recent(self):
        return self.latest


class Deletes(MovingMean):
    def recent(self):
        del self.losses[: -self.size]
        return self.losses


class Pops(MovingMean):
    def recent(self):
        if len(self.losses) > 100:
            self.losses.pop(0)
        return self.losses


class Shifts(MovingMean):
    def recent(self):
        if len(self.losses) > 100:
            self.losses = self.losses[1:]
        return self.losses


class StartsOver(MovingMean):
    def recent(self):
        if len(self.losses) > 100:
            self.losses = []
        return self.losses or [0.0]


@pytest.mark.parametrize("job", MovingMean.__subclasses__())
def test_a_window_is_sound_however_it_is_written(job):
    assert_sound(job)


@pytest.mark.parametrize(
    ("body", "is_named"),
    [
        ("self.losses[-100:]", False),
        ("self.losses[99:] and self.losses.pop(0)", False),
        ("0", True),
    ],
)
def test_without_source_only_a_list_that_may_be_cut_is_excused(body, is_named):
    recent = eval(f"lambda self: [{body}, self.losses][1]")
    job = type("Typed", (Job,), {"recent": recent, "training_step": MovingMean.training_step})

    def build():
        built = job()
        built.losses = []
        return built

    assert_named(RULE, build) if is_named else assert_sound(build)


def twice(build):
    """The job, fitted and validated once more by another Trainer."""

    def run(job, trainer):
        first = quiet_trainer(max_epochs=3)
        first.fit(job)
        trainer.fit(job)
        trainer.validate(job, verbose=False)

    return type(build.__name__, (build,), {"run": run})


@pytest.mark.parametrize("job", [BestSoFar, Windows, CountersAndHistories])
def test_state_that_is_meant_to_last_is_sound_in_later_calls(job):
    assert_sound(twice(job))


@pytest.mark.parametrize("limit_val_batches", [0, 1])
def test_a_window_that_closes_with_an_epoch_of_a_later_fit_is_sound(limit_val_batches):
    class GoesOn(Windows):
        def run(self, trainer):
            trainer.fit(self)
            trainer.fit_loop.max_epochs = 7
            trainer.fit(self)

    assert_sound(GoesOn, max_epochs=4, limit_val_batches=limit_val_batches)


def test_a_mean_that_is_left_for_a_test_of_one_batch_is_named():
    class LeavesAMean(LeftForTheTest):
        def __init__(self):
            super().__init__(faulty=True)
            self.score = tm.MeanMetric()

        def validation_step(self, batch, batch_idx):
            self.score.update(self.loss(batch))

        def test_step(self, batch, batch_idx):
            self.score.update(self.loss(batch))
            self.log("test_loss", self.score)

    assert_named(RULE, LeavesAMean, where="an earlier Trainer call", limit_test_batches=1)


class Averaged(Job):
    """Takes the mean of one stage's losses, of every batch or only of the first."""

    def __init__(self, stage, resets=False, first_only=False):
        super().__init__()
        self.stage, self.resets, self.first_only = stage, resets, first_only
        self.mean = tm.MeanMetric()

    def training_step(self, batch, batch_idx):
        return self.noted("train", self.loss(batch), batch_idx)

    def validation_step(self, batch, batch_idx):
        self.noted("val", self.loss(batch), batch_idx)

    def noted(self, stage, loss, batch_idx):
        if stage == self.stage and not (self.first_only and batch_idx):
            self.mean.update(loss.detach())
        return loss

    def on_train_epoch_end(self):
        self.score("train")

    def on_validation_epoch_end(self):
        self.score("val")

    def score(self, stage):
        if stage == self.stage:
            self.log("mean", self.mean.compute())
            if self.resets:
                self.mean.reset()


class FullBatch(Averaged):
    def train_dataloader(self):
        return DataLoader(super().train_dataloader().dataset, 1000, shuffle=True)

    def val_dataloader(self):
        return DataLoader(super().val_dataloader().dataset, 1000)


@pytest.mark.parametrize("sanity_steps", [0, 2])
def test_a_mean_over_evaluations_of_one_batch_is_named_unless_it_is_reset(sanity_steps):
    assert_named(RULE, lambda: FullBatch("val"), where="mean", num_sanity_val_steps=sanity_steps)
    assert_sound(lambda: FullBatch("val", resets=True), num_sanity_val_steps=sanity_steps)


def test_a_limit_that_cuts_nothing_does_not_hide_that_mean():
    assert_named(RULE, lambda: FullBatch("val"), limit_val_batches=5)


def test_a_window_over_training_epochs_of_one_batch_is_sound():
    class Windowed(FullBatch):
        def on_train_epoch_start(self):
            if self.current_epoch % 5 == 0:
                self.mean.reset()

    assert_sound(lambda: Windowed("train"), max_epochs=12)


class MovingAverage(tm.Metric):
    def __init__(self):
        super().__init__()
        self.add_state("value", torch.tensor(0.0))

    def update(self, value):
        self.value = self.value.lerp(value, 0.1)

    def compute(self):
        return self.value


@pytest.mark.parametrize("kind", [tm.CatMetric, tm.SumMetric, tm.MinMetric, MovingAverage])
def test_a_tracker_of_one_batch_evaluations_is_sound(kind):
    class Keeps(FullBatch):
        def __init__(self):
            super().__init__("val")
            self.mean = kind()

        def on_validation_epoch_end(self):
            self.log("kept", self.mean.compute().max())

    assert_sound(Keeps)


@pytest.mark.parametrize("stage", ["train", "val"])
@pytest.mark.parametrize("limit", [1, 1.0])
def test_a_record_of_each_epochs_first_batch_is_sound(stage, limit):
    assert_sound(lambda: Averaged(stage, first_only=True), **{f"limit_{stage}_batches": limit})


def test_a_record_of_epochs_of_one_batch_is_sound():
    class Recorded(FullBatch):
        def on_validation_epoch_end(self):
            self.mean.update(float(self.current_epoch))
            self.log("mean", self.mean.compute())

    assert_sound(lambda: Recorded("neither"))


@pytest.mark.parametrize(("epochs", "resumes"), [(1, False), (2, False), (2, True)])
def test_what_an_earlier_call_left_for_training_is_named(epochs, resumes):
    class TestedFirst(Twin):
        def test_step(self, batch, batch_idx):
            self.score.update(self(batch[0]), batch[1])

        def training_step(self, batch, batch_idx):
            self.score.update(self(batch[0]), batch[1])
            self.log("train_acc", self.score, on_step=False, on_epoch=True)
            return self.loss(batch)

        def run(self, trainer):
            first = quiet_trainer(limit_val_batches=0)
            first.fit(TestedFirst())
            first.save_checkpoint("first.ckpt")
            trainer.test(self, self.val_dataloader(), verbose=False)
            trainer.fit(self, ckpt_path="first.ckpt" if resumes else None)

    options = {"max_epochs": epochs, "limit_val_batches": 0}
    finding = assert_named(RULE, TestedFirst, where="an earlier Trainer call", **options)
    assert finding.step == (16 if resumes else 8)


class Retried(Twin):
    """Fails at a step of the second epoch, and the same object resumes from step 12."""

    def __init__(self, fails_at):
        super().__init__()
        self.fails_at = fails_at

    def on_train_batch_start(self, batch, batch_idx):
        if self.global_step == self.fails_at:
            self.fails_at = None
            raise ConnectionError

    def training_step(self, batch, batch_idx):
        self.score.update(self(batch[0]), batch[1])
        return self.loss(batch)

    def on_train_epoch_end(self):
        self.log("train_acc", self.score.compute())
        self.score.reset()

    def run(self, trainer):
        saver = pl.callbacks.ModelCheckpoint(every_n_train_steps=12)
        first = quiet_trainer(
            max_epochs=3, limit_val_batches=0, callbacks=[saver], enable_checkpointing=True
        )
        with pytest.raises(ConnectionError):
            first.fit(self)
        trainer.fit(self, ckpt_path=saver.best_model_path)


def test_a_retry_is_named_only_if_it_counts_batches_twice():
    assert_sound(lambda: Retried(12), limit_val_batches=0)
    assert_named(RULE, lambda: Retried(14), where="an earlier Trainer call", limit_val_batches=0)


@pytest.mark.parametrize(("job", "interval"), [(NestedCollection, 3), (Totals, 1)])
def test_validation_within_an_epoch_is_sound(job, interval):
    assert_sound(job, val_check_interval=interval)


class ResetByValidation(Twin):
    def training_step(self, batch, batch_idx):
        self.score.update(self(batch[0]), batch[1])
        self.log("train_acc", self.score.compute())
        return self.loss(batch)

    def on_validation_end(self):
        if not self.faulty:
            self.score.reset()


ACROSS_EPOCHS = {"val_check_interval": 5, "check_val_every_n_epoch": None}


@pytest.mark.parametrize("job", [Windows, ResetByValidation])
def test_a_window_that_ends_with_a_validation_is_sound(job):
    assert_sound(job, **ACROSS_EPOCHS)


def test_a_training_metric_that_no_validation_resets_is_named():
    assert_named(RULE, lambda: ResetByValidation(faulty=True), where="score", **ACROSS_EPOCHS)


def test_one_score_over_all_loaders_is_a_hint():
    class Pooled(NeverReset):
        def val_dataloader(self):
            return [super().val_dataloader(), super().val_dataloader()]

        def validation_step(self, batch, batch_idx, dataloader_idx):
            super().validation_step(batch, batch_idx)

    assert RULE in [hint.rule for hint in assert_sound(Pooled)]


def test_metrics_get_their_own_methods_back():
    job = NeverReset()
    before = (job.score.update, job.score.compute)
    run_job(lambda: job, Guard(select=[RULE]), Guard(select=[RULE]))
    assert (job.score.update, job.score.compute) == before


def test_a_compiled_step_is_sound(fresh_compiler):
    # torchmetrics looks for XLA in its first update, and that search can't be compiled.
    multiclass_accuracy(torch.tensor([0]), torch.tensor([0]), num_classes=3)

    class Compiled(NestedCollection):
        def validation_step(self, batch, batch_idx):
            self.score(self(batch[0]), batch[1])

        def on_validation_epoch_end(self):
            self.log("val_acc", self.score.compute())
            self.score.reset()

        def run(self, trainer):
            trainer.fit(torch.compile(self, backend="eager"))

    assert_sound(Compiled, max_epochs=2)


def test_a_proxy_beside_the_metric_does_not_hide_it():
    class Proxy:
        @property
        def __module__(self):
            return "elsewhere"

    def build():
        job = NeverReset(faulty=True)
        job.proxy = Proxy()
        return job

    assert_named(RULE, build, where="score")
