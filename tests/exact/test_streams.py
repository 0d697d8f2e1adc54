import random
import time

import datasets
import numpy as np
import pytest
import torch
from torch.utils.data import IterableDataset, get_worker_info
from torchdata.stateful_dataloader import StatefulDataLoader

from tests.exact.jobs import AtBatch, Job, Stop, assert_same_run, crash
from tests.helpers import blobs

pytestmark = pytest.mark.filterwarnings(
    "ignore:No positive samples", "ignore:No negative samples", "ignore:Your `IterableDataset`"
)
SAMPLES = blobs(24)


class Stateless(IterableDataset):
    def __iter__(self):
        return iter(SAMPLES)


class Counting(IterableDataset):
    def __init__(self):
        self.place, self.read = 0, []

    def order(self):
        return range(len(SAMPLES))

    def __iter__(self):
        for index in self.order()[self.place :]:
            self.place += 1
            self.read.append(index)
            yield SAMPLES[index]
        self.place = 0

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


class Sized(Counting):
    def __len__(self):
        return len(SAMPLES)


class Shuffling(Counting):
    def order(self):
        return torch.randperm(len(SAMPLES)).tolist()


class Noisy(Counting):
    def __iter__(self):
        return ((inputs + random.random(), label) for inputs, label in super().__iter__())


class Splitting(Counting):
    def order(self):
        return [range(8), range(8, 24)][get_worker_info().id]


class OwnGenerator(IterableDataset):
    """Its generator runs on from one epoch to the next."""

    def __init__(self):
        self.generator, self.place = np.random.RandomState(0), 0

    def __iter__(self):
        while self.place < len(SAMPLES):
            self.place += 1
            yield SAMPLES[self.generator.randint(len(SAMPLES))]
        self.place = 0

    def state_dict(self):
        return {"generator": self.generator.get_state(), "place": self.place}

    def load_state_dict(self, state):
        self.generator.set_state(state["generator"])
        self.place = state["place"]


class Cursor:
    def __init__(self):
        self.place = 0

    def __iter__(self):
        return self

    def __next__(self):
        self.place += 1
        if self.place > len(SAMPLES):
            raise StopIteration
        return SAMPLES[self.place - 1]

    state_dict, load_state_dict = Counting.state_dict, Counting.load_state_dict


class WithCursor(IterableDataset):
    def __iter__(self):
        return Cursor()


def hugging_face():
    inputs, labels = SAMPLES.tensors
    table = datasets.Dataset.from_dict({"x": inputs.tolist(), "y": labels.tolist()})
    return table.to_iterable_dataset(num_shards=2)


def collate_rows(rows):
    if not isinstance(rows[0], dict):
        return torch.utils.data.default_collate(rows)
    return torch.tensor([row["x"] for row in rows]), torch.tensor([row["y"] for row in rows])


def jitter(inputs):
    return inputs + 0.1 * torch.randn(4) if torch.is_tensor(inputs) else inputs


STREAMS = [Stateless, Counting, Sized, Shuffling, Noisy, OwnGenerator, WithCursor, hugging_face]
WITH_WORKERS = [Stateless, OwnGenerator, Splitting, hugging_face]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stream", "workers"), [*((s, 0) for s in STREAMS), *((s, 2) for s in WITH_WORKERS)]
)
def test_a_stream_resumes_bit_for_bit(stream, workers, tmp_path):
    data = {"train": stream, "train_transform": jitter, "collate_fn": collate_rows}
    job = Job(data={**data, "num_workers": workers}, trainer={"max_epochs": 2})
    unbroken = job.run(tmp_path / "unbroken")
    for stops in [(2, 4), (6, 7), (7, 8, 11)]:
        folder = tmp_path / str(stops)
        for number in stops:
            job.run(folder, [AtBatch(number, crash)], ckpt_path="last")
        assert_same_run(job.run(folder, ckpt_path="last"), unbroken)


class SlowToStart(IterableDataset):
    """Worker 0 goes back to end the earlier epoch just as worker 1 has begun the next."""

    def __init__(self):
        self.rows = hugging_face()
        self.state_dict, self.load_state_dict = self.rows.state_dict, self.rows.load_state_dict

    def set_epoch(self, epoch):
        worker = get_worker_info().id
        time.sleep(0.3 * (worker == 0))
        self.rows.set_epoch(epoch)
        time.sleep(0.45 * (worker == 1 and epoch == 1))

    def __iter__(self):
        return iter(self.rows)


@pytest.mark.slow
def test_workers_do_not_see_each_others_epoch_in_a_hugging_face_stream(tmp_path):
    data = {"train": SlowToStart, "collate_fn": collate_rows, "num_workers": 2}
    job = Job(data=data, trainer={"max_epochs": 2})
    job.run(tmp_path / "broken", [AtBatch(7, crash)])
    assert_same_run(job.run(tmp_path / "broken", ckpt_path="last"), job.run(tmp_path / "unbroken"))


