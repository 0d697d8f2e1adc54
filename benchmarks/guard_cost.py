"""Measures what Guard costs beside an unguarded run.

Three copies of a job train in three processes that take turns step by step, so that a drifting
machine slows them alike. Two are unguarded, and their difference shows the noise. Each job's time
is CPU time on one thread, and includes its validation and its epoch ends. It needs Linux.

    python benchmarks/guard_cost.py [--quick] [--rounds N] [WORKLOAD ...]
"""

import argparse
import contextlib
import io
import logging
import time
import tracemalloc
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import lightning.pytorch as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from turns import Clock, Turns, later_step_ms, mean_and_error, steady_the_machine, take_rounds

from lit_guide.callbacks import Guard


@dataclass(frozen=True)
class Workload:
    """A network, its inputs, and how long it trains."""

    network: Callable[[], nn.Module]
    inputs: Callable[[int], torch.Tensor]
    steps_per_epoch: int = 50
    epochs: int = 6
    rounds: int = 6


def mlp(layers: int = 2) -> nn.Module:
    hidden = [part for _ in range(layers) for part in (nn.Linear(32, 32), nn.ReLU())]
    return nn.Sequential(*hidden, nn.Dropout(0.1), nn.Linear(32, 10))


def cnn() -> nn.Module:
    def block(before: int, after: int) -> list[nn.Module]:
        conv = nn.Conv2d(before, after, 3, padding=1)
        return [conv, nn.BatchNorm2d(after), nn.ReLU(), nn.MaxPool2d(2)]

    head = [nn.Flatten(), nn.Dropout(0.2), nn.Linear(64 * 7 * 7, 10)]
    return nn.Sequential(*block(1, 32), *block(32, 64), *head)


def transformer() -> nn.Module:
    layer = nn.TransformerEncoderLayer(64, 4, 256, batch_first=True)
    encoder = nn.TransformerEncoder(layer, 2)
    return nn.Sequential(nn.Embedding(1000, 64), encoder, nn.Flatten(), nn.Linear(32 * 64, 10))


def vectors(size: int) -> torch.Tensor:
    return torch.randn(size, 32)


def tokens(size: int) -> torch.Tensor:
    return torch.randint(1000, (size, 32))


WORKLOADS = {
    "mlp": Workload(mlp, vectors, steps_per_epoch=200),
    "cnn": Workload(cnn, lambda size: torch.randn(size, 1, 28, 28)),
    "transformer": Workload(transformer, tokens),
    "mlp-10x-layers": Workload(lambda: mlp(20), vectors, steps_per_epoch=200),
    "mlp-10x-samples": Workload(mlp, vectors, steps_per_epoch=2000, epochs=3, rounds=2),
    "mlp-10x-steps": Workload(mlp, vectors, steps_per_epoch=200, epochs=60, rounds=2),
    "transformer-10x-steps": Workload(transformer, tokens, epochs=60, rounds=2),
}
BATCH_SIZE = 32


class Job(pl.LightningModule):
    """Plain Lightning, as its documentation teaches it."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        return nn.functional.cross_entropy(self.network(batch[0]), batch[1])

    def validation_step(self, batch: list[torch.Tensor]) -> None:
        self.log("val_loss", self.training_step(batch))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters())


def prepare(
    workload: Workload, callbacks: list[pl.Callback], accelerator: str = "cpu", **options: Any
) -> Callable[[], None]:
    torch.manual_seed(0)

    def loader(batches: int, shuffle: bool) -> DataLoader:
        size = batches * BATCH_SIZE
        samples = TensorDataset(workload.inputs(size), torch.randint(10, (size,)))
        return DataLoader(samples, BATCH_SIZE, shuffle=shuffle, pin_memory=accelerator == "cuda")

    job, steps = Job(workload.network()), workload.steps_per_epoch
    loaders = loader(steps, shuffle=True), loader(steps // 10, shuffle=False)
    trainer = pl.Trainer(
        max_epochs=workload.epochs,
        accelerator=accelerator,
        callbacks=callbacks,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    )

    def fit() -> None:
        with contextlib.redirect_stdout(io.StringIO()):
            trainer.fit(job, *loaders)

    return fit


def timings(
    workload: Workload,
    rounds: int | None,
    pace: Callable[[Turns], pl.Callback] = lambda turns: turns,
    clock: Clock = time.process_time,
    ignore: Sequence[str] = (),
    **options: Any,
) -> list[list[dict[int, float]]]:
    """Seconds by round and epoch for the plain job, the guarded one and the control."""

    def plain(turns: Turns) -> None:
        prepare(workload, [pace(turns)], **options)()

    def guarded(turns: Turns) -> None:
        guard = Guard(ignore=ignore)
        prepare(workload, [pace(turns), guard], **options)()
        problems = [*guard.findings, *guard.failed_checks]
        assert not problems, problems

    return take_rounds([plain, guarded, plain], rounds or workload.rounds, clock)


def extra_time(steps_ms: list[float], plain_ms: list[float]) -> str:
    mean, error = mean_and_error([ms - plain for ms, plain in zip(steps_ms, plain_ms, strict=True)])
    return f"{mean:+.3f} ± {error:.3f} ms ({mean / fmean(plain_ms):+.1%})"


def figures(workload: Workload, jobs: list[list[dict[int, float]]]) -> list[str]:
    """A plain step's time, what the guard and the control add to it, and the guard's start."""
    steps = [[later_step_ms(s, workload.steps_per_epoch) for s in rounds] for rounds in jobs]
    start = fmean(s[0] for s in jobs[1]) - fmean(s[0] for s in jobs[0])
    extra = [extra_time(ms, steps[0]) for ms in steps[1:]]
    return [f"{fmean(steps[0]):.2f} ms", *extra, f"{start:+.2f} s"]


def held_kib(workload: Workload) -> float:
    """Python memory that the guard's code has allocated and still holds when training ends."""
    sizes = []

    class Measure(pl.Callback):
        def on_train_end(self, *_: object) -> None:
            ours = tracemalloc.Filter(True, "*/callbacks/*")
            traces = tracemalloc.take_snapshot().filter_traces([ours]).traces
            sizes.append(sum(trace.size for trace in traces))

    fit = prepare(workload, [Guard(), Measure()])
    tracemalloc.start()
    fit()
    tracemalloc.stop()
    return sizes[0] / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workloads", nargs="*", default=WORKLOADS, help=", ".join(WORKLOADS))
    parser.add_argument("--quick", action="store_true", help="leave out the memory column")
    parser.add_argument("--rounds", type=int, help="times to repeat each workload; 6, or 2 if long")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    steady_the_machine()

    print("| workload | step | guard, per step | control, per step | guard, first epoch | held |")
    print("| --- | --- | --- | --- | --- | --- |")
    # All timings first, since a process that has trained can't safely fork more jobs.
    measured = {name: timings(WORKLOADS[name], arguments.rounds) for name in arguments.workloads}
    for name, jobs in measured.items():
        workload = WORKLOADS[name]
        held = "" if arguments.quick else f"{held_kib(workload):.0f} KiB"
        print("|", " | ".join([name, *figures(workload, jobs), held]), "|", flush=True)


if __name__ == "__main__":
    main()
