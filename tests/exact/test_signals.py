"""Real signals, sent to real processes from another."""

import os
import resource
import signal
import time
from pathlib import Path

import pytest
import torch

from lit_guide.callbacks._support.checkpoint_file import read_checkpoint
from tests.exact import processes
from tests.exact.jobs import PLATEAU, AtBatch, Job, differences, outcome

pytestmark = pytest.mark.slow


def wait_for(path):
    deadline = time.monotonic() + processes.SECONDS
    while not path.exists():
        assert time.monotonic() < deadline, processes.output(path.parent)
        time.sleep(0.01)


class Pause(AtBatch):
    """Holds the run until the test has sent its signal."""

    def __init__(self, batch: int | None):
        super().__init__(batch, self.wait)

    def wait(self, trainer):
        trainer.strategy.barrier()
        Path("paused").touch()
        wait_for(Path("go"))


def train(folder, pause_at=None, workers=0, every_n_steps=None, ckpt_path="last"):
    job = Job(46, module={"accumulate": 2, "scheduler": PLATEAU}, data={"num_workers": workers})
    callbacks = [Pause(pause_at)]
    options = {"every_n_steps": every_n_steps, **processes.on_ranks()}
    trainer = job.run(folder, callbacks, ckpt_path=ckpt_path, **options)
    return outcome(trainer) | {"scores": dict(trainer.callback_metrics)}


def interrupted(folder, ranks, send, *arguments, **variables):
    with processes.started(folder, ranks, train, "run", *arguments, **variables) as running:
        wait_for(folder / "paused")
        send([process.pid for process in running])
        (folder / "go").touch()
        return processes.statuses(running)


def to_groups(number):
    return lambda pids: [os.killpg(pid, number) for pid in pids]


def assert_resumes_exactly(folder, ranks, *arguments, **variables):
    resumed = processes.run(folder, ranks, train, "run", *arguments, **variables)
    assert differences(resumed[0], processes.run(folder, ranks, train, "unbroken")[0]) == []


@pytest.mark.parametrize(
    ("ranks", "batch", "workers", "step"), [(1, 3, 2, 2), (1, 12, 0, 6), (2, 9, 1, 5), (3, 5, 0, 3)]
)
def test_sigterm_to_the_whole_group_saves_and_exits_with_143(ranks, batch, workers, step, tmp_path):
    found = interrupted(tmp_path, ranks, to_groups(signal.SIGTERM), batch, workers)
    assert found == [143] * ranks, processes.output(tmp_path)
    assert read_checkpoint(tmp_path / "run/last.ckpt")["global_step"] == step
    assert f"Stopped by SIGTERM at step {step}" in processes.output(tmp_path)
    assert_resumes_exactly(tmp_path, ranks)


def test_sigterm_to_one_rank_stops_all(tmp_path):
    assert interrupted(tmp_path, 2, lambda pids: os.kill(pids[1], signal.SIGTERM), 3) == [143, 143]
    assert read_checkpoint(tmp_path / "run/last.ckpt")["global_step"] == 2


@pytest.mark.parametrize("ranks", [1, 2])
def test_sigkill_loses_at_most_every_n_steps(ranks, tmp_path):
    assert interrupted(tmp_path, ranks, to_groups(signal.SIGKILL), 11, 0, 2) == [-9] * ranks
    assert read_checkpoint(tmp_path / "run/last.ckpt")["global_step"] == 4
    assert_resumes_exactly(tmp_path, ranks)


def test_resuming_on_more_processes_says_so(tmp_path):
    interrupted(tmp_path, 1, to_groups(signal.SIGTERM), 4)
    (first, second) = processes.run(tmp_path, 2, train, "run")
    assert "process count: 1 in the checkpoint, 2 now. The new 2" in processes.output(tmp_path)
    # 16 samples were 2 steps. The other 30 are 2 steps on two ranks, and a whole epoch is 3.
    assert first["step"] == second["step"] == 2 + 2 + 2 * 3


def resume_on_one_rank_only():
    return train("run", ckpt_path="last" if os.environ["RANK"] == "0" else None)


