"""Where Checkpoint writes, and that no run touches another's files."""

import shutil
from pathlib import Path

import lightning.pytorch as pl
import pytest
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.tuner import Tuner

from lit_guide import ClassificationModule
from lit_guide.callbacks import Checkpoint
from tests.callbacks.jobs import Plain, Scripted, checkpoint_files, fit, loader, saved_step
from tests.helpers import mlp, quiet_trainer

FIRST = "lightning_logs/version_0/checkpoints"
SECOND = "lightning_logs/version_1/checkpoints"
both_kinds = pytest.mark.parametrize(
    "build", [Plain, lambda: ClassificationModule(mlp(), 3)], ids=["plain", "base"]
)


def saved_steps():
    return {name: saved_step(name) for name in checkpoint_files()}


def files_in(*folders):
    return {f"{folder}/{name}.ckpt" for folder in folders for name in ("best", "last")}


def fit_on(trainer, module, epochs):
    trainer.fit_loop.max_epochs = epochs
    trainer.fit(module, loader(), loader(8))


@both_kinds
@pytest.mark.parametrize("reuse", [False, True], ids=["new callback", "same callback"])
@pytest.mark.parametrize(
    "logger",
    [lambda: False, lambda: CSVLogger("."), lambda: CSVLogger(".", version=0)],
    ids=["no logger", "logger", "fixed version"],
)
@pytest.mark.filterwarnings("ignore:Experiment logs directory")
def test_a_fresh_run_takes_a_new_numbered_folder(build, logger, reuse):
    checkpoint = Checkpoint()
    fit(build(), checkpoint, logger=logger(), max_epochs=2)
    earlier = checkpoint_files()
    fit(build(), checkpoint if reuse else Checkpoint(), logger=logger())
    assert checkpoint_files().items() > earlier.items()
    assert set(checkpoint_files()) == files_in(FIRST, SECOND)


def test_a_reused_callback_forgets_the_best_of_the_run_before():
    checkpoint = Checkpoint()
    fit(Scripted(1), checkpoint)
    fit(Scripted(5), checkpoint)
    assert checkpoint.best_model_score == 5
    assert Path(checkpoint.best_model_path).samefile(f"{SECOND}/best.ckpt")


@both_kinds
@pytest.mark.parametrize("reuse", [False, True], ids=["new callback", "same callback"])
def test_a_fresh_fit_into_a_dirpath_with_checkpoints_is_refused(build, reuse):
    checkpoint = Checkpoint("run")
    fit(build(), checkpoint)
    earlier, module = checkpoint_files(), build()
    with pytest.raises(ValueError, match=r"already holds checkpoints.*ckpt_path='last'"):
        fit(module, checkpoint if reuse else Checkpoint("run"))
    assert module.global_step == 0
    assert checkpoint_files() == earlier


def test_a_second_fit_of_the_same_module_goes_on_in_its_folder():
    module = Scripted(1, 2)
    fit_on(fit(module, Checkpoint()), module, epochs=2)
    assert saved_steps() == {f"{FIRST}/best.ckpt": 4, f"{FIRST}/last.ckpt": 8}


@both_kinds
def test_a_second_fit_of_another_module_is_another_run(build):
    trainer = fit(build(), Checkpoint())
    earlier = checkpoint_files()
    fit_on(trainer, build(), epochs=2)
    assert checkpoint_files().items() > earlier.items()


def test_a_trainer_does_not_go_on_in_the_folder_of_one_that_borrowed_its_callback():
    checkpoint, module = Checkpoint(), Plain()
    trainer = fit(module, checkpoint)
    fit(Plain(), checkpoint)
    borrowers = checkpoint_files(SECOND)
    fit_on(trainer, module, epochs=2)
    assert checkpoint_files(SECOND) == borrowers


@pytest.mark.parametrize(("score", "best"), [(2, 4), (0, 12)])
@pytest.mark.parametrize("logger", [False, True])
def test_a_resumed_run_keeps_its_folder_and_its_best(logger, score, best):
    fit(Scripted(1, 3), Checkpoint(), max_epochs=2, logger=logger)
    fit(Scripted(score), Checkpoint(), max_epochs=3, logger=logger, ckpt_path=f"{FIRST}/last.ckpt")
    assert saved_steps() == {f"{FIRST}/best.ckpt": best, f"{FIRST}/last.ckpt": 12}


