"""Lightning's private attributes still mean what we take them to mean."""

import inspect
from datetime import timedelta
from functools import partial

import lightning.pytorch as pl
import pytest
import torch
from lightning.fabric.utilities.distributed import DistributedSamplerWrapper
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.plugins import MixedPrecision, Precision
from torch.utils.data import SubsetRandomSampler, get_worker_info
from torchmetrics import MaxMetric, MeanMetric

from lit_guide.callbacks._support import internals
from tests.callbacks import test_check_internals, test_loop_internals
from tests.callbacks.jobs import Plain, at, fit, loader, seen_at
from tests.helpers import quiet_trainer


def test_each_function_has_a_test():
    functions = inspect.getmembers(internals, inspect.isfunction)
    names = [name for name, function in functions if function.__module__ == internals.__name__]
    tests = {*globals(), *vars(test_loop_internals), *vars(test_check_internals)}
    assert [name for name in names if f"test_{name}" not in tests] == []


def test_running_hook():
    module, seen = Plain(), []
    module.net.register_forward_hook(lambda *args: seen.append(internals.running_hook(module)))
    assert seen_at("on_train_end", internals.running_hook, module) == ["on_train_end"]
    assert seen == ["validation_step"] * 2 + ["training_step"] * 4 + ["validation_step"] * 2
    assert internals.running_hook(module) is None


def test_is_lightnings_closure():
    module, closures = Plain(), []

    def watch(module):
        optimizer = module.trainer.optimizers[0]
        optimizer.register_step_pre_hook(lambda _, args, kwargs: closures.append(kwargs["closure"]))

    seen_at("on_train_start", watch, module)
    assert [internals.is_lightnings_closure(closure) for closure in closures] == [True] * 4
    assert not any(map(internals.is_lightnings_closure, [None, print, partial(print)]))


def test_is_accumulating():
    seen = seen_at(
        "on_train_batch_end",
        lambda module: internals.is_accumulating(module.trainer),
        accumulate_grad_batches=3,
    )
    assert seen == [True, True, False, False]


def test_batch_progress():
    kept = []

    def read(module):
        kept.append(internals.batch_progress(module.trainer))
        return kept[0].is_last_batch

    assert seen_at("on_train_batch_start", read) == [False, False, False, True]


def test_was_given_precision_plugin():
    assert not internals.was_given_precision_plugin(quiet_trainer())
    assert not internals.was_given_precision_plugin(quiet_trainer(precision="bf16-mixed"))
    assert internals.was_given_precision_plugin(quiet_trainer(plugins=[Precision()]))
    strategy = pl.strategies.SingleDeviceStrategy(precision_plugin=Precision())
    assert internals.was_given_precision_plugin(quiet_trainer(strategy=strategy))


def test_build_precision_plugin():
    trainer = quiet_trainer()
    plugin = internals.build_precision_plugin(trainer, "bf16-mixed")
    assert (type(plugin), plugin.precision, plugin.device) == (MixedPrecision, "bf16-mixed", "cpu")
    assert trainer.precision == "32-true"


def test_logged_metric_object():
    class Job(Plain):
        def validation_step(self, batch, batch_idx):
            self.mean.update(1.0)
            self.log_dict({"object": self.mean, "number": 1.0})

    def read(module):
        names = ("object", "number", "absent")
        return [internals.logged_metric_object(module.trainer, name) for name in names]

    module = Job()
    module.mean = MeanMetric()
    found, number, absent = seen_at("on_validation_end", read, module)[-1]
    assert found is module.mean
    assert (number, absent) == (None, None)


def test_latest_scores():
    class Job(Plain):
        def training_step(self, batch, batch_idx):
            self.log("mean", 1.0, on_step=False, on_epoch=True)
            return super().training_step(batch, batch_idx)

    def has_mean(module):
        return "mean" in internals.latest_scores(module.trainer)

    assert seen_at("on_train_epoch_end", has_mean, Job()) == [False]
    assert seen_at("on_train_end", has_mean, Job()) == [True]


