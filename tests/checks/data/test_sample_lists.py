"""The data rules on batches that list their samples instead of stacking them."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils.data import Dataset, default_collate

from lit_guide.callbacks.checks.data.batches import Pass
from lit_guide.callbacks.checks.data.fingerprints import leaf_of
from lit_guide.callbacks.checks.data.pairings import pairings_of
from lit_guide.callbacks.checks.data.sample_lists import leaves_around, sample_lists
from tests.checks.data.loading import job, loader, shuffled
from tests.checks.jobs import Job, assert_named, assert_sound
from tests.helpers import blobs


class Scenes(Dataset):
    """Images of several sizes with up to three boxes, in the order of their classes."""

    def __init__(self, numbers, transform=lambda image: image):
        self.numbers, self.transform = numbers, transform

    def __len__(self):
        return len(self.numbers)

    def __getitem__(self, index):
        number = self.numbers[index]
        generator, boxes = torch.Generator().manual_seed(number), (number + 1) % 4
        image = torch.rand(4, 6 + number % 3, 6, generator=generator)
        target = {
            "boxes": torch.rand(boxes, 4, generator=generator),
            "label": torch.tensor([min(number // 22, 2)]),
            "image_id": torch.tensor([index]),
        }
        return self.transform(image), target


class Detector(Job):
    def loss(self, batch):
        samples = batch if isinstance(batch, list) else zip(*batch, strict=True)
        pooled, labels = default_collate([(x.mean((1, 2)), y["label"][0]) for x, y in samples])
        return nn.functional.cross_entropy(self(pooled), labels)


def by_field(samples):
    return tuple(zip(*samples, strict=True))


@pytest.fixture(
    params=[(by_field, 8), (by_field, 2), (list, 8), (list, 2)],
    ids=["by field", "two by field", "by sample", "two by sample"],
)
def detection(request):
    options = dict(zip(("collate_fn", "batch_size"), request.param, strict=True))

    def build(val, train=shuffled):
        return job(
            lambda: train(Scenes(range(64)), **options), lambda: loader(val, **options), Detector
        )

    return build


def test_a_clean_split_is_sound(detection):
    assert not assert_sound(detection(Scenes(range(64, 93))))


def test_a_leak_is_named_with_its_share(detection):
    assert_named("split-leak", detection(Scenes(range(48, 80))), where="About 50%")


def test_augmented_validation_is_named(detection):
    val = Scenes(range(64, 93), lambda image: image + 0.1 * torch.randn_like(image))
    assert_named("augmented-eval", detection(val))


def test_training_in_the_order_of_the_classes_is_named(detection):
    assert_named("unshuffled-train", detection(Scenes(range(64, 93)), train=loader))


def test_listed_labels_of_another_length_are_no_clean_copy():
    class Clips(Dataset):
        def __len__(self):
            return 24

        def __getitem__(self, index):
            return torch.randn(400 + 4 * index), torch.ones(10 + index)

    class Listens(Job):
        def validation_step(self, batch, batch_idx):
            self(batch[0][0].reshape(-1, 4))

    val = loader(Clips(), collate_fn=by_field)
    assert_named("augmented-eval", job(val=lambda: val, base=Listens))


def test_two_time_first_fields_in_batches_of_two_add_no_sample():
    def time_first(samples):
        inputs, _ = default_collate(samples)
        return [{"values": inputs.T, "mask": inputs.T > 0} for _ in ("source", "target")]

    class Translates(Job):
        def validation_step(self, batch, batch_idx):
            self(batch[0]["values"].T)

    val = loader(blobs(9, seed=1), batch_size=2, collate_fn=time_first)
    assert not assert_sound(job(val=lambda: val, base=Translates))


@pytest.mark.parametrize("collate", [list, by_field])
@pytest.mark.parametrize("shape", [(3, 4, 4), (16, 4)], ids=["three channels", "sixteen steps"])
def test_a_samples_first_axis_is_not_counted_as_the_batch(collate, shape):
    class Reads(Job):
        def validation_step(self, batch, batch_idx):
            self(batch[0][0].reshape(-1, 4))

    pairs = [(torch.randn(shape), torch.randn(shape)) for _ in range(62)]
    val = loader(pairs, batch_size=shape[0], collate_fn=collate)
    assert not assert_sound(job(val=lambda: val, base=Reads))


@pytest.mark.parametrize(("inputs", "samples_read"), [(torch.clone, 6144), (list, 4096)])
def test_a_long_pass_stops_reading_lists_but_not_stacked_inputs(inputs, samples_read):
    images = torch.randn(6144, 2, 2, 2)
    reading = Pass(loader(images, batch_size=1024, collate_fn=list), number=0, budget=512)
    names = {f"name {number}": "text" for number in range(12)}
    for part in images.split(1024):
        if not reading.is_full:
            reading.add({**names, "image": inputs(part), "boxes": list(part[:, 0])})
    assert reading.tally.counts().total() == samples_read
    assert len(reading.sequence(reading.input)) == samples_read
    columns = pairings_of(reading, reading.input).columns
    assert len(columns["batch['boxes'][0]"]) == len(columns[reading.input]) == 4096


def test_listed_samples_have_the_fingerprints_of_stacked_ones():
    images, labels = torch.randn(5, 3, 20, 20), torch.arange(5)
    batch = {"x": list(images), "y": labels.tolist(), "z": list(labels), "stacked": images}
    leaves = leaves_around(batch, sample_lists(batch, loader(labels, collate_fn=list)))
    stacked = {"['x'][0]": images, "['y']": labels, "['z']": labels, "['stacked']": images}
    assert {path: leaf.prints.tolist() for path, leaf in leaves.items()} == {
        f"batch{path}": leaf_of(table).prints.tolist() for path, table in stacked.items()
    }


@pytest.mark.parametrize(
    "batch",
    [
        ([torch.zeros(2, 3), torch.zeros(2, 3)], torch.zeros(2)),
        (torch.zeros(7, 3), torch.zeros(7)),
        (torch.zeros(2, 3), ["a.png", "b.png"]),
        ({"ids": torch.zeros(2, 5)}, {"ids": torch.zeros(8, 5)}),
        (torch.zeros(7, 3), torch.zeros(7, 3)),
        [(torch.zeros(7), torch.zeros(7)), (torch.zeros(5), torch.zeros(5))],
        (torch.zeros(2, 7), [7, 5], torch.zeros(2)),
        ([SimpleNamespace(mode="RGB")] * 2, [torch.zeros(7), torch.zeros(5)]),
        (["a.wav", "b.wav"], [torch.zeros(7), torch.zeros(5)]),
        ([[4, 5, 6], [7, 8, 9, 1]], [torch.zeros(7), torch.zeros(5)]),
    ],
    ids=[
        "two views",
        "two packed fields",
        "names",
        "queries and documents",
        "noisy and clean",
        "two of those",
        "lengths",
        "targets of unreadable images",
        "targets of paths",
        "targets of token lists",
    ],
)
def test_other_lists_of_that_length_are_left_alone(batch):
    assert not sample_lists(batch, loader(range(8), batch_size=2, collate_fn=list))