@both_kinds
def test_last_resumes_from_a_dirpath_and_starts_fresh_in_an_empty_one(build):
    with pytest.warns(UserWarning, match="no last checkpoint"):
        fit(build(), Checkpoint("run"), ckpt_path="last")
    trainer = fit(build(), Checkpoint("run"), max_epochs=2, ckpt_path="last")
    assert Path(trainer.ckpt_path).samefile("run/last.ckpt")
    assert saved_step("run/last.ckpt") == 8


def test_a_moved_run_goes_on_where_it_is_now():
    fit(Scripted(1, 3), Checkpoint("run"), max_epochs=2)
    shutil.move("run", "moved")
    checkpoint = Checkpoint()
    fit(Scripted(2), checkpoint, max_epochs=3, ckpt_path="moved/last.ckpt")
    assert saved_steps() == {"moved/best.ckpt": 4, "moved/last.ckpt": 12}
    assert Path(checkpoint.best_model_path).samefile("moved/best.ckpt")


def test_a_run_resumed_into_another_dirpath_takes_its_best_along():
    fit(Scripted(1, 3), Checkpoint("run"), max_epochs=2)
    earlier = checkpoint_files("run")
    fit(Scripted(2), Checkpoint("other"), max_epochs=3, ckpt_path="run/last.ckpt")
    assert checkpoint_files("run") == earlier
    assert checkpoint_files("other")["best.ckpt"] == earlier["best.ckpt"]
    assert saved_step("other/last.ckpt") == 12


def test_a_run_is_not_resumed_into_the_dirpath_of_another():
    fit(Plain(), Checkpoint("run"))
    fit(Plain(), Checkpoint("other"))
    earlier = checkpoint_files()
    with pytest.raises(ValueError, match="already holds checkpoints"):
        fit(Plain(), Checkpoint("other"), max_epochs=2, ckpt_path="run/last.ckpt")
    assert checkpoint_files() == earlier


@pytest.mark.filterwarnings("ignore:Be aware that when using `ckpt_path`")
def test_resuming_with_another_monitor_leaves_the_earlier_best_alone():
    fit(Plain(), Checkpoint("run"))
    earlier = checkpoint_files()
    with pytest.raises(ValueError, match="not chosen by 'train_loss'"):
        fit(Plain(), Checkpoint("run", "train_loss"), max_epochs=2, ckpt_path="last")
    fit(Plain(), Checkpoint(monitor="train_loss"), max_epochs=2, ckpt_path="run/last.ckpt")
    assert checkpoint_files().items() > earlier.items()


def test_resuming_in_the_other_direction_leaves_the_earlier_best_alone():
    fit(Scripted(1), Checkpoint("run", mode="min"))
    earlier = checkpoint_files()
    with pytest.raises(ValueError, match="was chosen with mode='min'"):
        fit(Scripted(2), Checkpoint("run", mode="max"), max_epochs=2, ckpt_path="last")
    assert checkpoint_files()["run/best.ckpt"] == earlier["run/best.ckpt"]


@pytest.mark.filterwarnings("ignore:Be aware that when using `ckpt_path`")
def test_a_run_resumed_from_plain_lightning_takes_a_new_folder():
    fit(Plain(), pl.callbacks.ModelCheckpoint("stock", save_last=True))
    earlier = checkpoint_files()
    fit(Plain(), Checkpoint(), max_epochs=2, ckpt_path="stock/last.ckpt")
    assert checkpoint_files().items() > earlier.items()
    assert saved_step(f"{FIRST}/last.ckpt") == 8


@both_kinds
@pytest.mark.parametrize(("dirpath", "folder"), [(None, FIRST), ("run", "run")])
def test_a_learning_rate_search_leaves_the_folder_to_the_fit(build, dirpath, folder):
    module = build()
    trainer = quiet_trainer(callbacks=[Checkpoint(dirpath)], enable_checkpointing=True)
    Tuner(trainer).lr_find(module, loader(), loader(8), num_training=14, early_stop_threshold=None)
    assert checkpoint_files() == {}
    trainer.fit(module, loader(), loader(8))
    assert saved_steps() == dict.fromkeys(files_in(folder), 4)


def test_evaluating_claims_no_folder(tmp_path):
    trainer = quiet_trainer(callbacks=[Checkpoint()], enable_checkpointing=True)
    trainer.validate(Plain(), loader(), verbose=False)
    assert list(tmp_path.iterdir()) == []
