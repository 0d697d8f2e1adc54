import numpy as np
import pytest
import torch
from lightning.pytorch.demos.boring_classes import BoringModel
from torch import nn
from torch.utils.data import (
    ConcatDataset,
    Dataset,
    RandomSampler,
    Subset,
    SubsetRandomSampler,
    TensorDataset,
    random_split,
)

from lit_guide.callbacks import Guard
from tests.checks.data.loading import (
    Nested,
    Noisy,
    OnlyTests,
    Stream,
    job,
    loader,
    nested,
    rules_of,
    shuffled,
)
from tests.checks.jobs import Job, assert_named, assert_sound
from tests.helpers import blobs, quiet_trainer

RULE = "split-leak"
DATA = blobs(96)


def split(train, val, **options):
    return job(lambda: shuffled(train), lambda: loader(val), **options)


def test_subsets_that_share_one_index_are_named():
    assert_named(RULE, split(Subset(DATA, range(65)), Subset(DATA, range(64, 96))))
    assert_sound(split(Subset(DATA, range(64)), Subset(DATA, range(64, 96))))


def test_samplers_that_overlap_are_named():
    def build(start):
        return job(
            lambda: loader(DATA, sampler=SubsetRandomSampler(range(64))),
            lambda: loader(DATA, sampler=SubsetRandomSampler(range(start, 96))),
        )

    assert_named(RULE, build(56))
    assert_sound(build(64))


def test_oversampling_before_the_split_is_named():
    rows = torch.cat([torch.arange(48), torch.arange(12).repeat(4)])
    assert_named(RULE, split(*random_split(TensorDataset(*DATA[rows]), [64, 32])))
    train, val = random_split(DATA, [64, 32])
    assert_sound(split(ConcatDataset([train, Subset(train, range(16))]), val))


def test_a_leak_behind_augmentation_is_named():
    assert_named(RULE, split(Noisy(), TensorDataset(*blobs(64)[40:])))
    assert_sound(split(Noisy(), blobs(32, seed=1)))


def test_streams_of_nested_batches_are_compared():
    def build(start):
        train, val = Stream(Subset(DATA, range(64))), Stream(Subset(DATA, range(start, 96)))
        return job(lambda: nested(train), lambda: nested(val), Nested)

    assert_named(RULE, build(48))
    assert_sound(build(64))


def test_validation_data_that_joins_training_late_is_named():
    class Grows(Job):
        def train_dataloader(self):
            late = [blobs(32, seed=1)] if self.current_epoch >= 5 else []
            return shuffled(ConcatDataset([blobs(64), *late]))

    assert_named(RULE, Grows, max_epochs=7, reload_dataloaders_every_n_epochs=1)


def test_a_test_set_is_compared_with_an_earlier_fit():
    class FitsAndTests(OnlyTests):
        def run(self, trainer):
            trainer.fit(self)
            trainer.test(self, loader(TensorDataset(*blobs(64)[:16])), verbose=False)

    assert_named(RULE, FitsAndTests, where="test samples")


@pytest.mark.parametrize(
    "draw",
    [
        lambda size: torch.randint(3, (size, 4)).float(),
        lambda size: DATA.tensors[0][torch.randint(10, (size,))],
        lambda size: torch.randint(3, (size, 4)) / 7,
    ],
    ids=["categories", "prototypes", "scaled categories"],
)
def test_inputs_with_few_possible_values_are_sound(draw):
    assert_sound(split(*(TensorDataset(draw(n), torch.randint(3, (n,))) for n in (64, 32))))


def test_overfit_batches_is_sound():
    assert_sound(split(DATA, DATA, overfit_batches=2))


def test_scoring_the_training_set_beside_a_clean_one_is_a_hint():
    build = job(val=lambda: [loader(blobs(32, seed=1)), loader(blobs(64))])
    assert_named(RULE, build, severity="hint")


def test_the_true_leak_in_lightnings_demo_model_is_only_a_hint():
    guard, model = Guard(select=[RULE]), BoringModel()
    trainer = quiet_trainer(callbacks=[guard])
    trainer.fit(model)
    assert torch.equal(trainer.train_dataloader.dataset.data, trainer.val_dataloaders.dataset.data)
    assert [finding.severity for finding in guard.findings] == ["hint"]


def test_a_whole_set_that_leaks_is_not_called_about_all():
    assert assert_named(RULE, split(DATA, DATA)).message.startswith("All of the validation")


