"""Which techniques a job is offered, and what their overlays do to it."""

from dataclasses import replace

import pytest
from lightning.pytorch import Callback

from lit_guide._command.job import parse_job, throwaway_run
from lit_guide._tuning.facts import Facts, gather_facts
from lit_guide._tuning.techniques import FAMILIES, device_count, offers, overlay
from tests.command.jobs import job, named, write
from tests.tuning.test_trials import own

IMAGES = {"model": {"model": own("DropsEverywhere")}, "data": {"train": own("Images")}}
SGD = named("torch.optim.SGD", lr=0.3, momentum=0.8, weight_decay=0.02, foreach=True)


class Gatherer(Callback):
    def on_train_start(self, trainer, pl_module):
        self.facts = gather_facts(trainer, pl_module)
        trainer.should_stop = True


def started(*args):
    gatherer = Gatherer()
    with throwaway_run(["--config", "job.yaml", *args], [gatherer], limit_val_batches=0) as run:
        run.fit()
    return run.trainer, gatherer.facts


def offered(pretend=None, **parts):
    config = parse_job(["--config", write(job(**parts))])
    return offers(config, replace(started()[1], **pretend or {}), FAMILIES)


def labels(offer):
    return [technique.label for technique in offer]


def flat(config, prefix=""):
    if not isinstance(config, dict):
        return {prefix[1:]: config}
    return {k: v for key in config for k, v in flat(config[key], f"{prefix}.{key}").items()}


@pytest.mark.slow
def test_all_overlays_together_change_their_own_keys_and_no_other():
    model = IMAGES["model"] | {"optimizer": SGD, "accumulate": 3}
    found = offered({"device": "cuda"}, model=model, data=IMAGES["data"])
    write(overlay(tuple(offer[0] for _, offer in found)), "tuned.yaml")
    before = flat(parse_job(["--config", "job.yaml"]))
    after = flat(parse_job(["--config", "job.yaml", "--config", "tuned.yaml"]))
    assert after == before | {
        "data.init_args.num_workers": 2,
        "data.init_args.pin_memory": True,
        "model.init_args.channels_last": True,
        "model.init_args.compile": True,
        "model.init_args.matmul_precision": "high",
        "model.init_args.optimizer.init_args.foreach": False,
        "model.init_args.optimizer.init_args.fused": True,
        "trainer.benchmark": True,
        "trainer.deterministic": False,
        "trainer.precision": "bf16-mixed",
    }


@pytest.mark.parametrize(
    "model",
    [
        {"lr": 0.02},
        {"optimizer": SGD},
        own("OwnDefault"),
        own("PlainWithOptimizer", model=named("Net"), optimizer=SGD),
    ],
)
@pytest.mark.slow
def test_the_fused_optimizer_is_the_jobs_own_in_all_else(model):
    write(overlay(tuple(dict(offered(model=model))["fused"])), "tuned.yaml")
    (before,), (after,) = (started(*args)[0].optimizers for args in ([], ["-c", "tuned.yaml"]))
    assert type(after) is type(before)
    assert after.defaults["fused"]
    unset = {"fused": None, "foreach": None}
    assert after.defaults | unset == before.defaults | unset


@pytest.mark.parametrize(
    ("parts", "family", "reason"),
    [
        ({}, "channels_last", "no 2-D convolutions"),
        ({"trainer": {"precision": "64-true"}}, "precision", "asks for 64-true"),
        ({"model": {"optimizer": named("torch.optim.RMSprop")}}, "fused", "RMSprop has no fused"),
        ({"model": {"optimizer": named("torch.optim.Adam", fused=True)}}, "fused", "on already"),
        ({"model": own("Closed")}, "fused", "takes no optimizer argument; pass **options on"),
        ({"data": named("PlainData")}, "workers", "takes no num_workers"),
        ({"data": own("PlainStream")}, "workers", "repeat the whole stream"),
        (
            {"trainer": {"plugins": [named("lightning.pytorch.plugins.Precision")]}},
            "precision",
            "own precision plugin",
        ),
        (
            {"model": named("lit_guide.RegressionModule", model=own("OneOutput"))},
            "precision",
            "regression",
        ),
    ],
)
def test_a_technique_that_does_not_apply_says_why(parts, family, reason):
    assert reason in dict(offered(**parts))[family]


def test_what_the_job_has_on_is_tried_off():
    model = IMAGES["model"] | {"precision": "bf16-mixed", "channels_last": True}
    found = offered({"workers": 2, "cores": 4}, model=model, data=IMAGES["data"])
    assert [labels(offer) for _, offer in found[:4]] == [
        ["4 workers", "8 workers"],
        ["no workers"],
        ["32-true"],
        ["no channels_last"],
    ]


@pytest.mark.parametrize(
    ("trainer", "steps"),
    [
        ({"max_epochs": 7}, 35),
        ({"max_epochs": 7, "limit_train_batches": 2}, 14),
        ({"max_epochs": 7, "max_steps": 4, "accumulate_grad_batches": 3}, 12),
        ({"max_epochs": -1, "max_time": "00:00:10:00"}, 6000),
    ],
)
def test_the_jobs_length_is_its_nearest_limit(trainer, steps):
    write(job(trainer=trainer))
    assert started()[1].job_steps(0.1, devices=1) == pytest.approx(steps, rel=0.01)


@pytest.mark.parametrize(
    ("devices", "count"), [("auto", 4), (-1, 4), ("2", 2), ("1,", 1), ([0, 3], 2)]
)
def test_devices_are_counted_as_the_trainer_reads_them(devices, count):
    assert device_count({"trainer": {"devices": devices}}, Facts(gpus=4)) == count