def test_ranks_that_see_different_checkpoints_are_refused(tmp_path):
    processes.run(tmp_path, 1, train, "run")
    with processes.started(tmp_path, 2, resume_on_one_rank_only) as running:
        assert processes.statuses(running) == [1, 1]
    assert "The ranks resume from different steps" in processes.output(tmp_path)


@pytest.mark.parametrize("ckpt_path", ["last", None])
def test_slurms_requeue_signal_saves_at_a_safe_point(ckpt_path, tmp_path):
    (scontrol := tmp_path / "scontrol").write_text('#!/bin/sh\necho "$@" > requeued\n')
    scontrol.chmod(0o755)
    slurm = {f"SLURM_{name}": "0" for name in ("PROCID", "LOCALID", "NODEID")}
    slurm |= {"SLURM_NTASKS": "1", "SLURM_JOB_ID": "77", "SLURM_JOB_NAME": "train"}
    slurm["PATH"] = f"{tmp_path}:{os.environ['PATH']}"

    def requeue_and_end(pids):
        os.kill(pids[0], signal.SIGUSR1)
        os.kill(pids[0], signal.SIGTERM)

    assert interrupted(tmp_path, 1, requeue_and_end, 3, **slurm) == [143]
    assert (tmp_path / "requeued").read_text() == "requeue 77\n"
    assert read_checkpoint(tmp_path / "run/hpc_ckpt_1.ckpt")["global_step"] == 2
    assert_resumes_exactly(tmp_path, 1, None, 0, None, ckpt_path, **slurm)
    assert "Resuming at step 2" in processes.output(tmp_path)


def train_until_file_size(limit, batch, kills):
    """The kernel cuts a save off at that many bytes: with a kill, or as a full disk would."""

    def limit_files(trainer):
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL if kills else signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))

    job = Job(46, module={"accumulate": 2, "scheduler": PLATEAU})
    job.run("run", [AtBatch(batch, limit_files)], **processes.on_ranks())


@pytest.mark.parametrize(("limit", "batch"), [(6000, 15), (14000, 24), (9000, 12)])
def test_a_kill_in_mid_save_leaves_the_earlier_files(limit, batch, tmp_path):
    with processes.started(tmp_path, 1, train_until_file_size, limit, batch, True) as running:
        assert processes.statuses(running) == [-signal.SIGXFSZ]
    (cut_off,) = (tmp_path / "run").glob(".*")
    assert cut_off.stat().st_size == limit
    assert read_checkpoint(tmp_path / "run/last.ckpt")["global_step"] == (batch - 1) // 2
    assert_resumes_exactly(tmp_path, 1)
    assert sorted(os.listdir(tmp_path / "run")) == ["best.ckpt", "last.ckpt"]


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_full_disk_stops_every_rank_and_keeps_the_earlier_files(ranks, tmp_path):
    with processes.started(tmp_path, ranks, train_until_file_size, 15000, 15, False) as running:
        assert processes.statuses(running) == [1] * ranks
    assert processes.output(tmp_path).count("SaveError: Can't write") == ranks
    assert sorted(os.listdir(tmp_path / "run")) == ["best.ckpt", "last.ckpt"]
    assert read_checkpoint(tmp_path / "run/last.ckpt")["global_step"] == 7
    assert torch.isfinite(
        read_checkpoint(tmp_path / "run/best.ckpt")["state_dict"]["average"]
    ).all()


def train_into_a_read_only_folder():
    def lock(trainer):
        os.chmod("run", 0o555)
        if os.getuid() == 0:
            # Permissions don't bind root.
            os.seteuid(65534)

    try:
        Job().run("run", [AtBatch(8, lock)])
    except OSError as error:
        return str(error)
    finally:
        os.seteuid(os.getuid())
        os.chmod("run", 0o755)


def test_a_read_only_folder_is_an_error_and_keeps_the_earlier_files(tmp_path):
    (message,) = processes.run(tmp_path, 1, train_into_a_read_only_folder)
    assert "last.ckpt: Permission denied" in message
    assert read_checkpoint(tmp_path / "run/last.ckpt")["global_step"] == 7