def reading_tokens(tokens):
    class Reads(Job):
        def __init__(self):
            super().__init__(nn.Sequential(nn.Embedding(50, 2), nn.Flatten(), nn.Linear(20, 3)))

    data, generator = TensorDataset(tokens, tokens[:, 0] % 3), torch.Generator().manual_seed(0)
    return split(*random_split(data, [0.67, 0.33], generator), base=Reads)


def test_tokens_that_were_oversampled_before_the_split_are_named():
    torch.manual_seed(0)
    sentences = torch.randint(50, (60, 10))
    assert_named(RULE, reading_tokens(torch.cat([sentences, sentences[torch.randint(12, (36,))]])))
    assert_sound(reading_tokens((torch.randint(50, (128, 1)) + torch.arange(10)) % 50))


def test_two_splits_of_one_folder_are_named_behind_augmentation():
    class Folder(torch.utils.data.Dataset):
        def __init__(self, root, noise):
            self.root, self.noise = root, noise
            self.samples = [(f"{number}.png", number % 3) for number in range(96)]

        def __len__(self):
            return 96

        def __getitem__(self, index):
            clean = np.random.default_rng([index, len(self.root)]).normal(size=4)
            noise = self.noise * torch.randn(4)
            return torch.tensor(clean).float() + noise, self.samples[index][1]

    def build(root, start):
        train, val = Subset(Folder("all", 0.1), range(64)), Folder(root, 0)
        return split(train, Subset(val, range(start, 96)), max_epochs=1)

    assert_named(RULE, build("all", 48))
    assert_sound(build("all", 64))
    assert_sound(build("other", 48))


class Paired(Job):
    def loss(self, batch):
        return super().loss((batch[0][:, :4] + batch[1][:, :4], batch[2]))


