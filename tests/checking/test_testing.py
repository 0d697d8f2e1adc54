"""assert_trains_cleanly."""

import pytest
import pytorch_lightning
from torch.utils.data import DataLoader

from lit_guide import ClassificationModule, GuideDataModule
from lit_guide.callbacks import EvalModeAssertion, Guard
from lit_guide.testing import assert_trains_cleanly
from tests.checking.jobs import Long, contents, long_job_of
from tests.helpers import blobs, mlp


class Careless(Long):
    def validation_step(self, batch, batch_idx):
        self.train()
        super().validation_step(batch, batch_idx)


def test_sound_jobs_pass_and_leave_no_files():
    assert assert_trains_cleanly(long_job_of(pytorch_lightning)()) == []
    assert assert_trains_cleanly(ClassificationModule(mlp(), 3), GuideDataModule(blobs(200))) == []
    assert contents() == {}


def test_hints_are_returned():
    loaders = DataLoader(blobs(64), batch_size=8), DataLoader(blobs(16, seed=1), batch_size=8)
    assert [hint.rule for hint in assert_trains_cleanly(Long(), *loaders)] == ["unshuffled-train"]


@pytest.mark.parametrize("callbacks", [[], [EvalModeAssertion()], [Guard(raise_on="warning")]])
def test_a_warning_fails_with_its_text(callbacks):
    with pytest.raises(AssertionError, match=r"(?s)Careless does not.*train-mode-in-eval.*Fix: "):
        assert_trains_cleanly(Careless(), callbacks=callbacks)


def test_a_guard_of_ones_own_can_let_a_rule_pass():
    guard = Guard(ignore=["train-mode-in-eval"])
    assert assert_trains_cleanly(Careless(), callbacks=[guard], max_steps=8) == []


def test_checking_nothing_is_no_pass():
    with pytest.raises(AssertionError, match="no training step"):
        assert_trains_cleanly(Long(), limit_train_batches=0)
    with pytest.raises(ValueError, match="must be a LightningModule, not this Sequential"):
        assert_trains_cleanly(mlp())
