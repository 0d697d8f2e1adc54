import pytest
import torch
from torch.utils.data import RandomSampler, TensorDataset

from tests.checks.data.loading import Nested, Noisy, Stream, job, loader, nested
from tests.checks.jobs import assert_named, assert_sound
from tests.helpers import blobs

RULE = "duplicate-samples"
STREAMS = {
    "plain": lambda sharded: Stream(blobs(32), sharded),
    "shuffled by each worker": lambda sharded: Stream(blobs(32), sharded, shuffles=True),
    "augmented": lambda sharded: Stream(Noisy(), sharded),
}


@pytest.mark.parametrize("stream", STREAMS.values(), ids=STREAMS)
def test_a_stream_that_ignores_its_workers_is_named(stream):
    assert_named(RULE, job(lambda: loader(stream(False), num_workers=2)), max_epochs=1)
    assert_sound(job(lambda: loader(stream(True), num_workers=2)), max_epochs=1)


def test_a_validation_stream_of_nested_batches_is_named():
    def build(sharded):
        stream = Stream(blobs(32, seed=1), sharded)
        return job(lambda: nested(blobs(64)), lambda: nested(stream, num_workers=2), Nested)

    assert_named(RULE, build(False), where="workers", max_epochs=1)
    assert_sound(build(True), max_epochs=1)


def test_sampling_with_replacement_is_sound():
    class Resampled(Stream):
        def __iter__(self):
            return (self.data[index] for index in torch.randint(32, (64,)))

    data = blobs(32)
    assert_sound(job(lambda: loader(data, sampler=RandomSampler(data, replacement=True))))
    assert_sound(job(lambda: loader(Resampled(data), num_workers=2)), max_epochs=1)


def test_naturally_repeated_rows_are_sound():
    twice = TensorDataset(*(tensor.repeat_interleave(2, 0) for tensor in blobs(32).tensors))
    assert_sound(job(lambda: loader(Stream(twice, sharded=True), num_workers=2)), max_epochs=1)