def test_names_in_running_loop():
    class Job(Plain):
        def training_step(self, batch, batch_idx):
            self.log("trained", 1.0)
            return super().training_step(batch, batch_idx)

        def validation_step(self, batch, batch_idx):
            self.log("validated", 1.0, on_step=True, on_epoch=True)

    seen = seen_at("on_validation_end", lambda m: internals.names_in_running_loop(m.trainer), Job())
    assert seen[-1] == {"validated"}


def test_is_scoring_one_batch():
    seen = []

    class Spy(MeanMetric):
        def compute(self):
            seen.append(internals.is_scoring_one_batch(self))
            return super().compute()

    metric = Spy()
    metric(1.0)
    metric.compute()
    assert seen == [True, False]


def test_keeps_only_extremes():
    assert internals.keeps_only_extremes(MaxMetric())
    assert not internals.keeps_only_extremes(MeanMetric())


def test_last_saved_step():
    callback = pl.callbacks.ModelCheckpoint(every_n_train_steps=3)
    assert internals.last_saved_step(callback) == 0
    quiet_trainer(callbacks=[callback], enable_checkpointing=True).fit(Plain(), loader())
    assert internals.last_saved_step(callback) % 3 == 0 < internals.last_saved_step(callback)


def test_save_intervals():
    kind, hour = pl.callbacks.ModelCheckpoint, timedelta(hours=1)
    assert internals.save_intervals(kind()) == (0, None)
    assert internals.save_intervals(kind(every_n_train_steps=3)) == (3, None)
    assert internals.save_intervals(kind(train_time_interval=hour)) == (0, hour)


@pytest.mark.parametrize(("interval", "expected"), [(1.0, True), (0.5, False)])
def test_saves_at_epoch_end(interval, expected):
    def read(module):
        return internals.saves_at_epoch_end(pl.callbacks.ModelCheckpoint(), module.trainer)

    assert seen_at("on_train_epoch_end", read, val_check_interval=interval) == [expected]


def test_users_sampler():
    sampler = SubsetRandomSampler([3, 1, 2])
    assert internals.users_sampler(sampler) is sampler
    assert internals.users_sampler(DistributedSamplerWrapper(sampler, 2, 0)) is sampler


def test_averages_weights_periodically():
    kind = pl.strategies.DDPStrategy
    assert internals.averages_weights_periodically(kind(model_averaging_period=4))
    assert not internals.averages_weights_periodically(kind())


def test_add_loader_scores():
    add = at(
        "on_validation_epoch_end", lambda m: internals.add_loader_scores(m.trainer, 1, {"a": 2})
    )
    results = quiet_trainer(callbacks=[add]).validate(Plain(), [loader(), loader()], verbose=False)
    assert [result.get("a") for result in results] == [None, 2]


def test_checkpoint_settings():
    changes = {
        "dirpath": "a",
        "filename": "a",
        "monitor": "a",
        "verbose": True,
        "save_last": True,
        "save_top_k": -1,
        "save_on_exception": True,
        "save_weights_only": True,
        "mode": "max",
        "auto_insert_metric_name": False,
        "every_n_train_steps": 2,
        "train_time_interval": timedelta(hours=1),
        "every_n_epochs": 2,
        "save_on_train_epoch_end": False,
        "enable_version_counter": False,
    }
    kind = pl.callbacks.ModelCheckpoint
    assert set(changes) == set(inspect.signature(kind).parameters)
    default = internals.checkpoint_settings(kind())
    assert internals.checkpoint_settings(kind()) == default
    for name, value in changes.items():
        assert internals.checkpoint_settings(kind(**{name: value})) != default, name


@pytest.mark.parametrize(
    ("options", "is_default"),
    [({}, True), ({"max_depth": 2}, False), ({"header_style": "a"}, False)],
)
def test_summary_settings(options, is_default):
    kind = pl.callbacks.RichModelSummary
    same = internals.summary_settings(kind(**options)) == internals.summary_settings(kind())
    assert same == is_default


