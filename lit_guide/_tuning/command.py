"""`lit-guide tune`. It imports torch only once its own arguments are in order."""

import argparse
import shlex
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from lit_guide._tuning.techniques import FAMILIES
from lit_guide.tuning import DEFAULT_BUDGET_SECONDS


def main(args: Sequence[str]) -> int:
    """Exits with 1 if the job itself fails, and with 2 on bad usage or a bad config."""
    started = time.monotonic()
    options, job = _parser().parse_known_args(args)

    from lit_guide._command import messages
    from lit_guide._tuning.session import JobFailed, Request, run_tuning

    with messages.short_errors():
        request = Request(
            args=job,
            out=options.out,
            chart=options.chart,
            budget_seconds=options.budget,
            families=[name.strip() for name in options.techniques.split(",")],
            allow_nondeterminism=options.allow_nondeterminism,
        )
        try:
            run_tuning(request, started)
        except JobFailed as error:
            messages.fail(error, status=1)
        except KeyboardInterrupt:
            print("Interrupted. Nothing was written.", file=sys.stderr)
            return 130
    command = shlex.join(["lit-guide", "fit", *job, "--config", str(options.out)])
    print(f"Saved {options.out}. Train with: {command}")
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="lit-guide tune",
        usage="%(prog)s --config JOB --out TUNED [OPTION ...] [--KEY VALUE ...]",
        description="Measures the speed techniques on a job, and writes those that help as an "
        "overlay for `lit-guide fit --config JOB --config TUNED`.",
        epilog="The job is given as to `lit-guide fit`: one or more --config, and overrides such "
        "as --data.batch_size 64.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--out", required=True, type=Path, metavar="TUNED", help="the overlay config to write")
    add(
        "--budget",
        type=float,
        default=DEFAULT_BUDGET_SECONDS,
        metavar="SECONDS",
        help="the longest that it may take; default: %(default)s",
    )
    add(
        "--techniques",
        default=",".join(FAMILIES),
        metavar="A,B",
        help=f"try only these, of {', '.join(FAMILIES)}",
    )
    add(
        "--allow_nondeterminism",
        "--allow-nondeterminism",
        action="store_true",
        help="also adopt what keeps a run from repeating exactly",
    )
    add("--chart", type=Path, metavar="FILE", help="save the table as a .png, .svg or .pdf chart")
    return parser
