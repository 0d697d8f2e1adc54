"""Runs a job for long enough to profile it."""

import os
from collections.abc import Sequence
from contextlib import closing, redirect_stdout, suppress

from lightning.pytorch.callbacks import Timer

from lit_guide._command import messages
from lit_guide._command.job import throwaway_run
from lit_guide._profiling.plan import Plan
from lit_guide._profiling.session import Enough, Session
from lit_guide.callbacks import Guard
from lit_guide.callbacks._support.errors import InputError

# The guard does most of its work in a run's first steps, which would pass for its steady cost.
_LEFT_OUT = (Guard, Timer)


def measure(job: Sequence[str], plan: Plan) -> Session:
    """A job that is shorter than the plan goes on past its end, or else gets a shorter plan."""
    session = _run(job, plan)
    if not session.steps_of_job:
        raise InputError(
            "The job ends without a training step, so there is nothing to profile. Check its "
            "training data, and the Trainer's max_epochs, max_steps and limit_train_batches."
        )
    if not session.is_done:
        session = _run(job, Plan.within(session.steps_of_job))
    if not session.is_done:
        messages.fail("The job stopped before it could be profiled, and sooner each time.", 1)
    return session


def _run(job: Sequence[str], plan: Plan) -> Session:
    with (
        closing(Session(plan)) as session,
        throwaway_run(job, [session], without=_LEFT_OUT) as run,
        # The progress bar and the reports still run, since they are part of a step's cost.
        open(os.devnull, "w", encoding="utf-8") as nowhere,
        redirect_stdout(nowhere),
        messages.calm_output(),
        suppress(Enough),
    ):
        try:
            run.trainer.fit(run.module, datamodule=run.datamodule)
        except Exception:
            # What fails only after the job's end, such as a table by epoch, is no fault of the job.
            if not session.has_outlasted_job:
                raise
    return session
