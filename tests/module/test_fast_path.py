"""The default path does nothing twice, and doesn't wait for a device."""

import random

import numpy as np
import pytest
import torch
from lightning.pytorch.trainer.connectors.data_connector import warning_cache
from torch.utils.data import Dataset, Subset, TensorDataset

from lit_guide import ClassificationModule, GuideDataModule
from lit_guide._practices.clipping import _clip_by_norm
from lit_guide.callbacks import EpochReport, Guard, GuardError
from tests.helpers import blobs, mlp, needs_cuda, quiet_trainer

LABELS = {
    "classes": torch.tensor([0, 2, 1]),
    "ignored": torch.tensor([0, -100, 1]),
    "soft": torch.eye(3),
}


@pytest.mark.parametrize("kind", LABELS)
def test_labels_are_checked_without_reading_the_device(kind):
    # A meta tensor has no values, so any read raises.
    module = ClassificationModule(mlp().to("meta"), 3)
    batch = module._apply_batch_transfer_handler(
        [torch.ones(3, 4), LABELS[kind]], torch.device("meta")
    )
    assert module.step(batch).count == (2 if kind == "ignored" else 3)


def test_labels_that_were_edited_on_the_device_are_read_there():
    module = ClassificationModule(mlp().to("meta"), 3)
    batch = module._apply_batch_transfer_handler(
        [torch.ones(3, 4), LABELS["classes"]], torch.device("meta")
    )
    batch[1].add_(1)
    with pytest.raises(RuntimeError, match="meta"):
        module.step(batch)


@needs_cuda
def test_a_training_step_never_waits_for_cuda():
    class Strict(ClassificationModule):
        def on_train_batch_start(self, batch, batch_idx):
            torch.cuda.set_sync_debug_mode("error" if batch_idx else "default")

        def on_train_batch_end(self, outputs, batch, batch_idx):
            torch.cuda.set_sync_debug_mode("default")

    trainer = quiet_trainer(accelerator="cuda", callbacks=[EpochReport()])
    trainer.fit(Strict(mlp(), 3, guard=False), GuideDataModule(blobs(), batch_size=4))
    assert trainer.global_step == 9


def test_the_gradients_norm_is_computed_once_a_step(monkeypatch):
    calls, norms = [], torch._foreach_norm
    monkeypatch.setattr(torch, "_foreach_norm", lambda *args: calls.append(1) or norms(*args))
    module = ClassificationModule(mlp(), 3)
    callbacks = [EpochReport(), Guard(select=["non-finite"])]
    quiet_trainer(callbacks=callbacks).fit(module, GuideDataModule(blobs(), batch_size=4))
    # The report reads the first step's norm itself, before it knows that clipping will.
    assert len(calls) == 9 + 1


class SpoilsBeforeClipping(ClassificationModule):
    def spoil(self):
        if self.global_step == 6:
            next(self.parameters()).grad[0, 0] = torch.nan

    def on_before_optimizer_step(self, optimizer):
        self.spoil()


class SpoilsAfterClipping(ClassificationModule):
    def configure_gradient_clipping(self, *args, **kwargs):
        super().configure_gradient_clipping(*args, **kwargs)
        SpoilsBeforeClipping.spoil(self)


class SpoilsAfterItsOwnClipping(ClassificationModule):
    def on_before_optimizer_step(self, optimizer):
        self.trainer.gradient_clip_val = None
        self.clip_gradients(optimizer, 1.0)
        SpoilsBeforeClipping.spoil(self)


class SpoilsAtTheEndOfClipping(ClassificationModule):
    def clip_gradients(self, *args, **kwargs):
        super().clip_gradients(*args, **kwargs)
        SpoilsBeforeClipping.spoil(self)


@pytest.mark.parametrize(
    "kind",
    [
        SpoilsBeforeClipping,
        SpoilsAfterClipping,
        SpoilsAfterItsOwnClipping,
        SpoilsAtTheEndOfClipping,
    ],
)
def test_no_nan_from_around_clipping_reaches_the_weights(kind):
    module = kind(mlp(), 3)
    with pytest.raises(GuardError, match=r"non-finite(.|\n)*step 6"):
        quiet_trainer().fit(module, GuideDataModule(blobs(), batch_size=4))
    assert all(parameter.isfinite().all() for parameter in module.parameters())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize("share_of_norm", [0.1, 0.995, 1.0, 1.005, 1.02, 10])
def test_clipping_gives_the_bits_that_torch_gives(dtype, share_of_norm):
    torch.manual_seed(0)
    ours, torchs = (list(mlp().to(dtype).parameters()) for _ in range(2))
    for one, other in zip(ours, torchs, strict=True):
        one.grad = torch.randn_like(one)
        other.grad = one.grad.clone()
    limit = share_of_norm * torch.nn.utils.get_total_norm([p.grad for p in ours]).item()
    assert _clip_by_norm(ours, limit) == torch.nn.utils.clip_grad_norm_(torchs, limit)
    assert all(torch.equal(a.grad, b.grad) for a, b in zip(ours, torchs, strict=True))


class OneByOne(TensorDataset):
    """A subclass may read differently, so it doesn't get the shortcut."""


def test_a_tensor_dataset_read_at_once_gives_the_same_batches():
    tensors = torch.arange(60.0).reshape(3, 20).T, torch.arange(20)
    at_once, one_by_one = (
        list(
            GuideDataModule(
                Subset(kind(*tensors), range(-3, 14)), batch_size=4, seed=0
            ).train_dataloader()
        )
        for kind in (TensorDataset, OneByOne)
    )
    torch.testing.assert_close(at_once, one_by_one, rtol=0, atol=0, check_stride=True)


class Batched(Dataset):
    def __init__(self):
        self.calls = []

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return index

    def __getitems__(self, indices):
        self.calls.append(len(indices))
        return list(indices)


def test_a_dataset_that_reads_batches_is_asked_for_them():
    loader = GuideDataModule(test=(source := Batched()), batch_size=4).test_dataloader()
    assert torch.cat(list(loader)).tolist() == list(range(12))
    assert source.calls == [4, 4]


class RarelyRandom(Dataset):
    def __len__(self):
        return 40

    def __getitem__(self, index):
        draws = {11: random.random, 22: np.random.rand, 33: lambda: torch.rand(()).item()}
        return draws.get(index, float)()


@pytest.mark.parametrize("batch_size", [1, 4])
def test_a_generator_that_is_first_used_late_is_seeded_all_the_same(batch_size):
    def read(batch_size):
        data = GuideDataModule(test=RarelyRandom(), batch_size=batch_size)
        return torch.cat(list(data.test_dataloader()))

    assert torch.equal(read(batch_size), read(40))
    assert read(40).count_nonzero() == 3


def test_lightning_warns_of_a_transfer_hook_only_if_the_user_wrote_one(recwarn):
    class Own(ClassificationModule):
        def transfer_batch_to_device(self, batch, device, dataloader_idx):
            return batch

    def is_warned_of(kind):
        warning_cache.clear()
        quiet_trainer().fit(kind(mlp(), 3), GuideDataModule(blobs()))
        return any("transfer_batch_to_device" in str(warning.message) for warning in recwarn)

    assert not is_warned_of(ClassificationModule)
    assert is_warned_of(Own)
