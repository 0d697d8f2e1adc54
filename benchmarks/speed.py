"""Compares lit-guide's speed with plain loops and plain Lightning, and checks its targets.

    python benchmarks/speed.py [WORKLOAD ...] [--parts PART ...] [--rounds N] [--compile]

It prints Markdown, and a profile for each missed target, and then exits with 1. docs/speed.md has
the method. It needs Linux, and Debian's dataset-fashion-mnist.
"""

import argparse
import contextlib
import cProfile
import logging
import math
import multiprocessing
import os
import pstats
import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
import torch
import yaml
from speed_contenders import (
    DEFAULTS,
    LOOP,
    OURS,
    TUNED,
    UNTUNED,
    contenders,
    fit_in_turns,
    lit_guide_fit,
)
from speed_memory import held_by_lit_guide
from speed_workloads import WORKLOADS, Workload, dataset
from turns import Turns, later_step_ms, mean_and_error, steady_the_machine, take_rounds

from lit_guide import tune
from lit_guide.__main__ import main as lit_guide

PARTS = ("speed", "accuracy", "flatness")
SEEDS = (0, 1, 2)
# Twins differ by about this much, even in a run whose control happens to agree.
LEAST_NOISE = 0.02
REPOSITORY = Path(__file__).resolve().parent.parent
ALL_CORES = os.sched_getaffinity(0)


@dataclass(frozen=True)
class Target:
    """A figure that may be at most `limit`, and how to see why it isn't."""

    name: str
    figure: float
    limit: float
    profile: Callable[[], str]
    unit: str = "x"
    error: float = math.nan


def table(*rows: list[str]) -> None:
    for row in (rows[0], ["---"] * len(rows[0]), *rows[1:]):
        print("|", " | ".join(row), "|")
    print(flush=True)


def note(text: str) -> None:
    print(f"{time.strftime('%X')} {text}", file=sys.stderr, flush=True)


@contextlib.contextmanager
def own_folder() -> Iterator[Path]:
    """Runs write their checkpoints, their logs and what they print there."""
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.chdir(folder),
        open("printed.txt", "w") as printed,
        contextlib.redirect_stdout(printed),
    ):
        yield Path(folder)


def alone(function: Callable[..., Any], *args: Any) -> Any:
    with own_folder():
        return function(*args)


def in_forks(function: Callable[..., Any], jobs: list[list[str]]) -> list[Any]:
    """This process must never train, or it couldn't fork the contenders."""
    results, cores = [], len(ALL_CORES)
    for start in range(0, len(jobs), cores):
        with contextlib.ExitStack() as stack:
            context = multiprocessing.get_context("fork")
            pools = (stack.enter_context(ProcessPoolExecutor(1, context)) for _ in range(cores))
            pairs = zip(jobs[start : start + cores], pools, strict=False)
            futures = [pool.submit(alone, function, job) for job, pool in pairs]
            results += [future.result() for future in futures]
    return results


def job_args(workload: Workload, name: str = "job", **scales: int) -> list[str]:
    path = Path(f"{workload.name}-{name}.yaml").absolute()
    path.write_text(yaml.safe_dump(workload.config(**scales)))
    return [f"--config={path}"]


def profile_of(args: list[str]) -> Callable[[], str]:
    return partial(_profile, *args)


@cache
def _profile(*args: str) -> str:
    return in_forks(_printed_profile, [list(args)])[0]


class _FromSecondEpoch(pl.Callback):
    def __init__(self, profiler: cProfile.Profile) -> None:
        self.profiler = profiler

    def on_train_epoch_start(self, trainer: pl.Trainer, *_: object) -> None:
        if trainer.current_epoch == 1:
            self.profiler.clear()


def _printed_profile(args: list[str]) -> str:
    lit_guide(["profile", *args])
    # That leaves out the guard and the checkpoints, so a whole fit follows.
    with cProfile.Profile() as profiler:
        alone(lit_guide_fit, args, [_FromSecondEpoch(profiler)])
    print("\nOur own functions in a whole fit, after its first epoch:")
    pstats.Stats(profiler).sort_stats("cumulative").print_stats("lit_guide", 15)
    sys.stdout.flush()
    return Path("printed.txt").read_text()


