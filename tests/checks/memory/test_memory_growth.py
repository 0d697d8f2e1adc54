"""The rule memory-growth: each leak beside its sound twin, and what must stay quiet."""

import mmap
import re
from collections import defaultdict, deque
from functools import cache
from types import SimpleNamespace

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
import torchmetrics
from torch import nn
from torch.utils.data import DataLoader, Dataset

from lit_guide.callbacks import Guard
from lit_guide.callbacks.checks.memory.census import Census
from lit_guide.callbacks.checks.memory.trend import Point, Trend
from tests.checks.jobs import Job, assert_named, assert_sound, run_job
from tests.helpers import blobs

RULE = "memory-growth"
MIB = 2**20
KEPT = []


def mib(count=1.0):
    return torch.ones(int(count * MIB) // 4)


class Keeps(Job):
    """Calls `keep(job)` in each step of four epochs of 25 steps, and may empty what it kept."""

    def __init__(self, keep, empties=False, steps=25):
        super().__init__()
        self.keep, self.empties, self.steps = keep, empties, steps
        self.window = deque(maxlen=120)
        self.empty()

    def empty(self):
        KEPT.clear()
        self.kept, self.by_key, self.helper = [], {}, SimpleNamespace(rows=[])
        self.nested = {"train": defaultdict(list), "fixed": mib(4)}
        self.register_buffer("bank", torch.zeros(0), persistent=False)
        self.array = np.empty(0)
        self.net[0].seen, self.net[3].seen = [], []

    def training_step(self, batch, batch_idx):
        self.keep(self)
        return self.loss(batch)

    def on_train_epoch_end(self):
        if self.empties:
            self.empty()

    def teardown(self, stage):
        self.empty()

    def train_dataloader(self):
        return DataLoader(blobs(2 * self.steps), batch_size=2, shuffle=True)

    def trainer_options(self):
        return {"max_epochs": 4, "limit_val_batches": 1}


def alone(build, **options):
    """The findings of this rule when it is the only one."""
    guard = Guard(select=[RULE], ignore=options.pop("ignore", ()))
    run_job(build, guard, **options)
    assert not guard.failed_checks
    return guard.findings


def rate_mib(finding):
    size, unit = re.search(r"by ([\d.]+) (.)iB a step", finding.message).groups()
    return float(size) / {"K": 1024, "M": 1}[unit]


def append(job):
    job.kept.append(mib())


def in_two_layers(job):
    job.net[0].seen.append(mib(0.5))
    job.net[3].seen.append(mib(0.5))


LEAKS = {
    "kept": append,
    "by_key": lambda job: job.by_key.update({job.global_step: {"x": np.ones(MIB // 8)}}),
    "nested['train']['x']": lambda job: job.nested["train"]["x"].append(bytes(MIB)),
    "helper.rows": lambda job: job.helper.rows.append(mib().numpy()[:1]),
    "bank": lambda job: setattr(job, "bank", torch.empty(len(job.bank) + MIB // 4)),
    "array": lambda job: setattr(job, "array", np.empty(len(job.array) + MIB // 8)),
    "net.0.seen": in_two_layers,
    "KEPT": lambda job: KEPT.append(mib()[0]),
}


@pytest.mark.parametrize("holder", LEAKS)
def test_a_mib_a_step_is_named_within_100_steps_unless_it_is_emptied(holder):
    finding = assert_named(RULE, lambda: Keeps(LEAKS[holder]))
    assert (finding.where, finding.step) == (holder, 96)
    assert rate_mib(finding) == pytest.approx(1, rel=0.05)
    assert not alone(lambda: Keeps(LEAKS[holder], empties=True))


@pytest.mark.parametrize(
    ("end_epoch", "steps", "is_named"),
    [
        (lambda job: job.kept.clear(), 200, False),
        (lambda job: job.kept.clear(), 2000, True),
        (lambda job: len(job.kept) and job.by_key.clear(), 200, True),
    ],
)
def test_a_list_that_the_epochs_end_will_empty_may_fill_if_it_fits(end_epoch, steps, is_named):
    job = type("Summarizes", (Keeps,), {"on_train_epoch_end": end_epoch})
    found = alone(lambda: job(append, steps=steps), max_steps=97)
    assert [finding.where for finding in found] == ["kept"] * is_named


class Ring:
    def __init__(self):
        self.slots, self.pushed, self.capacity = [], 0, 120

    def push(self, item):
        if len(self.slots) < self.capacity:
            self.slots.append(None)
        self.slots[self.pushed % self.capacity] = item
        self.pushed += 1


class Queue:
    def __init__(self):
        self.items = []

    def push(self, item):
        self.items.append(item)
        if len(self.items) > 120:
            self.items.pop(0)


class Overflowing:
    def __init__(self):
        self.items = []

    def push(self, item):
        self.items.extend([item, item.clone()])
        if len(self.items) > 12:
            self.items.pop(0)


class Endless:
    def __init__(self):
        self.items, self.flags = [], {}

    def push(self, item):
        self.items.append(item)
        self.flags["is_warm"] = len(self.items) > 8


class Computed(Endless):
    def push(self, item, batches=40):
        self.items.append(item)
        if len(self.items) > 3 * batches:
            self.items.pop(0)


class Sliced(Endless):
    def push(self, item):
        self.items = [*self.items, item][-120:]


class Counted(Endless):
    pushed = 0

    def push(self, item):
        if self.pushed < 120:
            self.items.append(None)
        self.items[self.pushed % 120] = item
        self.pushed += 1


class Capped(Endless):
    def push(self, item):
        if len(self.items) < 120:
            self.items.append(item)


class Peeks(Endless):
    def push(self, item):
        self.items.append(item)
        self.flags["shown"] = len(self.items[-120:])


@pytest.mark.parametrize(
    ("buffer", "severity"),
    [(bounded, "hint") for bounded in (Ring, Queue, Computed, Sliced, Counted, Capped)]
    + [(leaking, "warning") for leaking in (Overflowing, Endless, Peeks)],
)
def test_a_replay_buffer_that_is_still_filling_is_a_hint_if_it_has_a_capacity(buffer, severity):
    def build():
        job = Keeps(lambda job: job.replay.push(mib()))
        job.replay = buffer()
        return job

    assert [finding.severity for finding in alone(build)] == [severity]


def test_a_buffer_does_not_excuse_another_list_of_the_same_name():
    def build():
        job = Keeps(lambda job: (job.replay.push(0), job.items.append(mib())))
        job.replay, job.items = Queue(), []
        return job

    assert [(found.where, found.severity) for found in alone(build)] == [("items", "warning")]


def test_a_callback_that_collects_is_named():
    class Collect(pl.Callback):
        def __init__(self, most):
            self.pictures = deque(maxlen=most)

        def on_train_batch_end(self, *_):
            self.pictures.append(mib())

    assert_named(RULE, Job, where="Collect.pictures", callbacks=[Collect(None)], max_epochs=13)
    assert_sound(Job, callbacks=[Collect(30)], max_epochs=13)


@pytest.mark.parametrize("resets", [False, True])
def test_a_metric_that_is_never_reset_is_named(resets):
    def build():
        job = Keeps(lambda job: job.values.update(mib()))
        job.values = torchmetrics.CatMetric(nan_strategy="disable")
        job.on_train_epoch_end = job.values.reset if resets else lambda: None
        return job

    found = [(f.where, "reset the metric" in f.fix) for f in alone(build)]
    assert found == ([] if resets else [("values.value", True)])


def test_a_leak_that_is_spread_over_attributes_is_named_in_each():
    def spread(job):
        for kept in (job.kept, job.helper.rows, KEPT):
            kept.append(mib(1 / 3))

    found = alone(lambda: Keeps(spread, steps=200), max_steps=100)
    assert {finding.where for finding in found} == {"kept", "helper.rows", "KEPT"}


def test_the_states_of_a_metric_are_one_leak():
    job = Keeps(lambda job: job.score.update(mib(0.5)[None], mib(0.5)[None]))
    job.score = torchmetrics.CosineSimilarity()
    (finding,) = alone(lambda: job)
    assert "score.preds, score.target grow by 1.0 MiB" in finding.message


def test_outputs_of_validation_that_are_never_cleared_are_named():
    class Validates(Keeps):
        def validation_step(self, batch, batch_idx):
            self.kept.append(mib(16))

    (finding,) = alone(lambda: Validates(id, steps=20), max_epochs=8)
    assert (finding.where, finding.severity) == ("kept", "warning")
    assert not alone(lambda: Validates(id, empties=True, steps=20), max_epochs=8)


def fresh_pages():
    """Memory that no search can size, and that is never memory which an earlier test freed."""
    pages = mmap.mmap(-1, MIB, access=mmap.ACCESS_COPY)
    pages.write(b"x" * MIB)
    return pages


def test_growth_that_nothing_accounts_for_is_reported_without_a_name():
    (finding,) = alone(lambda: Keeps(lambda job: job.kept.append(fresh_pages())))
    assert (finding.where, finding.severity, finding.step) == ("the process", "warning", 96)
    assert rate_mib(finding) == pytest.approx(1, rel=0.2)


def test_a_leak_that_starts_late_is_named_within_100_steps():
    def late(job):
        if job.global_step >= 700:
            job.kept.append((mib(), fresh_pages()))

    (finding,) = alone(lambda: Keeps(late, steps=210))
    assert finding.where == "kept"
    assert 700 < finding.step <= 800


def test_a_slow_leak_is_named_once_it_has_outlasted_an_epoch():
    def slowly(job):
        job.kept.append(mib(1 / 8))

    (finding,) = alone(lambda: Keeps(slowly, steps=130))
    assert rate_mib(finding) == pytest.approx(1 / 8, rel=0.05)
    assert not alone(lambda: Keeps(slowly, empties=True, steps=400), max_epochs=1)


@pytest.mark.parametrize(("epochs", "levels"), [(1, ["hint"]), (2, ["warning"])])
def test_a_short_run_is_judged_on_what_there_is(epochs, levels):
    job = type("NoTeardown", (Keeps,), {"teardown": lambda self, stage: None})
    assert [f.severity for f in alone(lambda: job(append), max_epochs=epochs)] == levels


def test_a_shortened_run_is_asked_to_go_on_only_while_something_grows():
    guard, answers = Guard(select=[RULE]), []

    def fill_and_ask(job):
        job.by_key[job.global_step % 30] = mib()
        answers.append(guard._is_undecided())

    run_job(lambda: Keeps(fill_and_ask), guard, max_epochs=3)
    assert (answers[0], answers[25], answers[-1]) == (False, True, False)


def test_running_out_of_memory_names_what_grew():
    def until_full(job):
        job.kept.append(mib(2) if job.global_step < 40 else torch.empty(2**60, dtype=torch.uint8))

    guard = Guard(select=[RULE])
    with pytest.raises(RuntimeError, match="allocate"):
        run_job(lambda: Keeps(until_full), guard)
    assert [(f.where, f.severity) for f in guard.findings] == [("kept", "warning")]


def test_an_ignored_holder_does_not_come_back_as_the_process():
    assert not alone(lambda: Keeps(append), ignore=[f"{RULE}:kept"])


def every(steps):
    return lambda job: job.kept.append(mib(8)) if job.global_step % steps else job.kept.clear()


def cache_random_keys(job):
    job.by_key.setdefault(int(torch.randint(80, ())), mib())


LEVELS_OFF = {
    "warm-up": lambda job: job.global_step < 10 and job.kept.append(mib(8)),
    "warm-up of the process": lambda job: job.global_step < 70 and KEPT.append(fresh_pages()),
    "cache of 85": lambda job: job.by_key.update({job.global_step % 85: mib()}),
    "cache of random keys": cache_random_keys,
    "deque": lambda job: job.window.append(mib()),
    "emptied every 11 steps": every(11),
    "one tensor, many times": lambda job: job.kept.append(job.nested["fixed"][1:]),
    "numbers": lambda job: job.kept.append(torch.ones(())),
}


@pytest.mark.parametrize("kind", LEVELS_OFF)
def test_what_levels_off_is_quiet(kind):
    assert not alone(lambda: Keeps(LEVELS_OFF[kind], steps=40))


@pytest.mark.parametrize(
    ("size", "expected"),
    [(lambda n: 1 - 0.99**n, True), (lambda n: n, False), (lambda n: n + 99 * (n > 5), False)],
    ids=["cache", "leak", "leak after warm-up"],
)
def test_a_gradual_slowing_shows_over_the_whole_trend(size, expected):
    trend = Trend()
    for batches in range(0, 200, 10):
        trend.add(Point(batches, 0, size(batches) + batches % 40 * size(1) / 5))
    assert {growth.is_levelling_off for growth in trend.growths(30)} == {expected}


class Cached(Dataset):
    def __init__(self, how):
        self.samples, self.how, self.read = blobs(120), how, {}
        self.hidden = cache(lambda index: fresh_pages())

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        if self.how == "hidden":
            self.hidden(index)
        else:
            self.read[index if self.how == "by sample" else len(self.read)] = mib()
        return self.samples[index]


@pytest.mark.parametrize("how", ["by sample", "hidden", "by read"])
def test_a_dataset_may_cache_each_sample_once(how):
    job = type("Reads", (Job,), {"train_dataloader": lambda self: DataLoader(Cached(how))})
    found = [finding.where for finding in alone(job, max_epochs=2)]
    assert found == (["Cached.read"] if how == "by read" else [])


def test_a_leaking_dataset_is_named_beside_another_of_its_class():
    class Reads(Job):
        def train_dataloader(self):
            return DataLoader(Cached("by read"))

        def val_dataloader(self):
            steady = Cached("by sample")
            steady.samples, steady.table = blobs(2), mib()
            return DataLoader(steady)

    found = alone(Reads, max_steps=290)
    assert [finding.where for finding in found] == ["Cached.read"]


@pytest.mark.slow
def test_5000_sound_steps_are_quiet_and_rarely_counted(monkeypatch):
    class Textbook(Keeps):
        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

        def training_step(self, batch, batch_idx):
            loss = self.loss(batch)
            self.kept.append(loss.detach())
            # Sizes that vary, as those of sequences do, make the allocator's heap wander.
            self.last = nn.functional.relu(mib(float(torch.rand(()))))
            return loss

    counts, take = [], Census.take
    monkeypatch.setattr(Census, "take", lambda self: counts.append(1) or take(self))
    assert not alone(lambda: Textbook(id, steps=1250))
    assert len(counts) < 40
