"""The split, the order and the augmentation of map-style datasets."""

import random
from collections import Counter, namedtuple

import numpy as np
import pytest
import torch
from lightning.pytorch import seed_everything
from torch.utils.data import Dataset, get_worker_info

from lit_guide import GuideDataModule
from lit_guide._loading.samplers import EvenBatches
from tests.data.recording import epochs_of, indices, rows
from tests.helpers import needs_cuda, quiet_trainer


class Draws(Dataset):
    """Each sample is its index, and one draw from each global generator."""

    def __init__(self, size=20):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return index, torch.rand(()).item(), np.random.rand(), random.random()


def test_the_split_is_a_partition_that_only_split_seed_decides():
    def held_out(**options):
        data = GuideDataModule(Draws(50), val_fraction=0.2, **options)
        train, val = indices(data.train_dataloader()), indices(data.val_dataloader())
        assert (sorted(train + val), len(val)) == (list(range(50)), 10)
        return val

    first = held_out()
    seed_everything(9)
    assert first == held_out(seed=5, batch_size=7, drop_last=False) != held_out(split_seed=1)


@pytest.mark.parametrize(("fraction", "size"), [(0.001, 1), (0.999, 19), (0, 0)])
def test_neither_side_of_a_split_is_empty(fraction, size):
    assert len(indices(GuideDataModule(Draws(), val_fraction=fraction).val_dataloader())) == size


def test_a_given_val_leaves_train_whole():
    data = GuideDataModule(Draws(20), Draws(5))
    assert (len(indices(data.train_dataloader())), indices(data.val_dataloader())) == (
        20,
        [0, 1, 2, 3, 4],
    )


Pair = namedtuple("Pair", "x y")


@pytest.mark.parametrize(
    ("sample", "transform", "expected"),
    [
        ((1, 1), lambda k: lambda x: x + k, lambda k: [[1 + k], [1]]),
        (Pair(1, 1), lambda k: lambda x: x + k, lambda k: Pair([1 + k], [1])),
        ({"x": 1}, lambda k: lambda sample: {"x": sample["x"] + k}, lambda k: {"x": [1 + k]}),
        (1, lambda k: lambda x: x + k, lambda k: [1 + k]),
    ],
)
def test_each_side_of_a_split_gets_its_own_transform(sample, transform, expected):
    transforms = {"train_transform": transform(10), "eval_transform": transform(20)}
    data = GuideDataModule([sample] * 2, test=[sample], predict=[sample], **transforms)
    loaders = (
        data.train_dataloader,
        data.val_dataloader,
        data.test_dataloader,
        data.predict_dataloader,
    )
    for loader, added in zip(loaders, (10, 20, 20, 20), strict=True):
        (batch,) = loader()
        assert torch.utils._pytree.tree_map(torch.Tensor.tolist, batch) == expected(added)


def test_epochs_seeds_and_generators_never_repeat_a_draw_or_an_order():
    runs = [epochs_of(GuideDataModule(Draws(), val_fraction=0, seed=seed)) for seed in (1, 2)]
    epochs = [epoch for run in runs for epoch in run.values()]
    orders = {tuple(row[0] for row in epoch) for epoch in epochs}
    draws = {round(draw, 6) for epoch in epochs for row in epoch for draw in row[1:]}
    assert (len(orders), len(draws)) == (4, 4 * 20 * 3)
    assert all(sorted(order) == list(range(20)) for order in orders)


@pytest.mark.parametrize("options", [{"batch_size": 3}, {"num_workers": 1}, {"num_workers": 2}])
def test_order_and_augmentation_depend_on_neither_workers_nor_batch_size(options):
    expected = epochs_of(GuideDataModule(Draws(), seed=1, batch_size=4))
    assert epochs_of(GuideDataModule(Draws(), seed=1, **{"batch_size": 4, **options})) == expected


def test_draws_that_restore_the_generator_differ_between_batches():
    class Forks(Draws):
        def __getitem__(self, index):
            with torch.random.fork_rng(devices=[]):
                return (torch.rand(()).item(),)

    epochs = epochs_of(GuideDataModule(Forks(), val_fraction=0, batch_size=1, seed=1))
    assert len({row for epoch in epochs.values() for row in epoch}) == 2 * 20


@pytest.mark.filterwarnings("ignore:get_state and legacy")
def test_another_numpy_generator_is_seeded_and_put_back():
    default = np.random.get_bit_generator()
    np.random.set_bit_generator(np.random.PCG64(0))
    try:
        sizes = (2, 5)
        first, second = (
            rows(
                GuideDataModule(Draws(), val_fraction=0, seed=1, batch_size=size).train_dataloader()
            )
            for size in sizes
        )
        assert first == second
        assert np.random.random() == np.random.default_rng(0).random()
    finally:
        np.random.set_bit_generator(default)


