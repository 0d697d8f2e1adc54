"""What Checkpoint saves, and when."""

from math import inf, nan

import lightning.pytorch as pl
import pytest
import torch
from torchmetrics.classification import MulticlassAccuracy

from lit_guide import ClassificationModule, RegressionModule
from lit_guide.callbacks import Checkpoint
from tests.callbacks.jobs import Plain, Scripted, at, checkpoint_files, fit, loader, saved_step
from tests.helpers import mlp, quiet_trainer, weights


def saved_steps():
    return {name: saved_step(f"run/{name}") for name in checkpoint_files("run")}


@pytest.mark.parametrize(
    ("scores", "mode", "best_epoch"),
    [
        ([3, 1, 2], None, 1),
        ([3, 1, 2], "max", 0),
        ([1, 1, 1], None, 0),
        ([nan, 2, nan], "min", 1),
        ([nan, 2, nan], "max", 1),
        ([2, -inf, 3], "min", 0),
        ([inf, 1, 2], "max", 2),
    ],
)
def test_best_is_the_best_finite_score_and_last_is_the_latest(scores, mode, best_epoch):
    checkpoint = Checkpoint("run", mode=mode)
    fit(Scripted(*scores), checkpoint, max_epochs=3)
    assert saved_steps() == {"best.ckpt": 4 * (best_epoch + 1), "last.ckpt": 12}
    assert checkpoint.best_model_score == scores[best_epoch]


def test_a_score_that_is_never_finite_leaves_no_best_and_says_so(capsys):
    fit(Scripted(nan, inf), Checkpoint("run"), max_epochs=2)
    assert saved_steps() == {"last.ckpt": 8}
    assert "val_loss was never finite" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("options", "scores", "best", "last"),
    [
        ({"check_val_every_n_epoch": 2, "max_epochs": 5}, [2, 1], 16, 20),
        ({"val_check_interval": 2, "max_epochs": 2}, [4, 3, 1, 2], 6, 8),
        ({"val_check_interval": 3, "max_epochs": 2}, [2, 1], 7, 8),
        (
            {"val_check_interval": 5, "check_val_every_n_epoch": None, "max_epochs": 3},
            [2, 1],
            10,
            12,
        ),
        ({"max_steps": 6, "max_epochs": 2}, [1], 4, 6),
    ],
)
def test_best_holds_the_weights_that_were_scored(options, scores, best, last):
    fit(Scripted(*scores), Checkpoint("run", every_n_steps=1), **options)
    assert saved_steps() == {"best.ckpt": best, "last.ckpt": last}


def test_last_is_the_latest_when_a_run_stops_early():
    stopping = pl.callbacks.EarlyStopping("val_loss", patience=1)
    fit(Scripted(1, 2), Checkpoint("run"), stopping, max_epochs=9, val_check_interval=3)
    assert saved_steps() == {"best.ckpt": 3, "last.ckpt": 7}


@pytest.mark.parametrize("build", [Plain, lambda: ClassificationModule(mlp(), 3)])
def test_every_n_steps_counts_optimizer_steps(build):
    saves = []

    class Recorder(pl.Callback):
        def on_save_checkpoint(self, trainer, module, checkpoint):
            saves.append((trainer.global_step, trainer.fit_loop.batch_idx + 1))

    callbacks = [Checkpoint(every_n_steps=2), Recorder()]
    trainer = quiet_trainer(
        callbacks=callbacks, enable_checkpointing=True, accumulate_grad_batches=3
    )
    trainer.fit(build(), loader(14, batch_size=1))
    assert saves == [(2, 6), (4, 12), (5, 14)]


@pytest.mark.parametrize(
    "options", [{"validate": False}, {"limit_val_batches": 0}], ids=["no loader", "no batches"]
)
@pytest.mark.parametrize("build", [Plain, lambda: ClassificationModule(mlp(), 3)])
def test_without_validation_only_last_is_written_and_one_line_says_so(build, options, capsys):
    fit(build(), Checkpoint("run"), max_epochs=2, **options)
    assert saved_steps() == {"last.ckpt": 8}
    assert capsys.readouterr().out.count("only last.ckpt") == 1


@pytest.mark.parametrize("name", ["train_error_loss", "value_loss", "val_loss"])
def test_a_score_logged_by_a_hook_needs_no_validation_loop(name, capsys):
    logs = at("on_train_epoch_end", lambda m: m.log(name, [2.0, 1.0, 3.0][m.current_epoch]))
    fit(Plain(), Checkpoint("run", monitor=name), logs, max_epochs=3, validate=False)
    assert saved_steps() == {"best.ckpt": 8, "last.ckpt": 12}
    assert "only last.ckpt" not in capsys.readouterr().out


@pytest.mark.parametrize("build", [Plain, lambda: ClassificationModule(mlp(), 3)])
def test_a_misspelt_monitor_is_caught_at_the_sanity_check(build):
    module = build()
    with pytest.raises(ValueError, match=r"monitor 'val_los'\. Did you mean 'val_loss'"):
        fit(module, Checkpoint(monitor="val_los"))
    assert module.global_step == 0


def test_without_a_sanity_check_a_misspelt_monitor_does_not_cost_the_epoch():
    with pytest.raises(ValueError, match="Nothing logs the monitor"):
        fit(Plain(), Checkpoint("run", "val_los"), num_sanity_val_steps=0, max_epochs=3)
    assert saved_steps() == {"last.ckpt": 4}


