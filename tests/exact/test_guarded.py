"""What the guard says of a run whose state has been restored."""

import pytest
from torchmetrics import MeanMetric

from lit_guide.callbacks import Guard
from tests.exact.jobs import AtBatch, Job, Module, assert_same_run, crash

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:No positive samples", "ignore:No negative samples"),
]


class KeepsARecord(Module):
    resets = True

    def __init__(self):
        super().__init__()
        self.over_epochs, self.of_epoch = MeanMetric(), MeanMetric()

    def on_validation_batch_end(self, outputs, batch, batch_idx):
        self.of_epoch.update(batch[0])

    def on_validation_epoch_end(self):
        self.over_epochs.update(self.of_epoch.compute())
        self.log("mean_of_epochs", self.over_epochs.compute())
        if self.resets:
            self.of_epoch.reset()


class NeverResets(KeepsARecord):
    resets = False


def resumed_alarms(kind, batch, folder):
    job = Job(kind=kind, trainer={"max_epochs": 5})
    job.run(folder / "run", [AtBatch(batch, crash, "on_train_batch_start")])
    # The job adds noise to its validation batches, to show that the generators are restored.
    guard = Guard(ignore=["augmented-eval"])
    assert_same_run(job.run(folder / "run", [guard], ckpt_path="last"), job.run(folder / "whole"))
    assert not guard.failed_checks
    return [(f.rule, f.where) for f in guard.findings if f.severity != "hint"]


@pytest.mark.parametrize("batch", [3, 6, 7, 13, 16, 30])
def test_restored_metrics_are_no_leftovers(batch, tmp_path):
    assert resumed_alarms(KeepsARecord, batch, tmp_path) == []


def test_a_metric_that_is_never_reset_is_named_after_a_resume(tmp_path):
    assert resumed_alarms(NeverResets, 10, tmp_path) == [("metric-carryover", "of_epoch")]