def pairs(numbers, store):
    """Of 40 drugs with 40 proteins, which are wider."""
    generator = torch.Generator().manual_seed(0)
    drugs, proteins = (torch.randn(40, width, generator=generator) for width in (4, 9))
    numbers = torch.randperm(1600, generator=generator)[numbers]
    return store(TensorDataset(drugs[numbers % 40], proteins[numbers // 40], numbers % 3))


@pytest.mark.parametrize("store", [list, lambda data: data], ids=["list", "tensors"])
def test_new_pairs_of_known_parts_are_a_hint_and_known_pairs_a_leak(store):
    def build(start):
        train, val = pairs(slice(160), store), pairs(slice(start, start + 40), store)
        return split(train, val, base=Paired, max_epochs=1)

    (hint,) = [hint for hint in assert_sound(build(160)) if hint.rule == RULE]
    assert "share one of their inputs" in hint.message
    assert_named(RULE, build(150), where="About 25%")


@pytest.mark.parametrize("shape", [(96,), (96, 1)])
@pytest.mark.parametrize("replacement", [False, True])
def test_copies_are_named_though_each_has_an_index_of_its_own(shape, replacement):
    rows = torch.cat([torch.arange(48), torch.arange(12).repeat(4)])
    data = TensorDataset(*DATA[rows], torch.arange(96).view(shape))
    train, val = map(list, random_split(data, [64, 32], torch.Generator().manual_seed(0)))
    sampler = RandomSampler(train, replacement, num_samples=128 if replacement else None)
    assert_named(RULE, job(lambda: loader(train, sampler=sampler), lambda: loader(val)))


def test_a_leak_in_a_large_table_is_named_beside_categories_that_recur():
    generator = torch.Generator().manual_seed(0)
    categories = torch.randint(3, (41_000, 4), generator=generator).float()
    numbers = torch.randn(41_000, 6, generator=generator)
    data = TensorDataset(categories, numbers, categories[:, 0].long())
    build = job(
        lambda: shuffled(TensorDataset(*data[:40_000]), batch_size=1000),
        lambda: loader(TensorDataset(*data[39_000:]), batch_size=1000),
        Paired,
    )
    message = assert_named(RULE, build, max_epochs=1).message
    assert 45 <= int(message.removeprefix("About ").partition("%")[0]) <= 55


def interactions(users, size, store, known=0):
    """Of random users with 2,000 items. The last 2,000 are scored, with `known` from training."""
    generator = torch.Generator().manual_seed(0)
    numbers = torch.tensor(np.random.default_rng(0).choice(users * 2000, size, replace=False))
    present, user = (numbers // 2000).unique(return_inverse=True)
    features = torch.randn(len(present), 9, generator=generator)[user]
    items = torch.randn(2000, 4, generator=generator)[numbers % 2000]
    data = TensorDataset(features, items, numbers % 3)
    train = data[torch.randperm(size - 2000, generator=generator)]
    val = data[size - 2000 - known : size - known]
    return job(lambda: store(train), lambda: store(val), Paired, max_epochs=1)


def stored(tensors):
    return loader(TensorDataset(*tensors), batch_size=500)


def in_batches(tensors):
    return loader(list(zip(*(t.split(500) for t in tensors), strict=True)), batch_size=None)


@pytest.mark.parametrize(
    ("users", "size", "store", "batches"),
    [
        (6000, 4000, stored, 1.0),
        (20_000, 30_000, stored, 1.0),
        (1_000_000, 100_000, in_batches, 1.0),
        (1_000_000, 60_000, stored, 1),
    ],
)
def test_new_pairs_are_a_hint_however_rarely_a_part_recurs(users, size, store, batches):
    hints = assert_sound(interactions(users, size, store), limit_train_batches=batches)
    assert RULE in rules_of(hints)


@pytest.mark.parametrize("users", [20_000, 1_000_000])
def test_known_pairs_of_many_users_are_counted_without_the_new_ones(users):
    message = assert_named(RULE, interactions(users, 30_000, in_batches, known=400)).message
    assert 16 <= int(message.removeprefix("About ").partition("%")[0]) <= 24


def test_a_leak_of_unique_inputs_is_named_though_the_rest_is_drawn_anew():
    def with_noise(rows):
        return TensorDataset(*DATA[rows], torch.randn(96, 2)[rows])

    assert_named(RULE, split(with_noise(slice(64)), with_noise(slice(48, 96))))


def test_oversampling_before_the_split_is_named_behind_augmentation():
    rows = torch.cat([torch.arange(48), torch.arange(12).repeat(4)])
    rows = rows[torch.randperm(96, generator=torch.Generator().manual_seed(0))]
    train = Noisy()
    train.inputs, train.labels = DATA[rows[:64]]
    assert_named(RULE, split(train, TensorDataset(*DATA[rows[64:]])))


IMAGES = torch.randn(96, 4, 4, 3, generator=torch.Generator().manual_seed(0))


class Segments(Dataset):
    def __init__(self, rows, jitter):
        self.masks, self.images, self.jitter = IMAGES[rows, :, :, 0] > 0, IMAGES[rows], jitter

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        image = self.images[index].flatten()[:4]
        label = self.masks[index].sum() % 3
        return image + 0.1 * torch.randn(4) if self.jitter else image, label


def test_augmented_images_that_are_stored_beside_their_masks_are_named():
    def build(start):
        return split(Segments(slice(64), True), Segments(slice(start, start + 32), False))

    assert "About 50%" in assert_named(RULE, build(48)).message
    assert_sound(build(64))


class Series(Segments):
    """Each sample's values, beside a wider table that the step doesn't need."""

    def __init__(self, rows, beside):
        self.images, self.beside = IMAGES[rows, 0, :, 1:2], beside

    def __getitem__(self, index):
        return self.images[index].flatten(), index % 3


@pytest.mark.parametrize(
    "beside",
    [IMAGES[:48, :, :, 0].repeat(2, 1, 1), IMAGES[:, :, :, 0].relu().to_sparse()],
    ids=["a calendar that samples share", "a sparse adjacency"],
)
def test_a_wider_table_beside_the_inputs_is_not_taken_for_them(beside):
    rows = torch.arange(96)
    train, val = (Series(part, beside.index_select(0, part)) for part in rows.split(64))
    assert_sound(split(train, val))


def test_a_string_counts_as_part_of_a_sample():
    def build(text):
        samples = [(*DATA[number % 40], text(number)) for number in range(192)]
        return split(samples[:144], samples[144:], base=IgnoresText)

    class IgnoresText(Job):
        def loss(self, batch):
            return super().loss(batch[:2])

    assert RULE in rules_of(assert_sound(build(lambda number: f"question {number}")))
    assert_named(RULE, build(lambda number: f"{number // 144}/{number % 40}.png"), where="All")
    assert_named(RULE, build(lambda number: "train" if number < 144 else "val"), where="All")
