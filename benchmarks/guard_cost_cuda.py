"""Measures what Guard costs on a GPU, beside an unguarded run.

As in guard_cost.py, three copies of a job take turns and two are unguarded. Here the time is that
of the wall clock, and a turn is ten steps: waiting for the GPU after each one would hide the
guard's own wait, which keeps Python from queueing work ahead. It needs Linux.

    python benchmarks/guard_cost_cuda.py [--rounds N] [--ignore RULE] [WORKLOAD ...]
"""

import argparse
import logging
import time
import warnings

import lightning.pytorch as pl
import torch
from guard_cost import WORKLOADS as ON_CPU
from guard_cost import Workload, figures, timings
from torch import nn
from turns import Turns

STEPS_PER_TURN = 10


def cnn() -> nn.Module:
    def block(before: int, after: int) -> list[nn.Module]:
        conv = nn.Conv2d(before, after, 3, padding=1, bias=False)
        return [conv, nn.BatchNorm2d(after), nn.ReLU()]

    blocks = [part for _ in range(7) for part in block(256, 256)]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(0.2), nn.Linear(256, 10)]
    return nn.Sequential(*block(1, 256), *blocks, *head)


def transformer() -> nn.Module:
    layer = nn.TransformerEncoderLayer(768, 12, 3072, batch_first=True)
    encoder = nn.TransformerEncoder(layer, 6)
    return nn.Sequential(nn.Embedding(1000, 768), encoder, nn.Flatten(), nn.Linear(512 * 768, 10))


WORKLOADS = {
    "mlp": ON_CPU["mlp"],
    "cnn": Workload(cnn, lambda size: torch.randn(size, 1, 80, 80)),
    "transformer": Workload(transformer, lambda size: torch.randint(1000, (size, 512))),
}


class LongTurns(pl.Callback):
    """Hands the GPU to the next job after every few steps."""

    def __init__(self, turns: Turns) -> None:
        self.turns = turns

    def on_train_batch_start(self, trainer: pl.Trainer, *_: object) -> None:
        if trainer.global_step % STEPS_PER_TURN == 0:
            self.turns.start_step(trainer.current_epoch)


def time_when_gpu_is_idle() -> float:
    torch.cuda.synchronize()
    return time.perf_counter()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workloads", nargs="*", default=WORKLOADS, help=", ".join(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=3, help="times to repeat each workload")
    parser.add_argument("--ignore", action="append", default=[], help="a rule to leave out")
    arguments = parser.parse_args()
    # Unlike `is_available`, this leaves CUDA uninitialized, as the forks need it.
    if not torch.cuda.device_count():
        raise SystemExit("This needs a CUDA device. For a CPU, run benchmarks/guard_cost.py.")
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    torch.set_num_threads(1)

    print("| workload | step | guard, per step | control, per step | guard, first epoch |")
    print("| --- | --- | --- | --- | --- |")
    options = {"accelerator": "cuda", "devices": 1, "precision": "bf16-mixed"}
    for name in arguments.workloads:
        workload = WORKLOADS[name]
        jobs = timings(
            workload,
            arguments.rounds,
            LongTurns,
            time_when_gpu_is_idle,
            arguments.ignore,
            **options,
        )
        print("|", " | ".join([name, *figures(workload, jobs)]), "|", flush=True)


if __name__ == "__main__":
    main()
