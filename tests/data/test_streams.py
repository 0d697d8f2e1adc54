"""Iterable datasets."""

import random

import pytest
import torch
from torch.utils.data import IterableDataset, get_worker_info

from lit_guide import ClassificationModule, GuideDataModule
from tests.data.recording import epochs_of
from tests.helpers import blobs, mlp, quiet_trainer


class Naive(IterableDataset):
    """Shuffles itself, and knows nothing of workers."""

    def __iter__(self):
        for index in random.sample(range(21), 21):
            yield index, torch.rand(()).item()


class Sharding(IterableDataset):
    def __len__(self):
        return 21

    def __iter__(self):
        worker = get_worker_info()
        for index in range(worker.id, 21, worker.num_workers) if worker else range(21):
            yield index, torch.rand(()).item()


class Rows(IterableDataset):
    def __init__(self, size):
        self.size = size
        self.epochs = []

    def set_epoch(self, epoch):
        self.epochs.append(epoch)

    def __iter__(self):
        return iter(list(blobs(self.size)))


def jitter(index):
    return index + random.random()


@pytest.mark.parametrize("num_workers", [0, 2])
@pytest.mark.parametrize("stream", [Naive, Sharding])
def test_each_sample_comes_once_per_epoch_with_new_draws(stream, num_workers):
    data = GuideDataModule(
        stream(), batch_size=4, num_workers=num_workers, train_transform=jitter, seed=1
    )
    epochs = epochs_of(data).values()
    assert [sorted(int(row[0]) for row in epoch) for epoch in epochs] == [list(range(21))] * 2
    draws = {round(draw % 1, 7) for epoch in epochs for row in epoch for draw in row}
    assert len(draws) == 2 * 21 * 2


def test_a_stream_that_ignores_workers_is_read_alike_by_any_number():
    def run(seed, num_workers):
        options = {"seed": seed, "num_workers": num_workers, "train_transform": jitter}
        return epochs_of(GuideDataModule(Naive(), batch_size=4, **options))

    assert run(1, num_workers=0) == run(1, num_workers=2) != run(2, num_workers=0)


def test_streams_serve_every_stage():
    train = Rows(20)
    data = GuideDataModule(train, Rows(9), Rows(9), Rows(9), batch_size=8, drop_last=True)
    module, trainer = ClassificationModule(mlp(), 3), quiet_trainer(max_epochs=2)
    trainer.fit(module, data)
    assert (trainer.global_step, train.epochs) == (4, [0, 1])
    inputs, labels = blobs(9).tensors
    loss = torch.nn.functional.cross_entropy(module(inputs), labels).item()
    assert trainer.test(module, data)[0]["test_loss"] == pytest.approx(loss)
    torch.testing.assert_close(torch.cat(trainer.predict(module, data)), module(inputs).detach())


def test_a_stream_without_val_trains_and_says_why_nothing_validates(capsys):
    trainer = quiet_trainer(enable_checkpointing=True)
    trainer.fit(ClassificationModule(mlp(), 3), GuideDataModule(Rows(20)))
    output = capsys.readouterr().out
    assert "a stream can't be split" in output
    assert "only last.ckpt" in output


def test_a_stream_with_a_length_gives_the_loader_one():
    assert len(GuideDataModule(Sharding(), batch_size=4).train_dataloader()) == 6


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"train": Rows(0)}, "train stream is empty"),
        ({"train": Rows(3), "drop_last": True}, "leaves no batch"),
        ({"train": Rows(3), "val_fraction": 0.3}, "can't split an iterable"),
        ({"train": Rows(3), "sample_weights": [1, 1, 1]}, "can't apply to an iterable"),
    ],
)
def test_what_a_stream_cannot_do_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        list(GuideDataModule(**options).train_dataloader())


def test_a_seed_that_the_stream_sets_itself_holds():
    class Seeded(IterableDataset):
        def __iter__(self):
            torch.manual_seed(5)
            return (torch.rand(()) for _ in range(5))

    loader = GuideDataModule(
        test=Seeded(), batch_size=2, eval_transform=lambda x: x + 0 * torch.rand(())
    ).test_dataloader()
    assert torch.cat(list(loader)).tolist() == [draw.item() for draw in Seeded()]
