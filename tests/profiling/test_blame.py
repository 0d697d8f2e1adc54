"""A job that spends 20 ms a step in one known place is charged that much, and there alone."""

import pytest

from tests.command.jobs import job
from tests.profiling.conftest import own, plain_job, trace_names

PHASES = ("waiting for data", "forward", "backward", "optimizer", "callbacks", "Lightning's loop")
MIDDLE = "net.body.middle (Middle)"


def assert_charged(report, expected):
    found = {phase: report.ms(phase) for phase in PHASES}
    assert found == pytest.approx(dict.fromkeys(PHASES, 0) | expected, abs=0.011)


@pytest.mark.parametrize(
    ("place", "phase", "advice"),
    [
        ("loader", "waiting for data", "more loader workers, with num_workers="),
        ("transfer", "waiting for data", "make on_after_batch_transfer cheaper"),
        pytest.param("forward", "forward", f"mostly in {MIDDLE}", marks=pytest.mark.slow),
        pytest.param("step", "forward", "outside any module", marks=pytest.mark.slow),
        ("optimizer", "optimizer", "the step of Stepper"),
        ("callback", "callbacks", "Plotter.on_train_batch_end"),
        ("callback now and then", "callbacks", "Plotter.on_train_batch_end"),
        ("hook", "callbacks", "Automatic.on_train_batch_start"),
    ],
)
def test_the_slow_place_is_charged_and_named(profile, place, phase, advice):
    report = profile(plain_job(), slow=[place], in_trace=phase == "forward")
    assert_charged(report, {phase: 20})
    assert advice in report.advice


@pytest.mark.parametrize("style", ["lightning", "bare", "closure"])
def test_a_manual_step_is_split_into_its_passes(profile, style):
    report = profile(plain_job("Manual", style=style), slow=["forward", "backward", "optimizer"])
    assert_charged(report, {"forward": 20, "backward": 20, "optimizer": 20})


def test_a_step_that_fetches_its_own_batch_is_charged_for_the_wait(profile):
    report = profile(plain_job("FetchesItself"), slow=["loader", "forward"])
    assert_charged(report, {"waiting for data": 20, "forward": 20})


def test_accumulation_spreads_the_optimizer_over_whole_windows(profile):
    config = plain_job(data={"batches": 64}, trainer={"accumulate_grad_batches": 8})
    report = profile(config, slow=["optimizer"], steps=10)
    assert_charged(report, {"optimizer": 20 / 8})
    assert "mean of 16 steps" in report.text


@pytest.mark.slow
def test_a_callback_answers_for_the_passes_that_it_runs(profile):
    config = plain_job(trainer={"callbacks": [own("Evaluator")]})
    report = profile(config, slow=["forward", "backward"], in_trace=True)
    assert_charged(report, {"forward": 20, "backward": 20, "callbacks": 40})
    assert report.table("Module")[MIDDLE][2] < 75


def test_a_single_pause_is_set_apart(profile):
    report = profile(plain_job(), slow=["loader", "callback once"])
    assert_charged(report, {"waiting for data": 20})
    assert "pause of 1,000 ms in callbacks: Plotter.on_train_batch_end" in report.text


@pytest.mark.parametrize(
    ("place", "advice"),
    [("validation", "validate less often"), ("epoch end", "Plotter.on_train_epoch_end")],
)
def test_time_between_steps_is_told_but_not_counted(profile, place, advice):
    report = profile(plain_job(data={"batches": 2}), slow=["loader", place])
    assert_charged(report, {"waiting for data": 20})
    assert advice in report.advice
    # Only validation calls it.
    assert "aten::sinh" in trace_names()
    assert "aten::sinh" not in report.table("Operator")


@pytest.mark.slow
def test_a_modules_forward_and_backward_time_are_told_apart(profile):
    report = profile(plain_job(), slow=["backward"], in_trace=True)
    assert_charged(report, {"backward": 20})
    assert f"mostly in {MIDDLE}" in report.advice
    name, (forward, backward, _) = next(iter(report.table("Module").items()))
    assert (name, backward >= 40, forward < backward) == (MIDDLE, True, True)
    name, (calls, ms, _) = next(iter(report.table("Operator").items()))
    assert (name, calls, ms >= 40) == ("BrakeBackward", 1, True)


@pytest.mark.slow
def test_the_bases_are_profiled_and_get_the_option_to_change(profile):
    config = job(data={"collate_fn": "tests.profiling.project.collate"})
    report = profile(config, slow=["loader"])
    assert_charged(report, {"waiting for data": 20})
    assert "--data.num_workers" in report.advice
