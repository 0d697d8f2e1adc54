"""split-leak on copies that training augments out of a list or a large array."""

from collections import UserList

import numpy as np
import pytest
import torch
from torch.utils.data import Dataset, Subset, TensorDataset

from lit_guide.callbacks.checks.data.batches import Pass
from lit_guide.callbacks.checks.data.fingerprints import leaf_of
from lit_guide.callbacks.checks.data.originals import originals_of
from tests.checks.data.loading import job, loader, shuffled
from tests.checks.jobs import Job, assert_named, assert_sound

RULE = "split-leak"


class Held(Dataset):
    def __init__(self, store, noise=0.0, cut=slice(None)):
        self.store, self.noise, self.cut = store, noise, cut

    def __len__(self):
        return len(self.store)

    def __getitem__(self, index):
        entry = self.store[index]
        entry = entry["image"] if isinstance(entry, dict) else entry
        values = torch.as_tensor(entry[0] if isinstance(entry, tuple) else entry).float()[self.cut]
        return values + self.noise * torch.randn_like(values), index % 3


class ReadsFour(Job):
    def loss(self, batch):
        return super().loss((batch[0].flatten(1)[:, :4] / 255, batch[1]))


def split(train, val):
    return job(lambda: shuffled(train), lambda: loader(val), ReadsFour, max_epochs=1)


def images(count, side=6):
    return np.random.default_rng(0).integers(256, size=(count, side, side), dtype=np.uint8)


STORES = {
    "arrays": lambda: list(images(96)),
    "pairs": lambda: [(torch.tensor(image), 1) for image in images(96)],
    "records": lambda: [{"label": torch.tensor(1), "image": image} for image in images(96)],
    "large array": lambda: images(96, side=300),
    "large tensor": lambda: torch.tensor(images(96, side=300)).float(),
}


@pytest.mark.parametrize("make", STORES.values(), ids=STORES)
def test_a_leak_behind_augmentation_is_named_with_its_share(make):
    store = make()
    train = Held(store[:64], noise=1)
    assert_named(RULE, split(train, Held(store[56:88])), where="About 25%")
    assert not assert_sound(split(train, Held(store[64:])))


@pytest.mark.parametrize("form", [list, np.asarray])
def test_series_that_are_split_in_time_are_sound(form):
    series = np.random.default_rng(0).normal(size=(64, 40_000))
    past, future = Held(form(series), 1, slice(32)), Held(form(series[:60]), 0, slice(-32, None))
    assert_sound(split(past, future))


@pytest.mark.parametrize("form", [list, tuple, np.array, UserList])
def test_a_list_beside_file_names_is_not_taken_for_the_inputs(form):
    class Scans(Dataset):
        def __init__(self, numbers):
            self.files = form([f"{number}.npy" for number in numbers])
            self.sampling_masks = list(images(len(numbers)))

        def __len__(self):
            return len(self.files)

        def __getitem__(self, index):
            scan = np.random.default_rng(int(self.files[index][:-4])).random((6, 6))
            return torch.tensor(scan * self.sampling_masks[index]).float(), index % 3

    assert_sound(split(Scans(range(64)), Scans(range(64, 112))))


def first_pass(dataset, number=0):
    reading = Pass(loader(dataset), number, budget=512)
    reading.add(next(iter(reading.loader)))
    return reading


def test_pieces_have_the_fingerprints_of_the_whole():
    store, chosen = images(3000, side=32), list(range(2999, 0, -1))
    expected = leaf_of(torch.tensor(store[chosen])).prints.tolist()
    for data in (Held(store), Held(list(store)), TensorDataset(torch.tensor(store))):
        assert originals_of(first_pass(Subset(data, chosen))).prints.tolist() == expected


def test_entries_of_another_form_are_passed_over():
    store = [*images(40), None, images(1, side=5)[0], torch.zeros(6, 6), "late.png"]
    assert len(originals_of(first_pass(Held(store))).prints) == 40


def test_samples_larger_than_a_piece_are_read_one_by_one():
    store = images(8, side=1100)
    prints, specimen = originals_of(first_pass(Held(store)))
    whole = leaf_of(torch.tensor(store))
    assert np.array_equal(prints, whole.prints)
    assert np.array_equal(specimen, whole.values)


def test_boxes_that_begin_with_none_are_passed_over():
    reading = first_pass(Held(list(images(8))))
    reading.loader.dataset.store[0] = np.zeros((0, 4))
    reading.forms[reading.input] = {((3, 0, 0), "f")}
    assert originals_of(reading) is None


def test_a_long_read_is_not_repeated_for_reloaded_loaders():
    assert originals_of(first_pass(Held(images(96, side=300)), number=1)) is None