def tuned_args(workload: Workload, compiles: bool) -> tuple[list[str], str]:
    """Returns the job with its overlay, and what that holds."""
    note(f"tuning {workload.name}")
    out = Path(f"{workload.name}-tuned.yaml").absolute()
    # Jobs that take turns by step share one core, where workers have nothing to gain.
    techniques = ["workers"] * workload.turns_by_epoch + ["precision", "channels_last", "fused"]
    with contextlib.redirect_stdout(sys.stderr):
        found = tune(
            workload.config(epochs=1000 if compiles else 1),
            out,
            techniques=techniques + ["compile"] * compiles,
            budget=400 if compiles else 180,
        )
    return [*job_args(workload), f"--config={out}"], " + ".join(found.adopted) or "nothing"


def race(
    workload: Workload, jobs: list[Callable[[Turns], object]], rounds: int
) -> list[list[dict[int, float]]]:
    if not workload.turns_by_epoch:
        steady_the_machine()
    try:
        clock = time.perf_counter if workload.turns_by_epoch else time.process_time
        return take_rounds([partial(alone, job) for job in jobs], rounds, clock)
    finally:
        os.sched_setaffinity(0, ALL_CORES)


def ratio(times: list[float], others: list[float]) -> tuple[float, float]:
    """The mean of the rounds' ratios, and its standard error."""
    return mean_and_error([ms / other for ms, other in zip(times, others, strict=True)])


def step_times(
    workload: Workload, jobs: dict[str, Callable[[Turns], object]], rounds: int
) -> dict[str, list[float]]:
    """Each job's milliseconds per step, by round."""
    step_ms = partial(later_step_ms, steps_per_epoch=workload.steps_per_epoch)
    results = zip(jobs, race(workload, list(jobs.values()), rounds), strict=True)
    return {title: list(map(step_ms, by_round)) for title, by_round in results}


def multiples(times: dict[str, list[float]]) -> list[str]:
    cells = {title: f"{ratio(ms, times[LOOP])[0]:.2f}x" for title, ms in times.items()}
    cells[LOOP] = f"{statistics.fmean(times[LOOP]):.2f} ms"
    return [cells.get(title, "") for title in (*UNTUNED, *TUNED)]


def speed(tuned: dict[str, tuple[list[str], str]], compiles: bool, rounds: int) -> list[Target]:
    rows = [["workload", *UNTUNED, *TUNED, "tune adopted"]]
    targets = []
    for name, (args, adopted) in tuned.items():
        note(f"timing {name}")
        workload = WORKLOADS[name]
        by_step = both = step_times(workload, contenders(workload, args, compiles), rounds)
        if workload.turns_by_epoch:
            # Workers need turns of a whole epoch, over which the machine drifts by more than the
            # 5% that the defaults are held to. So those without workers also race step by step.
            stepwise = replace(workload, turns_by_epoch=False)
            jobs = contenders(stepwise, args, compiles)
            by_step = step_times(stepwise, {title: jobs[title] for title in UNTUNED}, rounds)
            rows.append([name, *multiples(by_step), ""])
        rows.append([name + ", by epoch" * workload.turns_by_epoch, *multiples(both), adopted])

        noise = max(LEAST_NOISE, abs(ratio(both["control"], both[LOOP])[0] - 1))
        checks = [
            (statistics.fmean(by_step[LOOP]) >= 20, by_step, DEFAULTS, LOOP, 1.05),
            (name == "mlp", by_step, DEFAULTS, "plain Lightning", 1),
            (name in ("cnn", "transformer"), both, OURS, "tuned by hand", 1.05),
            (True, both, OURS, DEFAULTS, 1 / 1.3 if name == "loader" else 1 + noise),
        ]
        for applies, times, timed, reference, limit in checks:
            profile = profile_of(args if timed == OURS else args[:1])
            figure, error = ratio(times[timed], times[reference])
            title = f"{name}: {timed} / {reference}"
            targets += [Target(title, figure, limit, profile, error=error)] * applies
    print("Time per step, and the others' as a multiple of it. Lower is better.\n")
    table(*rows)
    return targets


