"""What becomes of the devices that a script asks for."""

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.accelerators import CUDAAccelerator
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.strategies.launchers import subprocess_script

from lit_guide._checking.devices import fit_to_machine
from lit_guide.callbacks._support import internals
from tests.checking.jobs import Long, alarms, check, session
from tests.helpers import needs_cuda

has_gpu = torch.cuda.is_available() or torch.backends.mps.is_available()


@pytest.mark.skipif(has_gpu, reason="needs a machine without a GPU")
@pytest.mark.parametrize(
    ("options", "ranks"),
    [
        ({"accelerator": "gpu", "devices": [3], "precision": "16-mixed"}, 1),
        ({"accelerator": "cuda", "devices": -1}, 1),
        ({"accelerator": "gpu", "devices": "0,1,2", "sync_batchnorm": True}, 2),
        ({"accelerator": "tpu", "devices": 8}, 2),
        ({"accelerator": "gpu", "devices": 8, "strategy": "fsdp"}, 2),
        ({"accelerator": "gpu", "devices": 4, "strategy": "deepspeed_stage_2"}, 2),
        ({"devices": 4, "strategy": "ddp_spawn_find_unused_parameters_true"}, 2),
        ({"num_nodes": 4, "plugins": SLURMEnvironment()}, 2),
        (
            {
                "devices": 3,
                "strategy": DDPStrategy(process_group_backend="nccl", start_method="spawn"),
            },
            2,
        ),
    ],
)
def test_any_hardware_becomes_at_most_two_ranks_on_the_cpu(options, ranks):
    with session():
        trainer = pl.Trainer(**options)
    strategy = trainer.strategy
    assert (strategy.root_device.type, trainer.world_size) == ("cpu", ranks)
    assert trainer.precision == "32-true"
    if ranks > 1:
        assert type(strategy.launcher).__name__ == "_SubprocessScriptLauncher"
        assert type(strategy.cluster_environment).__name__ == "LightningEnvironment"
        assert strategy.process_group_backend != "nccl"


@pytest.mark.parametrize(
    ("present", "asked", "devices", "strategy"),
    [
        (8, {"devices": [4, 5, 6]}, [4, 5], "ddp"),
        (8, {}, [0, 1], "ddp"),
        (1, {"devices": 4}, 1, "ddp"),
        (1, {"devices": [2]}, 1, "auto"),
        (8, {"devices": 8, "strategy": "fsdp"}, 8, "fsdp"),
    ],
)
def test_gpus_that_are_there_are_used(monkeypatch, present, asked, devices, strategy):
    monkeypatch.setattr(CUDAAccelerator, "is_available", staticmethod(lambda: True))
    monkeypatch.setattr(CUDAAccelerator, "auto_device_count", staticmethod(lambda: present))
    options = {"accelerator": "cuda", **asked}
    fit_to_machine(options, "lightning.pytorch")
    assert (options["devices"], options["strategy"]) == (devices, strategy)


def test_a_bad_setting_still_gets_lightnings_error():
    with session(), pytest.raises(ValueError, match="invalid strategy name"):
        pl.Trainer(strategy="dpp")


def test_ranks_that_hydra_starts_are_checked_too(monkeypatch):
    theirs = ["python", "train.py", "hydra.run.dir=out"], "folder"
    monkeypatch.setattr(subprocess_script, "_hydra_subprocess_cmd", lambda rank: theirs)
    with session() as opened:
        internals.start_ranks_with(opened, ["checking"])
        ours = subprocess_script._hydra_subprocess_cmd(1)
    assert ours == (["checking", "train.py", "hydra.run.dir=out"], "folder")


@needs_cuda
def test_a_check_runs_on_the_gpu():
    assert alarms(check(Long(), accelerator="cuda", devices=1, precision="16-mixed")) == []
