"""The private attributes behind exact runs still mean what we take them to mean."""

import multiprocessing
import os
import signal
import sys

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.plugins.environments import LightningEnvironment
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader
from torchmetrics import MaxMetric, SumMetric

from lit_guide.callbacks._support import internals
from tests.callbacks.jobs import Plain, at, fit, loader, seen_at
from tests.exact import processes
from tests.exact.test_streams import Stateless
from tests.helpers import blobs, quiet_trainer


def on_trainer(hook, read, module=None, **options):
    return seen_at(hook, lambda module: read(module.trainer), module, **options)


class Counting(Plain):
    def __init__(self):
        super().__init__()
        self.batches = SumMetric()

    def training_step(self, batch, batch_idx):
        self.batches(1)
        self.log("batches", self.batches, on_step=False, on_epoch=True)
        self.log("last", float(batch_idx), on_step=False, on_epoch=True, reduce_fx="max")
        self.log("total", float(batch_idx), on_step=False, on_epoch=True, reduce_fx="sum")
        return self.loss(batch)


def test_stops_early():
    def stop(trainer):
        trainer.should_stop = True
        return internals.stops_early(trainer)

    assert on_trainer("on_train_batch_end", stop, min_steps=3, min_epochs=0) == [False, False, True]


def test_is_validation_due():
    seen = on_trainer("on_train_batch_end", internals.is_validation_due, val_check_interval=2)
    assert seen == [False, True, False, True]


@pytest.mark.parametrize("hook", ["start", "batch_end", "epoch_end", "end"])
def test_has_finished_validating(hook):
    read, options = internals.has_finished_validating, {"num_sanity_val_steps": 0, "max_epochs": 2}
    assert set(on_trainer(f"on_validation_{hook}", read, **options)) == {hook == "end"}


def test_restore_scores():
    restore = at(
        "on_train_start", lambda m: internals.restore_scores(m.trainer, {"old": torch.ones(())})
    )
    assert fit(Plain(), restore).callback_metrics["old"] == 1


def resumed(action):
    """Resumes after two of four batches, and returns the batches and validations that follow."""
    fit(
        Plain(),
        at(
            "on_train_batch_start",
            lambda m: m.global_step == 2 and m.trainer.save_checkpoint("a.ckpt"),
        ),
    )
    seen = []
    batches = at("on_train_batch_end", lambda module: seen.append(module.global_step))
    validations = at("on_validation_end", lambda module: seen.append("validation"))
    start = at("on_train_start", lambda module: action(module.trainer, seen))
    with pytest.warns(UserWarning, match="not resumable"):
        fit(Plain(), start, batches, validations, ckpt_path="a.ckpt", val_check_interval=2)
    return seen


def test_before_resumed_batch():
    def act(trainer, seen):
        internals.before_resumed_batch(trainer, lambda: seen.append(trainer.fit_loop.restarting))

    assert resumed(act) == [False, 3, 4, "validation"]


@pytest.mark.parametrize("validate", [False, True])
def test_close_batch(validate):
    def act(trainer, seen):
        def close():
            before = internals.logging_step(trainer)
            internals.close_batch(trainer, validate)
            seen.append(internals.logging_step(trainer) - before)

        internals.before_resumed_batch(trainer, close)

    assert resumed(act) == ["validation"] * validate + [1, 3, 4, "validation"]


def test_end_restart():
    loop = (trainer := quiet_trainer(max_steps=5)).fit_loop
    loop.load_state_dict(loop.state_dict())
    assert loop.is_resuming
    internals.end_restart(trainer)
    assert not any([loop.is_resuming, loop.restarting, loop.epoch_loop.val_loop.restarting])


@pytest.mark.parametrize("is_stream", [False, True])
def test_keep_started_pass(is_stream):
    def keep(module):
        internals.keep_started_pass(module.trainer)
        assert module.trainer.fit_loop.is_resuming == is_stream

    trainer = quiet_trainer(callbacks=[at("on_train_start", keep)])
    trainer.fit(Plain(), DataLoader(Stateless(), 6) if is_stream else loader())
    assert trainer.global_step == 4


def test_restore_early_loaders():
    class Early(Plain):
        def configure_optimizers(self):
            assert self.trainer.estimated_stepping_batches == 4
            return super().configure_optimizers()

        def train_dataloader(self):
            return StatefulDataLoader(blobs(16), 4)

        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.last_inputs = batch[0]
            if self.global_step == 2:
                self.trainer.save_checkpoint("a.ckpt")

    quiet_trainer().fit(Early())
    restore = at("on_train_start", lambda module: internals.restore_early_loaders(module.trainer))
    quiet_trainer(callbacks=[restore]).fit(module := Early(), ckpt_path="a.ckpt")
    assert torch.equal(module.last_inputs, blobs(16).tensors[0][12:])


