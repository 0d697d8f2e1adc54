"""Runs scenarios on real processes, forked from one that has paid for the imports."""

import multiprocessing
import os
import signal
import sys
import traceback
from contextlib import contextmanager, suppress

import torch

from tests.ports import free_port

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        "lit_guide.tasks",
        "lit_guide.data",
        "pytest",
        "sklearn.metrics",
        "torch._inductor.config",
        "torch._dynamo",
    ]
)
SECONDS = 120


def _main(function, arguments, variables, folder, rank):
    os.setpgid(0, 0)
    os.chdir(folder)
    os.environ.update(variables)
    torch.set_num_threads(1)
    multiprocessing.set_start_method("fork", force=True)
    with open(f"output_{rank}.txt", "a", buffering=1) as output:
        sys.stdout = sys.stderr = output
        try:
            torch.save(function(*arguments), f"result_{rank}.pt")
        except Exception:
            traceback.print_exc()
            sys.exit(1)


@contextmanager
def started(folder, ranks, function, *arguments, **variables):
    """Starts a process per rank, as a cluster's launcher would. None outlives the block."""
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), **variables}
    processes = []
    for rank in range(ranks):
        own = dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank))
        own |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(ranks))
        own |= {"GROUP_RANK": "0", "TORCHELASTIC_RUN_ID": "test"}
        environment = shared | own if ranks > 1 else variables
        processes.append(
            _CONTEXT.Process(target=_main, args=(function, arguments, environment, folder, rank))
        )
        processes[-1].start()
    try:
        yield processes
    finally:
        for process in processes:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.kill()
            process.join()


def statuses(processes):
    for process in processes:
        process.join(SECONDS)
    return [process.exitcode for process in processes]


def output(folder):
    return "".join(file.read_text() for file in sorted(folder.glob("output_*.txt")))


def run(folder, ranks, function, *arguments, **variables):
    """Returns what the function returned on each rank."""
    with started(folder, ranks, function, *arguments, **variables) as processes:
        assert statuses(processes) == [0] * ranks, output(folder)
    return [torch.load(folder / f"result_{rank}.pt", weights_only=False) for rank in range(ranks)]


def on_ranks():
    """The Trainer options for the processes that `started` made."""
    ranks = int(os.environ.get("WORLD_SIZE", 1))
    return {"devices": ranks, "strategy": "ddp"} if ranks > 1 else {}