@pytest.mark.slow
def test_a_stream_that_stopped_after_a_first_batch_is_not_said_to_be_random(tmp_path, capsys):
    job = Job(data={"train": Splitting, "num_workers": 2}, trainer={"max_epochs": 1})
    job.run(tmp_path / "broken", [AtBatch(3, crash)])
    assert_same_run(job.run(tmp_path / "broken", ckpt_path="last"), job.run(tmp_path / "unbroken"))
    assert "stopped after a reader's first batch" in capsys.readouterr().out


class KeepsItsShare(IterableDataset):
    """Asks for the worker's id only when it has no samples left."""

    def __init__(self):
        self.left = []

    def __iter__(self):
        self.left = self.left or list(range(get_worker_info().id, 48, 2))
        while self.left:
            yield SAMPLES[self.left.pop(0) % len(SAMPLES)]

    def state_dict(self):
        return {"left": list(self.left)}

    def load_state_dict(self, state):
        self.left = list(state["left"])


@pytest.mark.slow
@pytest.mark.parametrize("stop", [4, 6])
def test_a_stream_whose_state_holds_its_share_loses_no_batch(stop, tmp_path):
    job = Job(data={"train": KeepsItsShare, "num_workers": 2}, trainer={"max_epochs": 1})
    job.run(tmp_path / "broken", [AtBatch(stop, crash)])
    assert_same_run(job.run(tmp_path / "broken", ckpt_path="last"), job.run(tmp_path / "unbroken"))


@pytest.mark.parametrize("base", [Counting, Shuffling])
def test_a_stream_that_first_draws_right_after_a_stop_outlasts_a_second(base, tmp_path):
    class SeldomNoisy(base):
        def __iter__(self):
            for inputs, label in super().__iter__():
                yield inputs + (random.random() if self.place in (10, 22) else 0), label

    job = Job(data={"train": SeldomNoisy}, trainer={"max_epochs": 1})
    for number in (3, 5):
        job.run(tmp_path / "broken", [AtBatch(number, crash)], ckpt_path="last")
    assert_same_run(job.run(tmp_path / "broken", ckpt_path="last"), job.run(tmp_path / "unbroken"))


@pytest.mark.parametrize("is_older_file", [False, True])
def test_a_shuffled_stream_rereads_nothing_after_a_second_stop(is_older_file, tmp_path):
    job = Job(data={"train": Shuffling}, trainer={"max_epochs": 1})
    job.run(tmp_path / "broken", [AtBatch(3, crash)])
    if is_older_file:
        saved = torch.load(path := tmp_path / "broken/last.ckpt", weights_only=True)
        (loader,) = saved["loops"]["fit_loop"]["state_dict"]["combined_loader"]
        del loader["ranks"][0]["marks"][0]["opening_draws"]
        torch.save(saved, path)
    job.run(tmp_path / "broken", [AtBatch(5, crash)], ckpt_path="last")
    resumed = job.run(tmp_path / "broken", ckpt_path="last")
    assert len(resumed.datamodule.load("train").read) == 24 - 4 * 4
    assert_same_run(resumed, job.run(tmp_path / "unbroken"))


def resume_in_first_epoch(stream, folder, **data):
    Job(data={"train": stream}).run(folder, [AtBatch(5, crash)])
    return Job(data={"train": stream, **data}).run(folder, ckpt_path="last", max_epochs=1)


@pytest.mark.parametrize("stream", [Counting, Sized, Shuffling])
def test_a_stream_with_state_does_not_read_what_it_skips(stream, tmp_path, capsys):
    resumed = resume_in_first_epoch(stream, tmp_path)
    assert len(resumed.datamodule.load("train").read) == 24 - 4 * 4
    assert "repeats" not in capsys.readouterr().out


@pytest.mark.parametrize(
    ("stream", "reason"), [(Stateless, "has no state_dict"), (Noisy, "draws random numbers")]
)
def test_the_user_is_told_what_is_read_again(stream, reason, tmp_path, capsys):
    resume_in_first_epoch(stream, tmp_path)
    said = capsys.readouterr().out
    assert reason in said
    assert "repeats this epoch's first 16 samples" in said


def test_another_batch_size_starts_the_streams_epoch_over(tmp_path, capsys):
    resumed = resume_in_first_epoch(Counting, tmp_path, batch_size=8)
    assert "starts over and repeats 4 batches" in capsys.readouterr().out
    assert resumed.global_step == 4 + 3


@pytest.mark.parametrize("number", [4, 7, 9])
def test_an_own_stateful_loader_resumes_bit_for_bit(number, tmp_path):
    def fit(folder, *callbacks, **options):
        trainer, module, _ = Job().build(tmp_path / folder, callbacks)
        try:
            trainer.fit(module, StatefulDataLoader(SAMPLES, 4), **options)
        except Stop:
            return None
        return trainer

    fit("run", AtBatch(number, crash))
    assert_same_run(fit("run", ckpt_path="last"), fit("unbroken"))
