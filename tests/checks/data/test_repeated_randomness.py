import os
import random

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
from torch.utils.data import IterableDataset, get_worker_info

from tests.checks.data.loading import Noisy, OwnGenerator, job, loader, shuffled
from tests.checks.jobs import Job, assert_named, assert_sound
from tests.helpers import blobs

RULE = "repeated-randomness"


class GlobalNumpy(Noisy):
    def noise(self, index):
        return torch.tensor(np.random.normal(size=4), dtype=torch.float32)


def seed_own_generator(worker_id):
    get_worker_info().dataset.rng = np.random.RandomState(torch.initial_seed() % 2**32)


def seed_by_id(worker_id):
    np.random.seed(42 + worker_id)


def seed_by_torch(worker_id):
    np.random.seed(torch.initial_seed() % 2**32)


@pytest.mark.parametrize("make", [np.random.RandomState, np.random.default_rng])
def test_a_generator_copied_into_each_worker_is_named(make):
    assert_named(RULE, job(lambda: shuffled(OwnGenerator(make), num_workers=2)), where=".rng")


@pytest.mark.parametrize("options", [{}, {"num_workers": 2, "worker_init_fn": seed_own_generator}])
def test_a_generator_that_moves_on_is_sound(options):
    assert_sound(job(lambda: shuffled(OwnGenerator(), **options), max_epochs=2))


def test_worker_seeds_that_ignore_the_epoch_are_named():
    def build(start):
        return job(lambda: shuffled(GlobalNumpy(), num_workers=2, worker_init_fn=start))

    assert_named(RULE, build(seed_by_id), where="last epoch's draws", max_epochs=2)
    assert_sound(build(seed_by_torch), max_epochs=2)


def test_fixed_seeds_for_persistent_workers_are_sound():
    options = {"num_workers": 2, "worker_init_fn": seed_by_id, "persistent_workers": True}
    assert_sound(job(lambda: shuffled(GlobalNumpy(), **options)))


class SeedsGlobally(Noisy):
    def noise(self, index):
        random.seed(index)
        return random.random()


class SeedsLocally(Noisy):
    epoch = 0

    def noise(self, index):
        rng = np.random.default_rng((self.epoch, index))
        return float(rng.normal())


@pytest.mark.parametrize("dataset", [SeedsGlobally, SeedsLocally])
def test_seeding_for_each_sample_is_named(dataset):
    assert_named(RULE, job(lambda: shuffled(dataset())), where="for each sample")


def test_seeding_by_epoch_and_index_is_sound():
    class SetsEpoch(Job):
        def on_train_epoch_end(self):
            self.trainer.train_dataloader.dataset.epoch += 1

    assert_sound(job(lambda: shuffled(SeedsLocally()), base=SetsEpoch))


def test_a_callback_that_starts_to_reseed_late_is_named():
    class Reseed(pl.Callback):
        def __init__(self, per_epoch):
            self.per_epoch = per_epoch

        def on_train_epoch_start(self, trainer, module):
            if trainer.current_epoch >= 5:
                torch.manual_seed(self.per_epoch * trainer.current_epoch)

    assert_named(RULE, Job, callbacks=[Reseed(0)], max_epochs=7)
    assert_sound(Job, callbacks=[Reseed(1)], max_epochs=7)


def test_a_stream_whose_workers_copy_its_generator_is_named():
    class Simulated(IterableDataset):
        def __init__(self):
            self.rng = np.random.RandomState(0)

        def __iter__(self):
            for _ in range(32):
                yield self.rng.normal(size=4).astype("float32"), self.rng.randint(3)

    assert_named(RULE, job(lambda: loader(Simulated(), num_workers=2), max_epochs=1))


def test_data_without_augmentation_is_sound():
    class Clean(OwnGenerator):
        def noise(self, index):
            return super().noise(index) if index < 0 else 0

    options = {"num_workers": 2, "worker_init_fn": seed_by_id}
    assert_sound(job(lambda: shuffled(Clean(), **options), max_epochs=2))


