"""GuideCLI in a user's main.py, and the command over plain Lightning classes."""

from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.cli import SaveConfigCallback
from torch.nn.functional import cross_entropy

from lit_guide import ClassificationModule, GuideCLI, GuideDataModule
from tests.command.jobs import RUNS, checkpoint, job, named, result, run, saved_network, write
from tests.command.project import Blobs, Module, Net, PlainData, PlainModule, Spy
from tests.helpers import blobs, mlp, weights


def own_config(**model):
    """With its classes fixed, a config gives their arguments directly."""
    return {"model": {"model": named("Net"), **model}, "trainer": job()["trainer"]}


def test_plain_classes_are_trained_found_by_name_and_tested():
    parts = {"model": named("PlainModule", model=named("Net")), "data": named("PlainData")}
    run("fit", **parts)
    run("test", "--ckpt_path", "best", **parts)
    samples = Blobs()
    loss = cross_entropy(saved_network(checkpoint(0, "best"))(samples.inputs), samples.labels)
    assert result(1)["scores"]["test_loss"] == pytest.approx(loss.item())


def test_a_plain_module_need_not_log_val_loss():
    run("fit", model=named("SilentModule", model=named("Net")))
    assert checkpoint().exists()
    assert result()["best"] is None


def test_fixed_classes_get_the_seed_the_record_and_a_rebuildable_checkpoint():
    config = write(own_config(gain=2.0, seed=3))
    cli = GuideCLI(Module, PlainData, args=["fit", "--config", config])
    torch.manual_seed(3)
    assert torch.equal(Spy.first_weights, weights(Net()))
    rebuilt = Module.load_from_checkpoint(checkpoint())
    assert rebuilt.gain == 2
    assert torch.equal(weights(rebuilt), weights(cli.model))

    GuideCLI(Module, PlainData, args=["fit", "--config", str(RUNS / "version_0/config.yaml")])
    assert torch.equal(weights(saved_network(checkpoint(1))), weights(cli.model))


def test_with_run_false_the_user_calls_the_trainer():
    cli = GuideCLI(Module, PlainData, args=own_config(accumulate=2), run=False)
    assert not RUNS.exists()
    cli.trainer.fit(cli.model, cli.datamodule)
    cli.trainer.test(cli.model, cli.datamodule, ckpt_path="best")
    assert cli.trainer.global_step == 3
    assert {"val_loss", "test_loss"} <= set(result()["scores"])


@pytest.mark.parametrize(
    ("source", "moment"), [("trainer.max_epochs", "parse"), ("data.gain", "instantiate")]
)
def test_the_users_defaults_and_links_are_kept(source, moment, monkeypatch):
    monkeypatch.setattr(PlainData, "gain", 2, raising=False)

    class Linked(GuideCLI):
        def add_arguments_to_parser(self, parser):
            parser.link_arguments(source, "model.gain", compute_fn=float, apply_on=moment)

    config = own_config()
    config["trainer"]["max_epochs"] = 2
    defaults = {"seed_everything_default": 9, "trainer_defaults": {"accumulate_grad_batches": 5}}
    cli = Linked(Module, PlainData, args=["fit", "--config", write(config)], **defaults)
    assert (cli.trainer.global_step, result()["seed"]) == (2, 9)
    assert Module.load_from_checkpoint(checkpoint()).gain == 2


@pytest.mark.filterwarnings("ignore:.*configure_optimizers` will be overridden")
def test_lightnings_own_options_can_be_turned_back_on():
    config = write(own_config() | {"optimizer": named("torch.optim.Adam")})
    options = {"auto_configure_optimizers": True, "save_config_callback": SaveConfigCallback}
    cli = GuideCLI(PlainModule, PlainData, args=["fit", "--config", config], **options)
    assert type(cli.trainer.optimizers[0]) is torch.optim.Adam
    assert result()["command"] == "fit"


def test_a_subclass_may_add_a_command():
    class Trainer(pl.Trainer):
        def export(self, model, path: str = "weights.pt"):
            """Saves the weights."""
            torch.save(model.state_dict(), path)

    class Exporting(GuideCLI):
        @staticmethod
        def subcommands():
            return {"export": {"model"}}

    Exporting(Module, trainer_class=Trainer, args=["export", "--config", write(own_config())])
    assert Path("weights.pt").exists()


class WithoutArguments(ClassificationModule):
    def __init__(self):
        super().__init__(mlp(), 3)


class BlobData(GuideDataModule):
    def __init__(self):
        super().__init__(blobs())


def test_classes_that_take_no_arguments_run():
    cli = GuideCLI(WithoutArguments, BlobData, args=["fit", "--trainer.max_epochs=1"])
    assert cli.trainer.global_step == 2
