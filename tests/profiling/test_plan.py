"""When each stage of a profile ends."""

import pytest

from lit_guide._profiling.plan import Plan, Progress


def length(stage, step_seconds, queued_batches=0, window=1):
    progress = Progress()
    while not stage.is_over(progress, queued_batches):
        steps = progress.steps + 1
        progress = Progress(steps, steps // window, steps * step_seconds, steps % window > 0)
    return progress.steps


@pytest.mark.parametrize(
    ("step_seconds", "lengths"), [(0.001, [20, 100, 10]), (0.5, [6, 20, 2]), (60, [2, 3, 1])]
)
def test_slower_steps_are_measured_fewer_times(step_seconds, lengths):
    plan = Plan()
    assert [length(s, step_seconds) for s in (plan.warm_up, plan.timed, plan.traced)] == lengths


def test_the_warm_up_uses_up_what_workers_have_ready_unless_that_takes_too_long():
    assert length(Plan().warm_up, 0.001, queued_batches=32) == 33
    assert length(Plan().warm_up, 5, queued_batches=32) == 6


def test_a_stage_ends_with_an_optimizer_step():
    assert length(Plan().timed, 0.001, window=16) == 112
