from collections import Counter

import numpy as np
import pytest
import pytorch_lightning
import torch

from lit_guide import GuideDataModule
from lit_guide.callbacks import Guard
from lit_guide.callbacks.checks.data.fingerprints import Tally, leaf_of, leaves_of
from tests.checks.data.loading import Stream, loader
from tests.checks.jobs import Job, assert_sound
from tests.helpers import blobs, mlp, quiet_trainer


@pytest.mark.parametrize("width", [3, 5000])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64, torch.cfloat, torch.int8])
def test_a_fingerprint_depends_on_the_sample_and_not_on_its_batch(dtype, width):
    rows = (torch.randn(6, width) * 40).to(dtype)
    prints = leaf_of(rows).prints
    assert len(set(prints)) == 6
    assert list(leaf_of(rows[[4, 1]]).prints) == [prints[4], prints[1]]


def test_what_has_no_rows_is_passed_over():
    batch = ["text", None, torch.tensor(1), torch.eye(2).to_sparse(), np.array(["a"]), np.ones(2)]
    assert list(leaves_of(batch)) == ["batch[5]"]


def test_full_tallies_keep_the_same_samples():
    prints = leaf_of(torch.randn(100_000, 2)).prints
    large, small = Tally(), Tally()
    large.add(prints)
    small.add(prints[:30_000])
    assert 4000 < len(large.counts()) < 20_000
    assert 1000 < len(small.counts(within=large)) < len(small.counts())
    assert small.counts(within=large).keys() <= large.counts().keys()


def test_a_tally_counts_repeats_across_batches():
    prints = leaf_of(torch.randint(3000, (50_000, 1))).prints
    tally = Tally()
    for start in range(0, len(prints), 700):
        tally.add(prints[start : start + 700])
    assert tally.counts() == Counter(prints.tolist())


def test_the_other_namespace_is_observed():
    class Other(pytorch_lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = mlp()

        def training_step(self, batch):
            return torch.nn.functional.cross_entropy(self.net(batch[0]), batch[1])

        validation_step = training_step
        configure_optimizers = Job.configure_optimizers

    guard, data = Guard(select=["split-leak"]), loader(blobs(64))
    quiet_trainer(pytorch_lightning, callbacks=[guard]).fit(Other(), data, data)
    assert len(guard.findings) == 1


def jitter(inputs):
    return inputs + 0.1 * torch.randn(4)


@pytest.mark.parametrize(
    "options",
    [
        {"train": blobs(77), "train_transform": jitter, "num_workers": 2},
        {"train": blobs(77), "sample_weights": range(1, 78), "eval_transform": jitter},
        {"train": Stream(blobs(64)), "val": Stream(blobs(30, seed=1)), "num_workers": 2},
    ],
    ids=["augmented", "weighted", "streams"],
)
def test_the_guide_data_module_draws_no_finding(options):
    class Guided(Job):
        def run(self, trainer):
            trainer.fit(self, GuideDataModule(batch_size=8, **options))

    assert not assert_sound(Guided)