def accuracy(tuned: dict[str, tuple[list[str], str]]) -> list[Target]:
    rows, targets = [["workload", "accuracy by seed, defaults", "accuracy by seed, tuned"]], []
    for name, (args, _) in tuned.items():
        note(f"training {name} with {len(SEEDS)} seeds")
        jobs = [[*given, f"--seed_everything={s}"] for given in (args[:1], args) for s in SEEDS]
        scores = [100 * score for score in in_forks(lit_guide_fit, jobs)]
        sides = scores[: len(SEEDS)], scores[len(SEEDS) :]
        rows.append([name, *(", ".join(f"{score:.1f}%" for score in side) for side in sides)])
        change = abs(statistics.fmean(sides[1]) - statistics.fmean(sides[0]))
        spread = max(sides[0]) - min(sides[0])
        overlay = Path(args[1].partition("=")[2]).read_text
        targets.append(
            Target(f"{name}: change in mean accuracy", change, spread, overlay, " points")
        )
    table(*rows)
    return targets


def flatness() -> list[Target]:
    note("timing the MLP at ten times its size")
    workload = replace(WORKLOADS["mlp"], epochs=2)
    sizes = {"1x": {}, "10x samples": {"samples": 10}, "10x steps": {"epochs": 10}}
    jobs = [job_args(workload, name, **scales) for name, scales in sizes.items()]
    # The small job runs ten times over, so that all three take turns until the end.
    runs = zip(jobs, (10, 1, 1), strict=True)
    contenders = [partial(fit_in_turns, workload, args, repeats=count) for args, count in runs]
    seconds = [only for (only,) in race(workload, contenders, rounds=1)]
    steps = (10 * workload.steps_per_epoch, 10 * workload.steps_per_epoch, workload.steps_per_epoch)
    times = list(map(later_step_ms, seconds, steps))
    note("measuring their memory")
    held = in_forks(held_by_lit_guide, jobs[::-1])[::-1]

    rows, targets = [["MLP, our defaults", "step", "our own memory"]], []
    for name, args, ms, memory in zip(sizes, jobs, times, held, strict=True):
        rows.append([name, f"{ms:.2f} ms", f"{memory.kib:,.0f} KiB"])
        if name != "1x":
            growth, largest = memory.kib - held[0].kib, partial("\n".join, memory.largest)
            targets.append(Target(f"{name}: time per step", ms / times[0], 1.05, profile_of(args)))
            targets.append(Target(f"{name}: growth of our memory", growth, 1024, largest, " KiB"))
    table(*rows)
    return targets


def judge(targets: list[Target]) -> int:
    missed = [target for target in targets if target.figure > target.limit]
    rows = [["target", "measured", "at most", "result"]]
    for target in targets:
        digits = {"x": 3, " KiB": 0}.get(target.unit, 2)
        figure, limit = (f"{x:,.{digits}f}{target.unit}" for x in (target.figure, target.limit))
        figure += "" if math.isnan(target.error) else f" ± {target.error:.{digits}f}"
        rows.append([target.name, figure, limit, "**missed**" if target in missed else "met"])
    table(*rows)
    for target in missed:
        profile = target.profile().rstrip().replace(f"{REPOSITORY}/", "")
        print(f"Missed, {target.name}:\n\n```\n{profile}\n```\n", flush=True)
    return 1 if missed else 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workloads", nargs="*", default=WORKLOADS, help=", ".join(WORKLOADS))
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--rounds", type=int, default=4, help="times to repeat each race; 4")
    parser.add_argument(
        "--compile",
        action="store_true",
        help="tune as for a job 1,000 times as long, with compile among the techniques",
    )
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(WORKLOADS):
        parser.error(f"there is no workload {unknown.pop()!r}. Use {', '.join(WORKLOADS)}")
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    names = options.workloads if {"speed", "accuracy"} & set(options.parts) else []
    try:
        for name in names:
            dataset(name, "train")
    except FileNotFoundError as error:
        parser.error(str(error))
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)

    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        tuned = {name: tuned_args(WORKLOADS[name], options.compile) for name in names}
        targets = speed(tuned, options.compile, options.rounds) if "speed" in options.parts else []
        targets += accuracy(tuned) if "accuracy" in options.parts else []
        targets += flatness() if "flatness" in options.parts else []
        return judge(targets)


if __name__ == "__main__":
    torch.set_num_threads(1)
    sys.exit(main())
