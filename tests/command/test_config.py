"""What a config can choose, and which value wins."""

from pathlib import Path

import pytest
import torch
from torch.nn.functional import cross_entropy

from lit_guide.__main__ import main
from tests.command.jobs import checkpoint, named, result, run, saved_network, write
from tests.command.project import Blobs, Net, Spy
from tests.helpers import REPOSITORY, weights

SCHEDULERS = "torch.optim.lr_scheduler"


def test_network_and_optimizer_from_yaml_train_as_a_plain_loop_does():
    model = {"model": named("Net", width=5), "optimizer": named("torch.optim.SGD", lr=0.5)}
    data = {"batch_size": 40, "val_fraction": 0}
    run("fit", model=model | {"clip_norm": None}, data=data, seed_everything=7)

    torch.manual_seed(7)
    network, samples = Net(width=5), Blobs()
    cross_entropy(network(samples.inputs), samples.labels).backward()
    torch.optim.SGD(network.parameters(), lr=0.5).step()
    trained = saved_network(checkpoint(), width=5)
    torch.testing.assert_close(weights(trained), weights(network), atol=1e-6, rtol=0)


def test_one_cycle_gets_the_length_of_the_run():
    scheduler = named(f"{SCHEDULERS}.OneCycleLR", max_lr=0.1)
    run("fit", model={"scheduler": scheduler, "accumulate": 2}, trainer={"max_epochs": 2})
    # 36 samples make 5 batches, and so 3 steps an epoch.
    assert Spy.trainer.lr_scheduler_configs[0].scheduler.total_steps == 6


def test_a_plateau_scheduler_cuts_the_rate():
    scheduler = named(f"{SCHEDULERS}.ReduceLROnPlateau", factor=0.5, patience=0, threshold=0.9)
    run("fit", model={"scheduler": scheduler, "lr": 0.01}, trainer={"max_epochs": 3})
    assert Spy.trainer.optimizers[0].param_groups[0]["lr"] == pytest.approx(0.0025)


@pytest.mark.parametrize(
    ("model", "data", "factor", "smoothing"),
    [
        ({"loss": named("torch.nn.CrossEntropyLoss", label_smoothing=0.3)}, {}, 1, 0.3),
        ({"loss": "tests.command.project.smoothed_loss"}, {}, 1, 0.3),
        ({"loss": "torch.nn.functional.cross_entropy"}, {}, 1, 0),
        ({}, {"eval_transform": "tests.command.project.doubled"}, 2, 0),
        ({}, {"eval_transform": named("Scale", factor=3)}, 3, 0),
        ({}, {"collate_fn": "tests.command.project.collate_doubled"}, 2, 0),
    ],
)
def test_losses_transforms_and_collation_come_from_yaml(model, data, factor, smoothing):
    run("test", model=model, data=data, seed_everything=3)
    torch.manual_seed(3)
    network, samples = Net(), Blobs(size=21, seed=1)
    scores = network(factor * samples.inputs)
    expected = cross_entropy(scores, samples.labels, label_smoothing=smoothing)
    assert result()["scores"]["test_loss"] == pytest.approx(expected.item(), rel=1e-5)


def test_classes_in_the_working_folder_import_by_name():
    Path("my_nets.py").write_text("from tests.command.project import Net\nclass Mine(Net): pass\n")
    run("fit", model={"model": named("my_nets.Mine")})
    assert type(Spy.trainer.lightning_module.model).__module__ == "my_nets"


@pytest.mark.parametrize("trainer_speaks", [True, False])
def test_an_explicit_trainer_value_wins_even_when_it_is_the_default(trainer_speaks, monkeypatch):
    seen = {}

    def look(self, trainer, *_):
        seen["precision"] = trainer.precision
        seen["deterministic"] = torch.are_deterministic_algorithms_enabled()
        seen["accumulate_grad_batches"] = trainer.accumulate_grad_batches
        seen["gradient_clip_val"] = trainer.gradient_clip_val

    monkeypatch.setattr(Spy, "on_train_batch_start", look)
    model = {"precision": "bf16-mixed", "accumulate": 2, "clip_norm": 0.5}
    names = ("precision", "deterministic", "accumulate_grad_batches", "gradient_clip_val")
    trainers = dict(zip(names, ("32-true", False, 1, 0), strict=True))
    modules = dict(zip(names, ("bf16-mixed", True, 2, 0.5), strict=True))
    run("fit", model=model, trainer=trainers if trainer_speaks else {})
    assert seen == (trainers if trainer_speaks else modules)


def test_later_files_and_flags_override_earlier_ones():
    overlay = write({"model": {"init_args": {"lr": 0.2}}, "trainer": {"max_epochs": 5}}, "b.yaml")
    run("fit", "--config", overlay, "--trainer.max_epochs", 2, model={"lr": 0.1})
    assert (Spy.trainer.lightning_module.lr, Spy.trainer.max_epochs) == (0.2, 2)


@pytest.mark.parametrize(
    ("parts", "environment", "seed"),
    [
        ({}, None, 0),
        ({"seed_everything": 5}, None, 5),
        ({"model": {"seed": 6}}, None, 6),
        ({"model": {"seed": 6}, "seed_everything": 5}, None, 6),
        ({}, "8", 8),
        ({"model": {"seed": 6}}, "8", 6),
    ],
)
def test_the_seed_governs_the_networks_first_weights(parts, environment, seed, monkeypatch):
    if environment:
        monkeypatch.setenv("PL_GLOBAL_SEED", environment)
    run("fit", **parts)
    torch.manual_seed(seed)
    assert torch.equal(Spy.first_weights, weights(Net()))
    assert result()["seed"] == seed


def test_the_manuals_config_trains():
    manual = (REPOSITORY / "docs" / "command.md").read_text(encoding="utf-8")
    Path("job.yaml").write_text(manual.partition("```yaml\n")[2].partition("```")[0])
    main(["fit", "--config", "job.yaml", "--trainer.max_epochs=2", "--trainer.devices=1"])
    assert result()["scores"]["val_accuracy"] > 0.8
