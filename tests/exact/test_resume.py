import contextlib
import random
import shutil
from functools import partial

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.callbacks import GradientAccumulationScheduler, ModelCheckpoint
from lightning.pytorch.plugins import MixedPrecision
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader

from lit_guide import GuideDataModule
from lit_guide.callbacks import Checkpoint
from tests.exact.jobs import (
    PLATEAU,
    AtBatch,
    Augmented,
    Job,
    Module,
    Stop,
    ask_to_stop,
    assert_same_run,
    crash,
)
from tests.helpers import REPOSITORY, blobs, mlp, needs_cuda, quiet_trainer, weights

pytestmark = pytest.mark.filterwarnings("ignore:No positive samples", "ignore:No negative samples")


class OwnPlateau(Module):
    """Lightning steps this scheduler, after the epoch's checkpoint is written."""

    interval = "epoch"

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        config = {"monitor": "val_loss", "interval": self.interval, "strict": False}
        return [optimizer], [{"scheduler": PLATEAU(optimizer), **config}]


class OwnStepPlateau(OwnPlateau):
    interval = "step"


class Manual(Module):
    def __init__(self, **options):
        super().__init__(**options)
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.manual_backward(super().training_step(batch, batch_idx))
        if batch_idx % 2:
            self.optimizers().step()
            self.optimizers().zero_grad()


JOBS = {
    "plateau": Job(module={"scheduler": PLATEAU, "warmup_steps": 8}),
    "accumulation": Job(
        module={"accumulate": 4, "scheduler": partial(lr_scheduler.StepLR, step_size=1)}
    ),
    "validation in mid-epoch": Job(
        module={"scheduler": PLATEAU, "scheduler_interval": "step", "accumulate": 2},
        trainer={"val_check_interval": 3},
    ),
    "validation across epochs": Job(
        module={"scheduler": PLATEAU},
        trainer={"val_check_interval": 8, "check_val_every_n_epoch": None},
    ),
    "max_steps": Job(
        module={"scheduler": partial(lr_scheduler.OneCycleLR, max_lr=0.1, total_steps=15)},
        trainer={"max_steps": 15, "max_epochs": None, "log_every_n_steps": 2},
    ),
    "a schedule sized by the run": Job(
        module={"scheduler": partial(lr_scheduler.OneCycleLR, max_lr=0.1)}
    ),
    "early stopping": Job(patience=2, trainer={"max_epochs": 9}),
    "early stopping in mid-epoch": Job(
        patience=3, trainer={"val_check_interval": 4, "max_epochs": 9}
    ),
    "Lightning's plateau": Job(kind=OwnPlateau),
    "Lightning's plateau by step": Job(kind=OwnStepPlateau, trainer={"val_check_interval": 2}),
    "manual optimization": Job(kind=Manual),
    "weighted and limited": Job(
        data={"sample_weights": list(range(22)), "drop_last": True},
        trainer={"limit_train_batches": 4, "max_epochs": 4, "reload_dataloaders_every_n_epochs": 1},
    ),
}
TWO_EPOCHS = range(1, 14)


@pytest.mark.slow
@pytest.mark.parametrize("name", JOBS)
def test_a_crash_at_any_step_resumes_bit_for_bit(name, tmp_path):
    job = JOBS[name]
    unbroken = job.run(tmp_path / "unbroken")
    for number in TWO_EPOCHS:
        folder = tmp_path / str(number)
        stopped = job.run(folder, [AtBatch(number, crash)])
        assert stopped.interrupted
        assert_same_run(job.run(folder, ckpt_path="last"), unbroken, stopped)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["plateau", "validation in mid-epoch", "manual optimization"])
def test_should_stop_at_any_batch_resumes_bit_for_bit(name, tmp_path):
    job = JOBS[name]
    unbroken = job.run(tmp_path / "unbroken")
    for number in TWO_EPOCHS:
        folder = tmp_path / str(number)
        job.run(folder, [AtBatch(number, ask_to_stop)], every_n_steps=None)
        # Stopping forces one more validation, which may be the best.
        assert_same_run(job.run(folder, ckpt_path="last"), unbroken, but="/best")


