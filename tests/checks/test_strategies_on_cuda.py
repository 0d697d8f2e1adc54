"""The strategies that need a GPU. Two ranks share one, which gloo allows and NCCL doesn't."""

import json
import os
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from lightning.pytorch import strategies
from torch import nn

from lit_guide.callbacks import Guard
from tests.checks.jobs import Job, run_job
from tests.helpers import needs_cuda, run_python
from tests.ports import free_port

pytestmark = [needs_cuda, pytest.mark.slow]


class Sound(Job):
    def __init__(self):
        super().__init__()
        self.net.insert(1, nn.LayerNorm(8))
        self.losses = []

    def configure_model(self):
        if self.device_mesh is not None:
            from torch.distributed.fsdp import fully_shard

            fully_shard(self.net, mesh=self.device_mesh["data_parallel"])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())

    def on_train_batch_end(self, outputs, *_):
        self.losses.append(outputs["loss"].item())


class LeavesDropoutOn(Sound):
    def on_validation_model_eval(self):
        pass


class HasAStrayTensor(Sound):
    def __init__(self):
        super().__init__()
        self.net[0].scale = torch.ones(8, device="cuda")

    def forward(self, inputs):
        return self.net(inputs * self.net[0].scale[:4])


def on_two_ranks(kind, **options):
    gpu = torch.device("cuda", 0)
    return kind(parallel_devices=[gpu, gpu], process_group_backend="gloo", **options)


def fsdp(**options):
    return on_two_ranks(strategies.FSDPStrategy, auto_wrap_policy={nn.Linear}, **options)


def deepspeed(stage):
    # Each run would leave 760 MiB of buckets behind.
    sizes = {"reduce_bucket_size": 10**5, "allgather_bucket_size": 10**5}
    return strategies.DeepSpeedStrategy(stage=stage, logging_batch_size_per_gpu=8, **sizes)


ONE_RANK = {
    "nccl": strategies.DDPStrategy,
    "fsdp2": lambda: strategies.ModelParallelStrategy(1, 1),
    "zero2": lambda: deepspeed(stage=2),
    "zero3": lambda: deepspeed(stage=3),
}
TWO_RANKS = {
    "ddp": lambda: on_two_ranks(strategies.DDPStrategy),
    "fsdp": fsdp,
    "fsdp-flat": lambda: fsdp(use_orig_params=False),
    "fsdp-checkpointed": lambda: fsdp(activation_checkpointing_policy={nn.LayerNorm}),
}


def outcome(name, job, *guards):
    strategy = (ONE_RANK | TWO_RANKS)[name]()
    devices = "auto" if name in TWO_RANKS else 1
    trained, draws = run_job(job, *guards, accelerator="cuda", devices=devices, strategy=strategy)
    alarms = [f.rule for guard in guards for f in guard.findings if f.severity != "hint"]
    failed = [rule for guard in guards for rule in guard.failed_checks]
    return {"losses": trained.losses, "draws": draws, "alarms": alarms, "failed": failed}


@pytest.mark.parametrize("name", [*ONE_RANK, *TWO_RANKS])
def test_a_sound_job_trains_bit_for_bit_and_mistakes_are_named(name):
    if name.startswith("zero") and not find_spec("deepspeed"):
        pytest.skip("needs DeepSpeed")
    ranks = 2 if name in TWO_RANKS else 1
    launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    done = run_python(*launcher, f"--master-port={free_port()}", "-m", __name__, name)
    assert done.returncode == 0, done.stderr
    for rank in range(ranks):
        plain, guarded, *faulty = json.loads(Path(f"{rank}.json").read_text())
        assert guarded == plain
        assert [one["alarms"] for one in faulty] == [["train-mode-in-eval"], ["stray-tensor"]]


if __name__ == "__main__":
    guarded_jobs = (Sound, LeavesDropoutOn, HasAStrayTensor)
    outcomes = [outcome(sys.argv[1], Sound)]
    outcomes += [outcome(sys.argv[1], job, Guard(raise_on=None)) for job in guarded_jobs]
    Path(f"{os.environ['RANK']}.json").write_text(json.dumps(outcomes))