class CostlyStep(Plain):
    def validation_step(self, batch, batch_idx):
        super().validation_step(batch, batch_idx)
        if not self.trainer.sanity_checking:
            self.log("val_full_loss", 1.0)


class CostlyEnd(Plain):
    def on_validation_epoch_end(self):
        if not self.trainer.sanity_checking:
            self.log("val_full_loss", 1.0)


@pytest.mark.parametrize("build", [CostlyStep, CostlyEnd])
def test_a_score_left_out_of_the_sanity_check_is_no_typo(build):
    fit(build(), Checkpoint("run", "val_full_loss"))
    assert saved_steps() == {"best.ckpt": 4, "last.ckpt": 4}


class LogsMetric(Plain):
    def __init__(self):
        super().__init__()
        self.metric = MulticlassAccuracy(3)

    def validation_step(self, batch, batch_idx):
        self.metric(self(batch[0]), batch[1])
        self.log("val_hits", self.metric)


@pytest.mark.parametrize(
    ("build", "options", "expected"),
    [
        (Plain, {}, ("val_loss", "min")),
        (LogsMetric, {"monitor": "val_hits"}, ("val_hits", "max")),
        (LogsMetric, {"monitor": "val_hits", "mode": "min"}, ("val_hits", "min")),
        (lambda: Scripted(1, name="val/loss"), {"monitor": "val/loss"}, ("val/loss", "min")),
        (lambda: ClassificationModule(mlp(), 3), {}, ("val_loss", "min")),
        (
            lambda: ClassificationModule(mlp(), 3, monitor="val_accuracy"),
            {},
            ("val_accuracy", "max"),
        ),
        (lambda: ClassificationModule(mlp(), 3, monitor_mode="max"), {}, ("val_loss", "max")),
        (
            lambda: ClassificationModule(mlp(), 3),
            {"monitor": "val_accuracy"},
            ("val_accuracy", "max"),
        ),
        (lambda: RegressionModule(mlp(outputs=1), monitor="val_mae"), {}, ("val_mae", "min")),
    ],
)
def test_monitor_and_direction_come_from_the_argument_the_module_or_the_name(
    build, options, expected
):
    checkpoint = Checkpoint(**options)
    fit(build(), checkpoint)
    assert (checkpoint.monitor, checkpoint.mode) == expected


def test_an_unknown_direction_is_asked_for_before_training():
    module = Scripted(1, name="val_score")
    with pytest.raises(ValueError, match=r"higher or a lower 'val_score'.*mode="):
        fit(module, Checkpoint(monitor="val_score"))
    assert module.global_step == 0


@pytest.mark.parametrize(("monitor", "index"), [(None, 0), ("val_loss/dataloader_idx_1", 1)])
@pytest.mark.parametrize("build", [Plain, lambda: ClassificationModule(mlp(), 3)])
def test_of_several_loaders_the_first_counts_unless_another_is_named(build, monitor, index):
    module, checkpoint, loaders = build(), Checkpoint(monitor=monitor), [loader(8), loader(12)]
    quiet_trainer(callbacks=[checkpoint], enable_checkpointing=True).fit(module, loader(), loaders)
    inputs, labels = loaders[index].dataset.tensors
    expected = torch.nn.functional.cross_entropy(module.eval()(inputs), labels)
    assert float(checkpoint.best_model_score) == pytest.approx(expected.item(), abs=1e-6)


def test_best_and_last_are_found_by_name():
    module, history = Scripted(2, 1, 3), []
    recorder = at("on_train_epoch_end", lambda m: history.append(weights(m)))
    trainer = fit(module, Checkpoint(), recorder, max_epochs=3)
    for name, epoch in [("best", 1), ("last", 2)]:
        trainer.test(module, loader(), ckpt_path=name, verbose=False)
        assert torch.equal(weights(module), history[epoch])


@pytest.mark.parametrize(
    ("build", "given"),
    [
        (Plain, lambda: [Checkpoint()]),
        (lambda: ClassificationModule(mlp(), 3), list),
        (lambda: ClassificationModule(mlp(), 3), lambda: [pl.callbacks.ModelCheckpoint()]),
    ],
)
def test_it_replaces_the_checkpoint_that_the_trainer_adds(build, given):
    trainer = fit(build(), *given(), enable_checkpointing=True)
    assert [type(callback) for callback in trainer.checkpoint_callbacks] == [Checkpoint]
    assert sorted(name.rpartition("/")[2] for name in checkpoint_files()) == [
        "best.ckpt",
        "last.ckpt",
    ]


@pytest.mark.parametrize("validate", [True, False])
def test_a_fast_dev_run_writes_nothing(validate, tmp_path, capsys):
    fit(Plain(), Checkpoint(every_n_steps=1), fast_dev_run=2, validate=validate)
    assert list(tmp_path.iterdir()) == []
    assert "ckpt" not in capsys.readouterr().out


@pytest.mark.parametrize("options", [{"mode": "up"}, {"every_n_steps": 0}, {"every_n_steps": 1.5}])
def test_a_bad_argument_is_named(options):
    with pytest.raises(ValueError, match=f"{next(iter(options))}=.* is not valid"):
        Checkpoint(**options)