def test_epoch_sums():
    def read(trainer):
        return {key: float(total.value) for key, total in internals.epoch_sums(trainer).items()}

    seen = on_trainer("on_train_batch_end", read, Counting())
    assert seen[-1] == {"training_step.last": 3, "training_step.total": 6}


def test_add_to_epoch_sum():
    def add(module):
        for total in internals.epoch_sums(module.trainer).values():
            internals.add_to_epoch_sum(total, {"value": torch.tensor(10.0)})

    scores = fit(Counting(), at("on_train_batch_end", add)).callback_metrics
    assert (scores["last"], scores["total"]) == (10, 46)


@pytest.mark.parametrize("training", [False, True])
def test_logged_metric_objects(training):
    module = Counting()
    seen = on_trainer(
        "on_validation_end", lambda t: internals.logged_metric_objects(t, training), module
    )
    assert [id(metric) for metric in seen[-1]] == [id(module.batches)] * training


def test_epoch_log_calls():
    calls = on_trainer("on_validation_end", internals.epoch_log_calls, Counting())[-1].values()
    found = [(call["name"], call["reduce_fx"], call["metric_attribute"]) for call in calls]
    assert found == [("batches", "mean", "batches"), ("last", "max", None), ("total", "sum", None)]


def test_log_again():
    def again(module):
        call = internals.epoch_log_calls(module.trainer)["training_step.total"] | {"name": "more"}
        internals.log_again(module.trainer, call, torch.tensor(2.0)).value += 5

    assert fit(Counting(), at("on_train_epoch_end", again)).callback_metrics["more"] == 7


def test_synced_sums():
    def read(trainer):
        call = internals.epoch_log_calls(trainer)["training_step.total"]
        internals.log_again(trainer, call | {"name": "shared", "sync_dist": True}, torch.ones(()))
        return [total.meta.name for total in internals.synced_sums(trainer).values()]

    assert on_trainer("on_train_batch_end", read, Counting())[-1] == ["shared"]


def test_empty_state():
    metric = MaxMetric()
    metric.update(2)
    assert internals.empty_state(metric) == {"max_value": -torch.inf}


@pytest.mark.parametrize(("hook", "mode"), [("on_validation_end", True), ("on_train_end", None)])
def test_modes_before_validation(hook, mode):
    assert on_trainer(hook, internals.modes_before_validation)[-1].get("net") is mode


def share_rank_as_buffer():
    def share(module):
        module.rank.fill_(module.global_rank + 1)
        internals.share_buffers(module.trainer)
        return int(module.rank)

    module = Plain()
    module.register_buffer("rank", torch.zeros(()))
    return seen_at("on_train_start", share, module, **processes.on_ranks())


@pytest.mark.slow
def test_share_buffers(tmp_path):
    assert processes.run(tmp_path, 2, share_rank_as_buffer) == [[1], [1]]


def test_set_metric_state():
    metric = SumMetric()
    metric.update(1)
    metric.compute()
    internals.set_metric_state(metric, {"sum_value": torch.tensor(5.0)}, 3)
    assert (metric.compute(), metric.update_count) == (5, 3)


def test_reductions_for_own_merge():
    def refuse(*args, **kwargs):
        raise AssertionError

    metric = MaxMetric(distributed_available_fn=lambda: True, dist_sync_fn=refuse)
    metric.update(2)
    (reduce,) = internals.reductions_for_own_merge(metric).values()
    assert (metric.compute(), reduce(torch.tensor([1, 7]))) == (2, 7)


def test_take_sigterm():
    def take(trainer):
        signal.raise_signal(signal.SIGTERM)
        return internals.take_sigterm(trainer), internals.take_sigterm(trainer)

    assert on_trainer("on_train_start", take) == [(True, False)]


def test_handler_before_fit():
    def read(trainer):
        return internals.handler_before_fit(trainer, signal.SIGTERM), signal.getsignal(
            signal.SIGTERM
        )

    ((before, during),) = on_trainer("on_train_start", read)
    assert during != before == signal.getsignal(signal.SIGTERM)


def test_ddp_arguments():
    assert internals.ddp_arguments(pl.strategies.DDPStrategy(static_graph=True)) == {
        "static_graph": True
    }


def test_kept_predictions():
    clear = at("on_predict_end", lambda module: internals.kept_predictions(module.trainer)[0].pop())
    assert len(quiet_trainer(callbacks=[clear]).predict(Plain(), loader())) == 3


def test_cluster_environment():
    assert isinstance(internals.cluster_environment(quiet_trainer()), LightningEnvironment)


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
def test_signal_on_parents_death():
    context = multiprocessing.get_context("fork")
    ready, heard = context.Event(), context.Event()

    def child():
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGUSR2})
        internals.signal_on_parents_death(signal.SIGUSR2)
        ready.set()
        if signal.sigtimedwait({signal.SIGUSR2}, 30):
            heard.set()

    def parent():
        context.Process(target=child).start()
        ready.wait(30)
        os._exit(0)

    context.Process(target=parent).start()
    assert heard.wait(30)
