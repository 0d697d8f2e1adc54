import pytest
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import DataLoader, RandomSampler, default_collate

from tests.checks.data.loading import OnlyTests, Stream, job, loader, rules_of
from tests.checks.jobs import Job, assert_named, assert_sound
from tests.helpers import blobs

RULE = "dropped-eval-samples"
ODD, EVEN = blobs(30, seed=1), blobs(32, seed=1)


@pytest.mark.parametrize("base", [Job, OnlyTests])
@pytest.mark.parametrize("wrap", [lambda data: data, Stream], ids=["dataset", "stream"])
def test_drop_last_is_named_if_samples_are_left_over(base, wrap):
    assert_named(RULE, job(val=lambda: loader(wrap(ODD), drop_last=True), base=base))
    assert not assert_sound(job(val=lambda: loader(wrap(EVEN), drop_last=True), base=base))


@pytest.mark.filterwarnings("ignore:.*shuffling enabled")
def test_sampling_with_replacement_is_named():
    sampler = RandomSampler(EVEN, replacement=True)
    assert_named(RULE, job(val=lambda: loader(EVEN, sampler=sampler)), where="replacement")


def test_a_batch_sampler_that_forgets_the_remainder_is_named():
    def build(end):
        batches = [list(range(start, min(start + 8, 30))) for start in range(0, end, 8)]
        return job(val=lambda: [loader(EVEN), DataLoader(ODD, batch_sampler=batches)])

    assert_named(RULE, build(24), where="24 arrive")
    assert_sound(build(30))


def test_a_collate_function_that_filters_is_named():
    def without_last_class(samples):
        return default_collate([sample for sample in samples if sample[0][0] < 2.5])

    data = blobs(64, seed=1)
    assert_named(RULE, job(val=lambda: loader(data, collate_fn=without_last_class)))


def test_cycling_a_shorter_loader_is_named():
    class Both(Job):
        def validation_step(self, batch, batch_idx):
            super().validation_step(batch["long"], batch_idx)

    def build(mode):
        loaders = {"long": loader(EVEN), "short": loader(blobs(16, seed=2))}
        return job(val=lambda: CombinedLoader(loaders, mode), base=Both)

    assert_named(RULE, build("max_size_cycle"), where="repeats the shorter")
    assert_sound(build("max_size"))


@pytest.mark.parametrize("limit", [2, 0.5])
def test_limits_on_the_trainer_are_sound(limit):
    build = job(val=lambda: loader(ODD, drop_last=True), limit_val_batches=limit)
    assert RULE not in rules_of(assert_sound(build))
