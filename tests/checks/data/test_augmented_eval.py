import pytest
import torch
from torch.utils.data import default_collate, random_split

from tests.checks.data.loading import Noisy, OnlyTests, Stream, job, loader, rules_of, shuffled
from tests.checks.jobs import Job, assert_named, assert_sound
from tests.helpers import blobs

RULE = "augmented-eval"


def test_a_random_split_of_an_augmented_dataset_is_named():
    train, val = random_split(Noisy(96), [64, 32])
    assert_named(RULE, job(lambda: shuffled(train), lambda: loader(val)), where="Noisy")
    assert_sound(job(lambda: shuffled(Noisy())))


@pytest.mark.filterwarnings("ignore:.*shuffling enabled")
def test_a_shuffled_loader_is_named_only_if_it_augments():
    assert_named(RULE, job(val=lambda: shuffled(Noisy(32, seed=1))))
    assert not assert_sound(job(val=lambda: shuffled(blobs(32, seed=1))))


def test_the_loader_is_named_where_there_are_several():
    build = job(val=lambda: [loader(blobs(32, seed=1)), loader(Noisy(32, seed=2))])
    assert_named(RULE, build, where="Noisy in loader 1")


def test_a_collate_function_in_workers_is_named():
    def jitter(samples):
        inputs, labels = default_collate(samples)
        return inputs + torch.rand(()), labels

    val = loader(blobs(32, seed=1), collate_fn=jitter, num_workers=1)
    assert_named(RULE, job(val=lambda: val), max_epochs=1)


def test_a_transfer_hook_that_starts_to_augment_late_is_named():
    class Always(Job):
        def augments(self):
            return self.current_epoch >= 5

        def on_after_batch_transfer(self, batch, dataloader_idx):
            return batch[0] + self.augments() * torch.randn_like(batch[0]), batch[1]

    class InTraining(Always):
        def augments(self):
            return self.trainer.training

    assert "batch transfer hooks" in assert_named(RULE, Always, max_epochs=7).fix
    assert_sound(InTraining)


def test_an_augmented_stream_is_named():
    assert_named(RULE, job(val=lambda: loader(Stream(Noisy(32, seed=1)))))


def test_a_single_test_run_is_named():
    assert_named(RULE, job(val=lambda: loader(Noisy()), base=OnlyTests))
    assert_sound(OnlyTests)


class Denoising(Noisy):
    def __getitem__(self, index):
        return (*super().__getitem__(index), self.inputs[index])


class Masked(Noisy):
    def __getitem__(self, index):
        mask = torch.rand(4) < 0.5
        return self.inputs[index] * ~mask, self.labels[index], self.inputs[index] * mask


@pytest.mark.parametrize("dataset", [Denoising, Masked])
def test_noise_that_is_the_task_is_a_hint(dataset):
    assert RULE in rules_of(assert_sound(job(val=lambda: loader(dataset(32, seed=1)))))


