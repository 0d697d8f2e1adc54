"""Measures what MemoryReport, and the guard's rule memory-growth, add to a training step.

The jobs and the method are those of guard_cost.py. The rule is compared with a guard that runs no
rule, and the control is a second plain job. It needs Linux.

    python benchmarks/memory_cost.py [--quick] [WORKLOAD ...]
"""

import argparse
import logging
import warnings
from collections.abc import Callable
from dataclasses import replace

import lightning.pytorch as pl
from guard_cost import WORKLOADS, Workload, prepare
from turns import Turns, later_step_ms, steady_the_machine, take_turns

from lit_guide.callbacks import Guard, MemoryReport

JOBS: dict[str, Callable[[], list[pl.Callback]]] = {
    "plain": list,
    "report": lambda: [MemoryReport()],
    "control": list,
    "no rule": lambda: [Guard(select=[])],
    "rule": lambda: [Guard(select=["memory-growth"], raise_on="warning")],
}


def timings(workload: Workload) -> dict[str, dict[int, float]]:
    """Each job's seconds by epoch."""

    def job(name: str) -> Callable[[Turns], None]:
        return lambda turns: prepare(workload, [turns, *JOBS[name]()])()

    return dict(zip(JOBS, take_turns([job(name) for name in JOBS]), strict=True))


def row(name: str, workload: Workload) -> list[str]:
    seconds = timings(workload)
    ms = {job: later_step_ms(s, workload.steps_per_epoch) for job, s in seconds.items()}
    pairs = (("report", "plain"), ("rule", "no rule"), ("control", "plain"))
    extra = [f"{ms[a] - ms[b]:+.3f} ms ({(ms[a] - ms[b]) / ms['plain']:+.1%})" for a, b in pairs]
    start = seconds["report"][0] - seconds["plain"][0]
    return [name, f"{ms['plain']:.2f} ms", *extra, f"{start:+.2f} s"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workloads", nargs="*", help=", ".join(WORKLOADS))
    parser.add_argument("--quick", action="store_true", help="three epochs, and no transformer")
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - set(WORKLOADS):
        parser.error(f"unknown workload {unknown.pop()!r}; use {', '.join(WORKLOADS)}")
    warnings.simplefilter("ignore")
    warnings.filterwarnings("error", "MemoryReport failed|The check")
    logging.disable(logging.INFO)
    steady_the_machine()

    print("| workload | step | MemoryReport | memory-growth | control | report, first epoch |")
    print("| --- | --- | --- | --- | --- | --- |")
    for name in arguments.workloads or ["mlp", "cnn", "transformer"][: 3 - arguments.quick]:
        workload = replace(WORKLOADS[name], epochs=3 if arguments.quick else 12)
        print("|", " | ".join(row(name, workload)), "|", flush=True)


if __name__ == "__main__":
    main()
