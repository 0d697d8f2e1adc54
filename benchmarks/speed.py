"""Compares lit-guide's speed with plain loops and plain Lightning, and checks its targets.

    python benchmarks/speed.py [WORKLOAD ...] [--parts speed accuracy flatness] [--compile]

It prints Markdown, and a profile for each missed target, and then exits with 1. docs/speed.md has
the method. It needs Linux, and Debian's dataset-fashion-mnist.
"""

import argparse
import contextlib
import cProfile
import logging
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
from speed_contenders import Timer, bare_lightning, guides_loop, lit_guide_fit, plain_lightning
from speed_memory import held_by_lit_guide
from speed_workloads import WORKLOADS, Workload, dataset
from turns import Turns, later_step_ms, steady_the_machine, take_turns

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
    techniques = ["workers"] * workload.is_loader_bound + ["precision", "channels_last", "fused"]
    with contextlib.redirect_stdout(sys.stderr):
        found = tune(
            workload.config(epochs=1000 if compiles else 1),
            out,
            techniques=techniques + ["compile"] * compiles,
            budget=400 if compiles else 100,
        )
    return [*job_args(workload), f"--config={out}"], " + ".join(found.adopted) or "nothing"


def race(workload: Workload, jobs: list[Callable[[Turns], object]]) -> list[dict[int, float]]:
    if not workload.is_loader_bound:
        steady_the_machine()
    try:
        clock = time.perf_counter if workload.is_loader_bound else time.process_time
        return take_turns([partial(alone, job) for job in jobs], clock)
    finally:
        os.sched_setaffinity(0, ALL_CORES)


def speed(tuned: dict[str, tuple[list[str], str]], compiles: bool) -> list[Target]:
    rows = [["workload", "guide's loop", "control", "tuned by hand", "bare Lightning, tuned"]]
    rows[0] += ["plain Lightning", "our defaults", "our tuned config", "tune adopted"]
    targets = []
    for name, (args, adopted) in tuned.items():
        note(f"timing {name}")
        workload, plain_args = WORKLOADS[name], args[:1]
        by_hand = workload.by_hand | ({"compile"} if compiles else set())
        jobs = [
            partial(guides_loop, workload),
            partial(guides_loop, workload),
            partial(guides_loop, workload, techniques=by_hand),
            partial(bare_lightning, workload, techniques=by_hand),
            partial(plain_lightning, workload),
            *(partial(fit_in_turns, workload, given) for given in (plain_args, args)),
        ]
        times = [later_step_ms(s, workload.steps_per_epoch) for s in race(workload, jobs)]
        loop, control, hand, _, lightning, defaults, ours = times
        rows.append([name, f"{loop:.2f} ms", *(f"{ms / loop:.2f}x" for ms in times[1:]), adopted])

        noise = max(LEAST_NOISE, abs(control / loop - 1))
        checks = [
            (loop >= 20, "defaults / guide's loop", defaults / loop, 1.05),
            (name == "mlp", "defaults / plain Lightning", defaults / lightning, 1),
            (name in ("cnn", "transformer"), "tuned / tuned by hand", ours / hand, 1.05),
            (True, "tuned / defaults", ours / defaults, 1 / 1.3 if name == "loader" else 1 + noise),
        ]
        for applies, what, figure, limit in checks:
            profile = profile_of(args if what.startswith("tuned") else plain_args)
            targets += [Target(f"{name}: {what}", figure, limit, profile)] * applies
    print("Time per step, and the others' as a multiple of it. Lower is better.\n")
    table(*rows)
    return targets


def fit_in_turns(workload: Workload, args: list[str], turns: Turns, repeats: int = 1) -> None:
    for _ in range(repeats):
        lit_guide_fit(args, [Timer(workload, turns)])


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
    seconds = race(workload, [partial(fit_in_turns, workload, a, repeats=n) for a, n in runs])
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
        figures = (f"{figure:,.{digits}f}{target.unit}" for figure in (target.figure, target.limit))
        rows.append([target.name, *figures, "**missed**" if target in missed else "met"])
    table(*rows)
    for target in missed:
        profile = target.profile().rstrip().replace(f"{REPOSITORY}/", "")
        print(f"Missed, {target.name}:\n\n```\n{profile}\n```\n", flush=True)
    return 1 if missed else 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workloads", nargs="*", default=WORKLOADS, help=", ".join(WORKLOADS))
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument(
        "--compile",
        action="store_true",
        help="tune as for a job 1,000 times as long, with compile among the techniques",
    )
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(WORKLOADS):
        parser.error(f"there is no workload {unknown.pop()!r}. Use {', '.join(WORKLOADS)}")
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
        targets = speed(tuned, options.compile) if "speed" in options.parts else []
        targets += accuracy(tuned) if "accuracy" in options.parts else []
        targets += flatness() if "flatness" in options.parts else []
        return judge(targets)


if __name__ == "__main__":
    torch.set_num_threads(1)
    sys.exit(main())