def test_a_samples_augmentation_does_not_depend_on_the_split():
    whole = rows(GuideDataModule(Draws(), seed=1, val_fraction=0).train_dataloader())
    assert set(rows(GuideDataModule(Draws(), seed=1).train_dataloader())) < set(whole)


@pytest.mark.parametrize("num_workers", [0, 2])
def test_a_resumed_run_reads_the_next_epoch_with_its_drawn_seed(num_workers, capsys):
    epochs_of(GuideDataModule(Draws()), count=1)
    seed = int(capsys.readouterr().out.split("Data seed ")[1].split()[0])
    resumed = epochs_of(GuideDataModule(Draws(), num_workers=num_workers), 2, "run.ckpt")
    assert resumed == {1: epochs_of(GuideDataModule(Draws(), seed=seed))[1]}


def test_none_takes_the_seed_in_force():
    seed_everything(4)
    assert epochs_of(GuideDataModule(Draws())) == epochs_of(GuideDataModule(Draws(), seed=4))


def test_each_pass_of_a_plain_loop_is_a_new_epoch():
    loader = GuideDataModule(Draws(), seed=1).train_dataloader()
    assert {0: rows(loader), 1: rows(loader)} == epochs_of(GuideDataModule(Draws(), seed=1))


def test_evaluation_data_is_the_same_on_every_read_and_for_every_seed():
    first, second = (GuideDataModule(Draws(), seed=seed).val_dataloader() for seed in (1, 2))
    assert rows(first) == rows(first) == rows(second)


def test_reading_leaves_the_global_generators_alone():
    def draws(read):
        seed_everything(1, verbose=False)
        read(GuideDataModule(Draws()).train_dataloader())
        return Draws()[0]

    assert draws(list) == draws(len)


def test_weights_follow_their_samples_through_the_split():
    weights = [(0, 1, 3)[index % 3] for index in range(3000)]
    data = GuideDataModule(Draws(3000), sample_weights=weights, val_fraction=0.2, seed=0)
    drawn, held_out = indices(data.train_dataloader()), indices(data.val_dataloader())
    counts = Counter(index % 3 for index in drawn)
    assert (len(drawn), counts[0], set(drawn) & set(held_out)) == (2400, 0, set())
    assert counts[2] / 2400 == pytest.approx(0.75, abs=0.04)
    assert {index % 3 for index in held_out} == {0, 1, 2}


def test_drop_last_is_for_training_only():
    data = GuideDataModule(Draws(), Draws(), batch_size=8, eval_batch_size=15, drop_last=True)
    assert [len(batch[0]) for batch in data.train_dataloader()] == [8, 8]
    assert [len(batch[0]) for batch in data.val_dataloader()] == [15, 5]


def test_load_is_called_once_per_split_that_is_needed():
    asked = []

    class Loading(GuideDataModule):
        def load(self, split):
            asked.append(split)
            return Draws() if split == "train" else None

    assert len(epochs_of(Loading())[1]) == 18
    assert asked == ["train", "val"]


def test_a_list_of_datasets_gives_a_loader_for_each():
    loaders = GuideDataModule(test=[Draws(3), Draws(5)]).test_dataloader()
    assert [len(indices(loader)) for loader in loaders] == [3, 5]


def test_workers_persist_between_epochs():
    def worker_seed(_):
        return get_worker_info().seed

    loader = GuideDataModule(
        [0], val_fraction=0, num_workers=1, train_transform=worker_seed
    ).train_dataloader()
    assert list(loader) == list(loader)


def test_memory_is_not_pinned_for_a_cpu_trainer(monkeypatch):
    data = GuideDataModule(Draws())
    trainer = quiet_trainer()
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert data.train_dataloader().pin_memory
    data.trainer = trainer
    assert not data.train_dataloader().pin_memory


@needs_cuda
def test_batches_are_pinned_with_cuda():
    assert next(iter(GuideDataModule(Draws()).train_dataloader()))[0].is_pinned()


@pytest.mark.parametrize("ranks", [2, 3, 4])
@pytest.mark.parametrize("batch_size", [1, 2, 5])
def test_ranks_evaluate_each_sample_once_in_equally_many_batches(ranks, batch_size):
    for size in range(1, 40):
        shares = [EvenBatches(size, batch_size, rank, ranks) for rank in range(ranks)]
        batches = [b for share in shares for n, b in enumerate(share) if n != share.filler]
        assert sorted(index for batch in batches for index in batch) == list(range(size))
        assert len({len(list(share)) for share in shares}) == 1
        assert all(0 < len(batch) <= batch_size for batch in batches)


def test_generated_validation_and_test_data_differ():
    data = GuideDataModule(val=Draws(), test=[Draws(), Draws()])
    assert (
        len({tuple(rows(loader)) for loader in (data.val_dataloader(), *data.test_dataloader())})
        == 3
    )
