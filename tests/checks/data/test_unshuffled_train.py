import pytest
import torch
from torch.utils.data import Subset, TensorDataset

from tests.checks.data.loading import Nested, Noisy, Stream, job, loader, nested, rules_of, shuffled
from tests.checks.jobs import Job, assert_named, assert_sound
from tests.helpers import blobs

RULE = "unshuffled-train"
ORDER = blobs(64).tensors[1].argsort().tolist()
SORTED = Subset(blobs(64), ORDER)


@pytest.mark.parametrize("epochs", [1, 3])
def test_data_sorted_by_class_is_named(epochs):
    assert_named(RULE, job(lambda: loader(SORTED)), max_epochs=epochs)
    assert not assert_sound(job(lambda: shuffled(SORTED)), max_epochs=epochs)


def test_augmented_and_nested_batches_are_named():
    data = Subset(Noisy(), ORDER)
    assert_named(RULE, job(lambda: nested(data), lambda: nested(blobs(32, seed=1)), Nested))


def test_one_of_several_loaders_is_named():
    class Both(Job):
        def training_step(self, batch, batch_idx):
            return self.loss(batch["a"]) + self.loss(batch["b"])

    build = job(lambda: {"a": shuffled(Noisy(seed=2)), "b": loader(SORTED)}, base=Both)
    assert_named(RULE, build, where="TensorDataset")


def test_a_large_set_is_named_although_only_its_first_class_is_seen():
    data = TensorDataset(torch.randn(3000, 4), torch.arange(3000) // 1000)
    assert_named(RULE, job(lambda: loader(data), limit_train_batches=4))


def test_data_in_no_order_of_labels_is_a_hint():
    assert RULE in rules_of(assert_sound(job(lambda: loader(blobs(64)))))


@pytest.mark.parametrize(
    "train",
    [lambda: loader(Stream(SORTED)), lambda: loader(SORTED, sampler=list(range(64)))],
    ids=["stream", "custom sampler"],
)
def test_an_order_of_the_users_own_is_sound(train):
    assert RULE not in rules_of(assert_sound(job(train)))


def test_episodes_that_are_drawn_at_each_read_have_no_order():
    class Episodes(Noisy):
        def __getitem__(self, index):
            return self.inputs[torch.randperm(64)[:3]], torch.arange(3)

    class FewShot(Job):
        def training_step(self, batch, batch_idx):
            return self.loss([part.flatten(0, 1) for part in batch])

    assert RULE not in rules_of(assert_sound(job(lambda: loader(Episodes()), base=FewShot)))


def test_a_dataset_that_is_shuffled_by_hand_is_sound():
    class Shuffles(Job):
        def on_train_epoch_end(self):
            self.trainer.train_dataloader.dataset.indices = torch.randperm(64).tolist()

    assert not assert_sound(job(lambda: loader(Subset(blobs(64), ORDER)), base=Shuffles))
