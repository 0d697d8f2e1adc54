from functools import partial

import pytest
import torch
from torch.optim.lr_scheduler import ExponentialLR, StepLR

from tests.exact.jobs import AtBatch, Job, assert_same_run, crash

pytestmark = pytest.mark.filterwarnings("ignore:No positive samples", "ignore:No negative samples")


@pytest.fixture
def resume(tmp_path, capsys):
    """Stops one job after 4 batches, resumes another from it, and returns what that printed."""

    def resume(job, first=None, **options):
        (first or Job()).run(tmp_path / "run", [AtBatch(5, crash)])
        capsys.readouterr()
        trainer = job.run(tmp_path / "run", ckpt_path="last", **options)
        return trainer, capsys.readouterr().out

    return resume


def test_the_same_settings_draw_no_warning(resume):
    job = Job(patience=5, module={"scheduler": partial(StepLR, step_size=1), "warmup_steps": 9})
    _, said = resume(job, job)
    assert "Resuming at step 4, in epoch 0." in said
    assert "differ" not in said


def test_the_checkpoints_learning_rate_stays_in_force(resume, tmp_path, capsys):
    job = Job(module={"lr": 0.5})
    _resumed, said = resume(job, max_epochs=2)
    line = "learning rate: 0.05 in the checkpoint, 0.5 now. The checkpoint's 0.05 stays in force."
    assert line in said
    assert "AdamW, lr 0.05" in said
    assert "load_weights" in said
    again = job.run(tmp_path / "run", ckpt_path="last")
    assert line in capsys.readouterr().out
    assert_same_run(again, Job().run(tmp_path / "unbroken"))


@pytest.mark.parametrize(
    ("first", "second", "line"),
    [
        (Job(), Job(data={"batch_size": 6}), "batch size: 4 in the checkpoint, 6 now. The new 6"),
        (Job(), Job(size=30), "dataset length: 22 in the checkpoint, 30 now. The new 30"),
        (Job(), Job(size=10), "dataset length: 22 in the checkpoint, 10 now. The new 10"),
        (Job(), Job(module={"accumulate": 2}), "accumulation: 1 in the checkpoint, 2 now. The new"),
        (Job(), Job(module={"seed": 7}), "seed: 1 in the checkpoint, 7 now. The new 7"),
        (
            Job(),
            Job(module={"warmup_steps": 3}),
            "scheduler: none in the checkpoint, Warmup now. The new",
        ),
        (
            Job(patience=4),
            Job(patience=9),
            "val_loss: 4 in the checkpoint, 9 now. The checkpoint's",
        ),
        (
            Job(),
            Job(module={"optimizer": partial(torch.optim.AdamW, weight_decay=0.3)}),
            "weight_decay: 0.01 in the checkpoint, 0.3 now. The checkpoint's 0.01",
        ),
        (
            Job(module={"scheduler": partial(StepLR, step_size=1)}),
            Job(module={"scheduler": partial(StepLR, step_size=5)}),
            "StepLR.step_size: 1 in the checkpoint, 5 now. The checkpoint's 1",
        ),
    ],
)
def test_a_changed_setting_is_named_with_the_value_in_force(first, second, line, resume):
    resumed, said = resume(second, first)
    assert line in said
    assert resumed.current_epoch == 3


def test_another_torch_version_is_named(resume, tmp_path, capsys):
    Job().run(tmp_path, max_epochs=1)
    stored = torch.load(tmp_path / "last.ckpt")
    stored["lit_guide"]["versions"]["torch"] = "2.6.0"
    torch.save(stored, tmp_path / "last.ckpt")
    Job().run(tmp_path, ckpt_path="last")
    assert f"torch version: 2.6.0 in the checkpoint, {torch.__version__}" in capsys.readouterr().out


def test_another_thread_count_is_named(tmp_path, capsys, monkeypatch):
    Job().run(tmp_path, max_steps=1)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 99)
    Job().run(tmp_path, ckpt_path="last", max_steps=2)
    assert "in the checkpoint, 99 now. The new 99 is in force" in capsys.readouterr().out


def test_another_batch_size_goes_on_from_the_same_sample(resume, tmp_path):
    resumed, said = resume(Job(data={"batch_size": 6}), max_epochs=1)
    order = Job().run(tmp_path / "unbroken", max_epochs=1).datamodule.load("train").read
    # 16 samples were trained, and the last whole batch of 6 within them ends at 12.
    assert resumed.datamodule.load("train").read == order[12:]
    assert "repeats 4 places" in said


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({}, {"optimizer": torch.optim.SGD}),
        (
            {"scheduler": partial(StepLR, step_size=1)},
            {"scheduler": partial(ExponentialLR, gamma=0.5)},
        ),
    ],
)
def test_another_optimizer_or_scheduler_class_is_refused(first, second, resume):
    with pytest.raises(
        ValueError, match="Keep the earlier one, or start a new run from the weights"
    ):
        resume(Job(module=second), Job(module=first))