@pytest.mark.parametrize("can_fork", [True, False])
def test_samples_made_from_their_index_are_sound(can_fork, monkeypatch):
    if not can_fork:
        monkeypatch.setattr("lit_guide.callbacks.checks.data.rehearsal.can_fork", lambda: False)

    class Synthetic(torch.utils.data.Dataset):
        def __len__(self):
            return 64

        def __getitem__(self, index):
            np.random.seed(index)
            return np.random.normal(size=4).astype("float32"), index % 3

    assert_sound(job(lambda: loader(Synthetic())))


class Restarts(IterableDataset):
    def __iter__(self):
        torch.manual_seed(0)
        return ((torch.randn(4), index % 3) for index in range(64))


class RestartsInAMethod(IterableDataset):
    def restart(self):
        torch.manual_seed(0)

    def __iter__(self):
        self.restart()
        for index in range(64):
            yield torch.randn(4), index % 3


@pytest.mark.parametrize("stream", [Restarts, RestartsInAMethod])
def test_a_stream_that_seeds_in_every_epoch_is_named(stream):
    assert_named(RULE, job(lambda: loader(stream())))


def test_a_stream_whose_samples_are_made_from_their_index_is_sound():
    class Synthetic(torch.utils.data.IterableDataset):
        def __iter__(self):
            for index in range(64):
                np.random.seed(index)
                yield np.random.normal(size=4).astype("float32"), index % 3

    assert_sound(job(lambda: loader(Synthetic())))


class MadeUp(torch.utils.data.Dataset):
    seed = 3

    def __init__(self):
        self.generator = torch.Generator()

    def __len__(self):
        return 64

    def __getitem__(self, index):
        return torch.as_tensor(self.draw(index), dtype=torch.float32), index % 3


OWN_DRAWS = {
    "new": lambda _, index: torch.randn(4, generator=torch.Generator().manual_seed(index)),
    "kept": lambda self, index: torch.randn(4, generator=self.generator.manual_seed(index)),
    "NumPy's": lambda self, index: np.random.default_rng(self.seed + index).normal(size=4),
}


@pytest.mark.parametrize("kind", OWN_DRAWS)
def test_without_a_fork_a_datasets_own_generator_excuses_no_global_one(kind, monkeypatch):
    synthetic = type("Synthetic", (MadeUp,), {"draw": OWN_DRAWS[kind]})

    class Reseeds(job(lambda: loader(synthetic()))):
        def on_train_epoch_start(self):
            (np.random.seed if kind == "NumPy's" else torch.manual_seed)(42)

        def loss(self, batch):
            return np.random.rand() * super().loss(batch)

    monkeypatch.setattr("lit_guide.callbacks.checks.data.rehearsal.can_fork", lambda: False)
    assert_named(RULE, Reseeds)


def test_without_a_fork_a_generator_in_another_method_takes_no_excuse_away(monkeypatch):
    class Synthetic(MadeUp):
        def draw(self, index):
            torch.manual_seed(index)
            return torch.randn(4)

        def halves(self):
            return torch.utils.data.random_split(self, [0.5, 0.5], torch.Generator())

    monkeypatch.setattr("lit_guide.callbacks.checks.data.rehearsal.can_fork", lambda: False)
    assert_sound(job(lambda: loader(Synthetic())))


def test_a_dataset_with_workers_is_never_read_in_the_main_process():
    readers = []

    class Watched(OwnGenerator):
        def noise(self, index):
            readers.append(os.getpid())
            return super().noise(index)

    assert_named(RULE, job(lambda: shuffled(Watched(), num_workers=2), max_epochs=1))
    assert not readers


def test_a_stream_that_leaves_its_generator_unused_is_sound():
    class Optional(IterableDataset):
        def __init__(self):
            self.data, self.rng, self.augments = blobs(64), np.random.RandomState(0), False

        def __iter__(self):
            for inputs, label in self.data:
                yield inputs + (self.rng.rand() if self.augments else 0), label

    assert_sound(job(lambda: loader(Optional(), num_workers=1), max_epochs=2))
