"""One command starts a job and restarts it, under each way to launch several processes."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest
import torch

from tests.command.jobs import checkpoint, job, named, write
from tests.exact import processes
from tests.exact.jobs import differences
from tests.exact.test_signals import wait_for
from tests.helpers import process_environment
from tests.ports import free_port

pytestmark = pytest.mark.slow
FIT = ["-m", "lit_guide", "fit", "--config", "job.yaml", "--ckpt_path", "last"]


@contextmanager
def launched(*arguments):
    environment = process_environment()
    with open("output_0.txt", "a") as output:
        process = subprocess.Popen(
            [sys.executable, *arguments],
            env=environment,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        yield process
    finally:
        with suppress(psutil.NoSuchProcess):
            for child in psutil.Process(process.pid).children(recursive=True):
                child.kill()
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def status(process):
    return process.wait(2 * processes.SECONDS)


def write_job():
    trainer = {"devices": 2, "strategy": "ddp", "max_epochs": 2, "logger": False}
    trainer["callbacks"] = [named("tests.exact.test_signals.Pause", batch=3)]
    model = {"model": named("Net", dropout=0.3), "guard": False}
    write(
        job(
            model=model, data={"batch_size": 4, "train_transform": named("Jitter")}, trainer=trainer
        )
    )


@pytest.mark.timeout(600)
def test_a_preempted_ddp_job_ends_as_an_unbroken_one_on_two_nodes():
    write_job()
    with launched(*FIT) as first:
        wait_for(Path("paused"))
        os.killpg(first.pid, signal.SIGTERM)
        Path("go").touch()
        assert status(first) == 143, processes.output(Path())
    assert torch.load(checkpoint())["global_step"] == 3
    with launched(*FIT) as second:
        assert status(second) == 0, processes.output(Path())

    torchrun = ["-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    nodes = [*FIT, "--trainer.devices=1", "--trainer.num_nodes=2", "--trainer.default_root_dir=b"]
    with (
        launched(*torchrun, "--node-rank=0", *nodes) as one,
        launched(*torchrun, "--node-rank=1", *nodes) as other,
    ):
        assert (status(one), status(other)) == (0, 0), processes.output(Path())
    resumed, unbroken = torch.load(checkpoint()), torch.load("b" / checkpoint())
    assert resumed["global_step"] == 10
    for part in ("state_dict", "optimizer_states"):
        assert differences(resumed[part], unbroken[part]) == []