def test_logging_step():
    seen = seen_at(
        "on_train_batch_end",
        lambda module: internals.logging_step(module.trainer),
        accumulate_grad_batches=2,
    )
    assert seen == [0, 0, 1, 1]


def test_has_trainer():
    module = Plain()
    assert not internals.has_trainer(module)
    fit(module)
    assert internals.has_trainer(module)


def test_is_logging_step():
    seen = seen_at(
        "on_train_batch_end",
        lambda module: internals.is_logging_step(module.trainer),
        log_every_n_steps=2,
    )
    assert seen == [False, True, False, True]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_subcommand_parser(monkeypatch):
    class Command(LightningCLI):
        def _run_subcommand(self, subcommand):
            pass

    class Job(pl.LightningModule):
        pass

    monkeypatch.setattr("sys.argv", ["main.py"])
    options = {"seed_everything_default": False, "trainer_defaults": {"logger": False}}
    cli = Command(Job, args=["predict"], **options)
    assert "--return_predictions" in internals.subcommand_parser(cli, "predict").format_usage()
    assert "--return_predictions" not in internals.subcommand_parser(cli, "fit").format_usage()
    bare = Command(Job, args=[], run=False, **options)
    assert internals.subcommand_parser(bare, None) is bare.parser


def test_is_logged_by_a_step():
    class Job(Plain):
        def validation_step(self, batch, batch_idx):
            self.log("by_step", 1.0)

        def on_validation_epoch_end(self):
            self.log("by_hook", 1.0)

    def read(module):
        names = ("by_step", "by_hook", "absent")
        return [internals.is_logged_by_a_step(module.trainer, name) for name in names]

    assert seen_at("on_validation_end", read, Job())[-1] == [True, False, False]


def test_combined_loader():
    loaders, seen = {"a": loader()}, []
    look = at("on_validation_start", lambda m: seen.append(internals.combined_loader(m.trainer)))
    quiet_trainer(callbacks=[look]).validate(Plain(), loaders, verbose=False)
    assert seen == [([loaders["a"]], loaders, "sequential")]


def test_pose_as_worker():
    try:
        internals.pose_as_worker(id=1, num_workers=2, seed=3, dataset=None)
        assert (get_worker_info().id, get_worker_info().seed) == (1, 3)
    finally:
        internals.pose_as_worker()
    assert get_worker_info() is None


@pytest.mark.parametrize(("given", "expected"), [(100, 5), (20, 20), (0, 0)])
def test_replace_default_refresh_rate(given, expected):
    bar = pl.callbacks.RichProgressBar(refresh_rate=given)
    assert internals.replace_default_refresh_rate(bar, per_second=5) == (given != expected)
    assert bar.refresh_rate == expected


@pytest.mark.parametrize("limits", [{"max_epochs": 1}, {"max_epochs": -1, "max_steps": 2}])
def test_keep_going(limits):
    def until_step_10(module):
        module.trainer.should_stop = True
        if module.global_step < 10:
            internals.keep_going(module.trainer)

    trainer = quiet_trainer(callbacks=[at("on_train_batch_end", until_step_10)], **limits)
    trainer.fit(Plain(), loader())
    assert trainer.global_step == 10


def test_compiled_code_draws_like_eager():
    from torch._inductor import config

    with internals.compiled_code_draws_like_eager():
        assert config.fallback_random
    assert not config.fallback_random


@pytest.mark.slow
@pytest.mark.usefixtures("fresh_compiler")
def test_compilations():
    double = torch.compile(lambda values: 2 * values, backend="eager")
    counts = [internals.compilations()]
    for size in (2, 2, 3):
        double(torch.ones(size))
        counts.append(internals.compilations())
    assert counts[0] < counts[1] == counts[2] < counts[3]
