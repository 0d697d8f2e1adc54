"""`lit-guide profile`. It imports torch only once its own arguments are in order."""

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path


def main(args: Sequence[str]) -> int:
    """Exits with 1 if the job itself fails, and with 2 on bad usage or a bad config."""
    options, job = _parser().parse_known_args(args)
    # Or torch.profiler logs its own start and stop.
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")

    from lit_guide._command import messages
    from lit_guide._profiling.advice import first_thing_to_try
    from lit_guide._profiling.costs import read_costs
    from lit_guide._profiling.measuring import measure
    from lit_guide._profiling.plan import Plan
    from lit_guide._profiling.report import render
    from lit_guide._profiling.split import mean_split
    from lit_guide._profiling.trace_file import check_destination, save_trace
    from lit_guide.callbacks._support.errors import check_integer

    with messages.short_errors():
        if options.steps is not None:
            check_integer("--steps", options.steps, minimum=1)
        check_destination(options.out)
        session = measure(job, Plan.timing(options.steps))

    recording = session.recording
    split = mean_split(*session.timed_steps())
    costs = read_costs(recording.profiler.events(), recording.layers, session.traced_steps)
    _show(render(split, costs, session.setting, session.traced_steps))
    _show(f"\nTry first: {first_thing_to_try(split, costs, session.setting)}")
    save_trace(recording.profiler, options.out)
    _show(f"Saved {options.out}. Open it at https://ui.perfetto.dev.")
    return 0


def _show(text: str) -> None:
    from lit_guide.callbacks._support.output import encodable

    print(encodable(text, sys.stdout))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="lit-guide profile",
        usage="%(prog)s --config JOB [--out FILE] [--steps N] [--KEY VALUE ...]",
        description="Trains a job for a few seconds, and shows where a step's time goes and what "
        "to try first. It writes nothing but a trace that Perfetto opens.",
        epilog="The job is given as to `lit-guide fit`: one or more --config, and overrides such "
        "as --data.batch_size 64.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "--out",
        type=Path,
        default=Path("trace.json"),
        metavar="FILE",
        help="the trace to write, compressed if it ends in .gz; default: %(default)s",
    )
    parser.add_argument(
        "--steps",
        type=int,
        metavar="N",
        help="how many steps to time; default: 100, or as many as fit in 10 seconds",
    )
    return parser