def blurred(pictures, size):
    return torch.nn.functional.avg_pool2d(pictures, size, 1, size // 2)


class Pictures(Noisy):
    """Each sample is a picture of 8 by 8 pixels and a target of the same shape and type."""

    def __init__(self, draw):
        super().__init__(32, seed=1)
        self.pictures = torch.randn(32, 1, 8, 8, generator=torch.Generator().manual_seed(0))
        self.masks = (blurred(self.pictures, 3) > 0).float()
        self.draw = draw

    def __getitem__(self, index):
        return self.draw(self.pictures[index], self.masks[index], torch.randn(1, 8, 8))


class PixelByPixel(Job):
    def validation_step(self, batch, batch_idx):
        self(batch[0].reshape(-1, 4))


@pytest.mark.parametrize("sanity_steps", [0, 2], ids=["two passes", "a rehearsal"])
@pytest.mark.parametrize(
    "draw",
    [
        lambda picture, mask, noise: (picture + 0.3 * noise, mask),
        lambda picture, mask, noise: (picture * (1 + noise.mean()), 255 * mask),
    ],
    ids=["noise", "brightness"],
)
def test_a_segmentation_mask_is_not_the_clean_input(draw, sanity_steps):
    build = job(val=lambda: loader(Pictures(draw)), base=PixelByPixel)
    assert_named(RULE, build, num_sanity_val_steps=sanity_steps)


@pytest.mark.parametrize(
    "draw",
    [
        lambda picture, mask, noise: (mask + 0.1 * noise, mask),
        lambda picture, mask, noise: (mask + 10 * noise, mask),
        lambda picture, mask, noise: (2 * mask + mask.roll(1, 2) + 0.1 * noise, mask),
        lambda picture, mask, noise: (blurred(picture.sign(), 7) + 0.01 * noise, picture.sign()),
        lambda picture, mask, noise: (picture.roll(1, 2) + 0.1 * noise, picture),
        lambda picture, mask, noise: (picture * (1 + noise.mean()), 0 * mask),
    ],
    ids=[
        "a drawing",
        "a drawing in heavy noise",
        "a blurred drawing",
        "blurred dots",
        "a shifted picture",
        "silence under a recorded noise",
    ],
)
def test_restoring_a_picture_is_a_hint(draw):
    build = job(val=lambda: loader(Pictures(draw)), base=PixelByPixel)
    assert RULE in rules_of(assert_sound(build))


@pytest.mark.parametrize("seed", range(4))
def test_deblurring_a_picture_too_large_to_read_whole_is_a_hint(seed):
    dots = (torch.rand(1, 128, 128, generator=torch.Generator().manual_seed(seed)) < 0.1).float()
    data = Pictures(lambda *_: (blurred(dots, 5) + 0.02 * torch.randn_like(dots), dots))
    assert RULE in rules_of(assert_sound(job(val=lambda: loader(data), base=PixelByPixel)))


def test_a_scale_that_is_fitted_after_the_sanity_check_is_sound():
    class Rescales(Job):
        def on_train_start(self):
            self.trainer.val_dataloaders.dataset.tensors[0].div_(2)

    assert not assert_sound(Rescales)


def test_a_large_shuffled_set_and_a_single_validation_are_named():
    assert_named(RULE, job(val=lambda: shuffled(Noisy(300, seed=1)), max_epochs=1))
    once = job(val=lambda: loader(Noisy(32, seed=1)), max_epochs=1, num_sanity_val_steps=0)
    assert_named(RULE, once)


@pytest.mark.parametrize(
    "labels",
    [
        [torch.arange(3)],
        [torch.arange(2)],
        [torch.tensor([0, 0, 1, 1])],
        [torch.eye(5)],
        [torch.eye(5).long()],
        [torch.arange(5), torch.arange(5) < 1, torch.tensor(5)],
    ],
    ids=[
        "numbers",
        "one shot",
        "two classes",
        "one-hot floats",
        "one-hot integers",
        "flags beside them",
    ],
)
def test_few_shot_episodes_that_are_drawn_anew_are_a_hint(labels):
    class Episodes(Noisy):
        def __getitem__(self, index):
            return self.inputs[torch.randperm(64)[: len(labels[0])]], *labels

    class FewShot(Job):
        def validation_step(self, batch, batch_idx):
            self(batch[0].flatten(0, 1))

    build = job(val=lambda: loader(Episodes(seed=1)), base=FewShot)
    assert RULE in rules_of(assert_sound(build))


@pytest.mark.parametrize(
    "constant", [[1, 1, 1], [1, 0, 0], [1, 0]], ids=["mask", "one-hot label", "one of two"]
)
def test_noise_beside_a_constant_vector_is_no_episode(constant):
    class Beside(Noisy):
        def __getitem__(self, index):
            return super().__getitem__(index)[0], torch.tensor(constant)

    class Unlabelled(Job):
        def validation_step(self, batch, batch_idx):
            self(batch[0])

    assert_named(RULE, job(val=lambda: loader(Beside(seed=1)), base=Unlabelled))
