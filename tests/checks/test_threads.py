"""A job's background threads neither break a check nor lose their work."""

import queue
import random
import sys
import threading
from collections import deque
from contextlib import contextmanager

import lightning.pytorch as pl
import pytest
import torch
from torch.utils.data import DataLoader, Dataset

from lit_guide.callbacks._guard.reach import Reach
from lit_guide.callbacks._guard.side_pass import side_pass
from lit_guide.callbacks.checks.results import running_totals
from tests.checks.jobs import Job, findings_of
from tests.helpers import blobs


class Prefetcher:
    def __init__(self):
        self.waiting, self.by_index, self.rows = deque(), {}, []
        self.stop = threading.Event()


class NoisyRows(Dataset):
    def __init__(self):
        self.clean = blobs(64)

    def __len__(self):
        return len(self.clean)

    def __getitem__(self, index):
        inputs, label = self.clean[index]
        return inputs + 0.01 * torch.randn_like(inputs), label


class Uploader(pl.Callback):
    pass


class Busy(Job):
    """A thread works on this module, its callback, its dataset and a helper."""

    def __init__(self, item, remarks={}):  # noqa: B006
        super().__init__()
        self.item, self.remarks = item, remarks
        self.rows_to_learn, self.uploader, self.prefetcher = NoisyRows(), Uploader(), Prefetcher()
        for owner in self.shared():
            vars(owner).update(waiting=deque(), by_index={}, rows=[])

    def shared(self):
        return self, self.rows_to_learn, self.uploader, self.prefetcher

    def work(self, size):
        """Gives each container this many items. One attribute is there only while they have any."""
        items = [self.item] * size
        for fields in map(vars, self.shared()):
            fields["rows"][:] = items
            fields["waiting"].clear()
            fields["waiting"].extend(items)
            fields["by_index"].clear()
            fields["by_index"].update(enumerate(items))
            fields.pop("progress", None)
            if size:
                fields["progress"] = size
        self.remarks.clear()
        self.remarks.update(enumerate(items))

    def forward(self, inputs):
        return self.net(inputs) / 2

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", (self(batch[0])[:, 0] - batch[1]).square().mean())

    def train_dataloader(self):
        return DataLoader(self.rows_to_learn, batch_size=8, shuffle=True)

    def trainer_options(self):
        return {"callbacks": [self.uploader]}


@contextmanager
def switching_to(work, seed, chance=0.3):
    """Calls `work` at the guard's calls and returns, which is where Python switches threads.

    A real thread would hit a given gap only once in hundreds of runs.
    """
    dice, earlier = random.Random(seed), sys.getprofile()

    def switch(frame, event, argument):
        is_guards = frame.f_globals.get("__name__", "").startswith("lit_guide.")
        if is_guards and dice.random() < chance:
            work(dice.choice((0, 0, 0, 16, 17, 18, 19, 20, 21)))

    sys.setprofile(switch)
    try:
        yield
    finally:
        sys.setprofile(earlier)


@pytest.mark.slow
@pytest.mark.parametrize(("seed", "item"), [(0, 0.5), (1, [1]), (2, torch.ones(2))])
def test_state_that_a_thread_changes_breaks_no_check(seed, item):
    job = Busy(item)
    with switching_to(job.work, seed):
        findings = findings_of(lambda: job, max_epochs=8, limit_train_batches=2)
    assert [finding.rule for finding in findings] == ["mutable-default"]


@pytest.mark.parametrize("keeps_leftovers", [False, True])
def test_a_list_may_shrink_after_it_was_measured(monkeypatch, keeps_leftovers):
    """Seeded switches seldom hit this gap, which needs a list that has grown three times."""
    scores, cuts, growth = [], [], running_totals.Growth

    class Collects(Job):
        def validation_step(self, batch, batch_idx):
            self.scores.append(0.5)

    def cut_after_measuring(start, first, end, is_carried):
        if is_carried:
            cuts.append(end)
            del scores[start * keeps_leftovers :]
        return growth(start, first, end, is_carried)

    monkeypatch.setattr(running_totals, "Growth", cut_after_measuring)
    job = Collects()
    job.scores = scores
    assert findings_of(lambda: job) == []
    assert cuts


def test_a_thread_never_finds_an_object_emptied_by_a_side_pass():
    job = Busy(0.5)
    owners, found_rows = (job, job.uploader), set()

    def look(size):
        found_rows.update(hasattr(owner, "rows") for owner in owners)

    with switching_to(look, seed=0, chance=1), side_pass(job, Reach([job], job)):
        for owner in owners:
            del owner.waiting
    assert found_rows == {True}
    assert all(owner.waiting == deque() for owner in owners)


def test_a_side_pass_starts_while_a_thread_is_at_work():
    job = Busy(0.5)
    with switching_to(job.work, seed=0), side_pass(job, Reach([job], job)):
        job.item = "from the pass"
    assert job.item == 0.5


def test_a_side_pass_leaves_another_threads_work_done():
    job = Job()
    job.to_write, job.prefetcher, job.own = queue.Queue(), Prefetcher(), []
    job.to_write.put("a picture")

    def work():
        job.prefetcher.rows.append(job.to_write.get())

    with side_pass(job, Reach([job.net], job)):
        worker = threading.Thread(target=work)
        worker.start()
        worker.join()
        job.own.append("from the pass")
    assert job.to_write.empty()
    assert job.prefetcher.rows == ["a picture"]
    assert job.own == []