@pytest.mark.slow
@pytest.mark.parametrize("saved_by", ["Checkpoint", "the user, after the fit"])
@pytest.mark.parametrize("name", ["plateau", "accumulation"])
def test_a_run_that_reached_max_steps_goes_on_bit_for_bit(name, saved_by, tmp_path):
    job = JOBS[name]
    unbroken = job.run(tmp_path / "unbroken")
    for steps in range(1, unbroken.global_step * 2 // 3 + 2):
        folder, path = tmp_path / str(steps), "last"
        stopped = job.run(folder, max_steps=steps, every_n_steps=None)
        if saved_by != "Checkpoint":
            stopped.save_checkpoint(path := tmp_path / "own.ckpt")
        assert_same_run(job.run(folder, ckpt_path=path, max_steps=99), unbroken)


class WithoutAverage(OwnStepPlateau):
    def on_train_batch_end(self, *args):
        """ModelCheckpoint saves before this hook."""


@pytest.mark.slow
def test_every_file_of_lightnings_own_checkpoint_resumes_bit_for_bit(tmp_path):
    job = Job(kind=WithoutAverage, module={"accumulate": 2}, trainer={"val_check_interval": 3})
    savers = [
        ModelCheckpoint(tmp_path / "steps", save_top_k=-1, every_n_train_steps=1),
        ModelCheckpoint(tmp_path / "validations", save_top_k=-1, save_on_train_epoch_end=False),
    ]
    unbroken = job.run(tmp_path / "unbroken", savers)
    files = [*(tmp_path / "steps").iterdir(), *(tmp_path / "validations").iterdir()]
    assert len(files) == 15
    for number, file in enumerate(files):
        resumed = job.run(tmp_path / str(number), ckpt_path=file)
        assert_same_run(resumed, unbroken, but="/best")


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_jobs_of_any_shape_resume_bit_for_bit_from_several_stops(seed, tmp_path):
    draw = random.Random(seed)
    batch_size = draw.choice([2, 4, 6])
    size = 2 * draw.randint(6, 15)
    batches = -(-size // batch_size)
    job = Job(
        size,
        module={"accumulate": draw.randint(1, 4), "scheduler": PLATEAU},
        data={"batch_size": batch_size},
        trainer={
            "val_check_interval": draw.choice([1.0, draw.randint(1, batches)]),
            "check_val_every_n_epoch": draw.choice([1, 2]),
            "max_epochs": 4,
            "max_steps": draw.choice([-1, 99]),
        },
    )
    for number in sorted(draw.sample(range(1, 4 * batches), 3)):
        stop = AtBatch(number, crash, draw.choice(["on_train_batch_start", "on_train_batch_end"]))
        job.run(tmp_path / "run", [stop], ckpt_path="last", every_n_steps=draw.randint(1, 3))
    assert_same_run(job.run(tmp_path / "run", ckpt_path="last"), job.run(tmp_path / "unbroken"))


def resumed_after(number, job, tmp_path, make=dict):
    """Returns the resumed run and an unbroken one. `make` builds each one's Trainer options."""
    options = make()
    job.run(tmp_path / "run", [*options.pop("callbacks", ()), AtBatch(number, crash)], **options)
    resumed = job.run(tmp_path / "run", ckpt_path="last", **make())
    return resumed, job.run(tmp_path / "unbroken", **make())


def test_the_skipped_samples_are_not_read(tmp_path):
    Job().run(tmp_path, [AtBatch(5, crash)])
    resumed = Job().run(tmp_path, ckpt_path="last", max_epochs=1)
    assert len(resumed.datamodule.load("train").read) == 22 - 4 * 4


def test_the_loss_scaler_resumes(tmp_path):
    def make():
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**24, growth_interval=3)
        return {"plugins": [MixedPrecision("16-mixed", "cpu", scaler)]}

    resumed, unbroken = resumed_after(10, JOBS["plateau"], tmp_path, make)
    assert resumed.precision_plugin.scaler.get_scale() < 2.0**24
    assert_same_run(resumed, unbroken)


def test_an_accumulation_schedule_holds_in_the_resumed_epoch(tmp_path):
    def make():
        return {"callbacks": [GradientAccumulationScheduler({1: 2})]}

    assert_same_run(*resumed_after(10, Job(), tmp_path, make))


@pytest.mark.slow
def test_the_worker_count_may_change_on_resuming(tmp_path):
    Job(data={"num_workers": 2}).run(tmp_path / "run", [AtBatch(9, crash)])
    resumed = Job(data={"num_workers": 1}).run(tmp_path / "run", ckpt_path="last")
    assert_same_run(resumed, Job().run(tmp_path / "unbroken"))


@needs_cuda
def test_a_run_on_cuda_resumes_bit_for_bit(tmp_path):
    job = Job(module={"accumulate": 2}, trainer={"accelerator": "cuda"})
    job.kind = type("NoAuroc", (Module,), {"configure_metrics": lambda self: {}})
    assert_same_run(*resumed_after(10, job, tmp_path))


@pytest.mark.parametrize("name", ["early stopping", "early stopping in mid-epoch", "max_steps"])
def test_resuming_a_finished_run_trains_no_further(name, tmp_path):
    finished = JOBS[name].run(tmp_path)
    resumed = JOBS[name].run(tmp_path, ckpt_path="last")
    assert_same_run(resumed, finished)
    assert resumed.callback_metrics["val_loss"] == finished.callback_metrics["val_loss"]


def fit_with_own_loader(folder, *callbacks, **options):
    trainer, module, _ = Job().build(folder, callbacks)
    loaders = DataLoader(Augmented(22), 4, shuffle=True), DataLoader(blobs(7), 4)
    with contextlib.suppress(Stop):
        trainer.fit(module, *loaders, **options)
    return trainer


def test_an_own_shuffling_loader_resumes_exactly_between_epochs(tmp_path):
    fit_with_own_loader(tmp_path / "run", AtBatch(7, crash))
    resumed = fit_with_own_loader(tmp_path / "run", ckpt_path="last")
    assert_same_run(resumed, fit_with_own_loader(tmp_path / "unbroken"))


def test_an_own_loader_in_mid_epoch_is_said_to_repeat(tmp_path, capsys):
    fit_with_own_loader(tmp_path, AtBatch(9, crash))
    with pytest.warns(UserWarning, match="not resumable"):
        fit_with_own_loader(tmp_path, ckpt_path="last")
    assert "up to 2 of this epoch's batches repeat" in capsys.readouterr().out


class PlainModule(pl.LightningModule):
    def __init__(self, network):
        super().__init__()
        self.network = network

    def training_step(self, batch):
        return torch.nn.functional.cross_entropy(self.network(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


@pytest.mark.parametrize("outside", [False, True])
@pytest.mark.parametrize("number", [4, 7, 9])
def test_a_plain_module_gets_its_data_in_order(number, outside, tmp_path):
    def fit(folder, *callbacks, **options):
        module = PlainModule(mlp())
        data = GuideDataModule(Augmented(22), val_fraction=0, batch_size=4, seed=0)
        saver = Checkpoint(tmp_path / folder, every_n_steps=1)
        trainer = quiet_trainer(
            callbacks=[*callbacks, saver], enable_checkpointing=True, max_epochs=2
        )
        with contextlib.suppress(Stop):
            trainer.fit(module, data.train_dataloader() if outside else data, **options)
        return weights(module)

    fit("run", AtBatch(number, crash))
    assert torch.equal(fit("run", ckpt_path="last"), fit("unbroken"))


def test_a_format_1_file_from_inside_an_accumulation_window_resumes(tmp_path):
    # last.ckpt of this job, asked to stop at batch 9. It is never written again.
    job = JOBS["accumulation"]
    shutil.copy(REPOSITORY / "tests/fixtures/format_1_mid_epoch.ckpt", tmp_path / "last.ckpt")
    resumed, unbroken = job.run(tmp_path, ckpt_path="last"), job.run(tmp_path / "unbroken")
    assert min(step for step, _ in resumed.logger.rows) > 1
    # Another machine wrote it. Adam magnifies the rounding in a bias that BatchNorm cancels.
    found, expected = (run.lightning_module.model[-1].weight for run in (resumed, unbroken))
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-4)
