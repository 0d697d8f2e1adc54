"""Tries Guard on other people's models. Run it with `make ecosystem`.

Each job trains twice, with and without the guard. It passes if nothing crashes, no check fails, the
weights are bit-identical, and every warning is one that `TRUE_WARNINGS` explains.

    python ecosystem/run.py [JOB ...]
"""

import contextlib
import io
import logging
import os
import sys
import tempfile
import traceback
import warnings

import lightning.pytorch as pl
import torch
from jobs import JOBS, TRUE_WARNINGS

from lit_guide.callbacks import Guard


def trained_weights(name: str, guards: list[Guard]) -> dict[str, torch.Tensor]:
    pl.seed_everything(0, verbose=False)
    output = io.StringIO()
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(io.StringIO()):
        weights = JOBS[name](guards).state_dict()
    assert ("Guard:" in output.getvalue()) == bool(guards), "the guard didn't reach the Trainer"
    return weights


def problems_of(name: str) -> list[str]:
    guard = Guard(raise_on=None)
    guarded, plain = trained_weights(name, [guard]), trained_weights(name, [])
    problems = [f"the check {rule} failed" for rule in guard.failed_checks]
    if not all(torch.equal(value, plain[key]) for key, value in guarded.items()):
        problems.append("the weights differ")
    for finding in guard.findings:
        reason = TRUE_WARNINGS.get((name, finding.rule))
        if finding.severity == "hint":
            print(f"  hint[{finding.rule}] {finding.where}")
        elif finding.severity == "warning" and reason:
            print(f"  warning[{finding.rule}] {finding.where}: true, since {reason}")
        else:
            problems.append(str(finding))
    return problems


def main() -> int:
    warnings.simplefilter("ignore")
    warnings.filterwarnings("always", "The check .* failed")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    names, failed = sys.argv[1:] or list(JOBS), 0
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for name in names:
            print(name, flush=True)
            try:
                problems = problems_of(name)
            except Exception:
                problems = [traceback.format_exc()]
            failed += bool(problems)
            for problem in problems:
                print(f"  PROBLEM: {problem}")
    print(f"{len(names) - failed} passed, {failed} failed")
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
