"""What is adopted, given how fast each setting is."""

import math
import random

import pytest
from scipy import stats

from lit_guide._tuning.facts import Facts
from lit_guide._tuning.gains import Gain, paired_gain, pooled
from lit_guide._tuning.techniques import Technique
from tests.tuning.simulation import Machine

WORKERS = [Technique("workers", f"{count} workers", {}) for count in (2, 4, 8, 16)]


@pytest.mark.parametrize("rounds", [3, 5, 6, 14, 40])
def test_the_range_is_scipys_interval_of_a_trimmed_mean(rounds):
    draw = random.Random(rounds)
    logs = [draw.gauss(0.3, 0.1) for _ in range(rounds)]
    gain = paired_gain([math.exp(log) for log in logs], [1] * rounds)
    yuen = stats.ttest_ind(logs, [0] * rounds, equal_var=False, trim=1 / 7 + 1e-9)
    low, high = yuen.confidence_interval()
    assert math.log(gain.ratio) == pytest.approx((low + high) / 2)
    assert math.log(gain.high / gain.low) == pytest.approx(high - low, rel=0.02)


def test_gains_on_top_of_each_other_multiply():
    both = Gain(2, 2 / math.exp(0.03), 2 * math.exp(0.03)).then(
        Gain(1.5, 1.5 / math.exp(0.04), 1.5 * math.exp(0.04))
    )
    assert (both.ratio, both.high) == pytest.approx((3, 3 * math.exp(0.05)))


def test_those_that_help_are_combined_and_the_rest_left_out():
    machine = Machine({"a": 1.2, "b": 1.5, "same": 1.0, "worse": 0.8, "awful": 1 / 9})
    assert machine.search("a", "b", "same", "worse", "awful") == ["b", "a"]
    assert machine.gain.ratio == pytest.approx(1.8, rel=0.03)
    assert machine.rows["same"].verdict == "within noise"
    assert machine.rows["worse"].verdict == "slower"
    assert machine.rows["awful"].verdict.startswith("cut short: it is 9.")


@pytest.mark.parametrize("noise", [0.01, 0.1, 0.4])
def test_noise_and_drift_are_not_taken_for_a_gain(noise):
    machines = [
        Machine(lambda *_: 1, noise, drift=lambda now: 1.3 ** math.sin(now / 3), seed=seed)
        for seed in range(20)
    ]
    assert sum(bool(machine.search("a", "b", "c", "d")) for machine in machines) <= 1


def test_a_modest_gain_is_found_on_a_disturbed_machine():
    draw = random.Random(0)
    machines = [
        Machine({"a": 1.2}, 0.05, stall=lambda *_: 1.8 if draw.random() < 0.08 else 1, seed=seed)
        for seed in range(40)
    ]
    assert sum(machine.search("a") == ["a"] for machine in machines) >= 38


def test_spare_time_goes_to_a_large_gain_that_heavy_noise_hides():
    machines = [Machine({"a": 1.25}, noise=0.5, seed=seed) for seed in range(20)]
    assert sum(machine.search("a") == ["a"] for machine in machines) >= 18


def test_spare_time_goes_to_a_likely_gain_that_is_modest():
    machines = [Machine({"a": 1.08}, noise=0.1, seed=seed) for seed in range(40)]
    assert sum(machine.search("a", budget=100) == ["a"] for machine in machines) >= 30


@pytest.mark.parametrize(
    ("ladder", "facts", "seconds"),
    [
        ("a", Facts(), 0.02),
        (WORKERS[:1], Facts(), 0.1),
        ("a", Facts(workers=2), 0.1),
        ("a", Facts(device="cuda"), 0.1),
    ],
)
def test_turns_are_long_only_where_a_queue_must_settle(ladder, facts, seconds):
    machine = Machine(lambda labels, _: 1 + len(labels), facts=facts)
    assert machine.search(ladder)
    assert machine.latest_turn_seconds == seconds


@pytest.mark.parametrize(("noise", "is_named"), [(0.02, False), (0.8, True)])
def test_a_noisy_machine_is_named(noise, is_named):
    machine = Machine({"a": 1}, noise)
    machine.search("a")
    assert ("noisy" in machine.advice) == is_named


def test_a_process_that_was_lucky_is_not_confirmed():
    machine = Machine(lambda labels, number: 1.2 if labels and number == 1 else 1, noise=0.001)
    assert (machine.search("a"), machine.gain) == ([], None)
    assert machine.rows["a"].verdict == "not confirmed"


@pytest.mark.parametrize("noise", [0.1, 0.4])
def test_noise_is_not_adopted_beside_a_real_gain(noise):
    machines = [Machine({"a": 2, "b": 1, "c": 1}, noise, seed=seed) for seed in range(60)]
    assert sum(machine.search("a", "b", "c") != ["a"] for machine in machines) <= 1


def test_a_small_addition_is_adopted_once_it_is_confirmed():
    machine = Machine({"a": 2, "b": 1.05}, noise=0.01)
    assert machine.search("a", "b") == ["a", "b"]
    assert machine.rows["a + b, again"].verdict == "confirmed"


def lucky_processes(gain, seed):
    """Each process keeps a speed of its own, as real ones do."""
    draw = random.Random(seed)
    return lambda labels, _: gain ** len(labels) * draw.lognormvariate(0, 0.007)


@pytest.mark.parametrize(("gain", "fewest", "most"), [(1, 0, 1), (1.035, 50, 60)])
def test_spare_time_tells_a_gain_of_a_few_percent_from_luck(gain, fewest, most):
    machines = [Machine(lucky_processes(gain, n), noise=0.05, seed=n) for n in range(60)]
    assert fewest <= sum(bool(machine.search("a", budget=100)) for machine in machines) <= most
    assert all(machine.now <= 100 for machine in machines)


def test_a_small_gain_is_added_to_what_is_adopted_already():
    machine = Machine({"a": 2, "b": 1.022}, noise=0.02)
    assert machine.search("a", "b") == ["a", "b"]
    assert machine.rows["a + b"].verdict == "within noise"
    assert machine.rows["a + b, 3 more times"].verdict == "adopted"
    first, added = (machine.rows[r].measurement.gain for r in ("a, again", "a + b, 3 more times"))
    assert machine.gain.ratio == pytest.approx(first.ratio * added.ratio)


def test_an_unlucky_first_pair_that_leaves_room_for_a_gain_is_not_the_last():
    def gains(labels, number):
        return {1: 0.99}.get(number, 1.06) ** len(labels)

    machines = [Machine(gains, noise=0.08, seed=seed) for seed in range(30)]
    found = [(each.search("a"), each.rows["a"].measurement.gain) for each in machines]
    unlucky = [adopted for adopted, first in found if first.ratio < 1 and first.high > 1.02]
    assert unlucky.count(["a"]) >= 0.8 * len(unlucky) > 3


def test_one_lucky_pair_among_the_later_ones_is_not_enough():
    def gains(labels, number):
        return {1: 1.022, 2: 1.2}.get(number, 1) if labels else 1

    machine = Machine(gains, noise=0.02)
    assert machine.search("a") == []
    assert machine.rows["a, 8 more times"].verdict == "within noise"


@pytest.mark.parametrize(("second", "verdict"), [(0.7, "slower"), (0.1, "cut short")])
def test_what_fails_its_confirmation_gets_no_further_chance(second, verdict):
    machine = Machine(lambda labels, number: {1: 1.1, 2: second}.get(number, 1.04) ** len(labels))
    assert machine.search("a") == []
    assert machine.rows["a, again"].verdict.startswith(verdict)


def test_a_later_pair_that_is_slower_says_so():
    machine = Machine(lambda labels, number: {1: 1.022}.get(number, 0.8) ** len(labels))
    assert machine.search("a") == []
    assert machine.rows["a, 1 more time"].verdict == "slower"


def test_four_pooled_measurements_that_agree_halve_the_range():
    gain = pooled([Gain(2, 2 / math.exp(0.04), 2 * math.exp(0.04))] * 4)
    assert (gain.ratio, gain.low) == pytest.approx((2, 2 / math.exp(0.02)))


def test_pooled_measurements_that_disagree_have_scipys_interval():
    ratios = [1.2, 1, 1.05, 0.98]
    gain = pooled([Gain(ratio, ratio / 1.001, ratio * 1.001) for ratio in ratios])
    interval = stats.ttest_1samp([math.log(ratio) for ratio in ratios], 0).confidence_interval()
    assert (math.log(gain.low), math.log(gain.high)) == pytest.approx(tuple(interval), abs=1e-4)


def test_a_gain_no_larger_than_that_between_twins_is_noise():
    def gains(labels, number):
        return 1.06 if labels else 1.1 if number == 2 else 1

    assert Machine(gains, noise=0.001).search("a") == []


def test_rare_long_steps_count_against_a_gain():
    machine = Machine({"a": 1.3}, stall=lambda labels, turn: 30 if labels and turn % 8 == 0 else 1)
    assert machine.search("a") == []


def test_two_that_clash_are_not_combined():
    slower = Machine(
        lambda labels, _: {"": 1, "a": 1.5, "b": 1.3, "ab": 0.9}["".join(sorted(labels))]
    )
    assert slower.search("a", "b") == ["a"]
    crashing = Machine({"a": 1.5, "b": 1.3}, crashes=frozenset("ab"))
    assert crashing.search("a", "b") == ["a"]
    assert crashing.rows["a + b"].verdict == "cut short: it crashed"


def test_workers_rise_while_they_help_and_uncover_other_gains():
    def gains(labels, _):
        workers = max((int(label.split()[0]) for label in labels - {"a"}), default=1)
        return 1 / max(1 / workers, 0.2 if "a" in labels else 0.3, 0.25 * (workers < 4))

    machine = Machine(gains)
    assert machine.search(WORKERS, "a") == ["4 workers", "a"]
    assert machine.rows["8 workers"].verdict == "not measurably faster than 4 workers"
    assert "16 workers" not in machine.rows


def test_noise_does_not_stop_the_workers_at_the_first_count_that_helps():
    machines = [Machine({"2 workers": 2, "4 workers": 3}, noise=0.3, seed=n) for n in range(40)]
    found = [machine.search(WORKERS[:2], budget=60) for machine in machines]
    assert found.count(["4 workers"]) >= 32


@pytest.mark.parametrize("name", ["a", "compile"])
def test_a_fast_setting_that_computes_something_else_is_rejected(name):
    machine = Machine({name: 3}, miscomputes=name)
    assert machine.search(name) == []
    assert machine.rows[name].verdict.startswith("rejected: it changes the loss by 100%")


@pytest.mark.parametrize(
    ("facts", "devices", "pays"),
    [
        (Facts(steps=700), 1, True),
        (Facts(steps=500), 1, False),
        (Facts(steps=700), 2, False),
        (Facts(steps=700, is_bound_by_steps=True), 2, True),
        (Facts(steps=math.inf), 1, True),
        (Facts(steps=math.inf, max_seconds=50), 1, False),
        (Facts(steps=None, max_seconds=70), 1, True),
        (Facts(steps=None), 1, False),
    ],
)
def test_compile_is_adopted_only_if_it_pays_back(facts, devices, pays):
    # 30 s of compiling, and 0.05 s saved per step.
    machine = Machine({"compile": 2}, noise=0.001, facts=facts)
    assert machine.search("compile", devices=devices) == ["compile"] * pays
    assert machine.rows["compile"].payback_steps == pytest.approx(600, abs=5)


def test_compile_must_pay_back_over_what_is_adopted_already():
    machine = Machine({"a": 2, "compile": 2}, noise=0.001, facts=Facts(steps=700))
    assert machine.search("compile", "a") == ["a"]
    assert machine.rows["a + compile"].payback_steps == pytest.approx(1200, abs=10)


def test_compiling_again_for_a_new_shape_adds_to_the_payback():
    def stall(labels, turn):
        return 601 if labels and turn == 4 else 1

    machine = Machine({"compile": 2}, noise=0.001, stall=stall)
    assert machine.search("compile") == ["compile"]
    assert machine.rows["compile"].payback_steps == pytest.approx(1200, abs=10)


@pytest.mark.parametrize("allowed", [False, True])
def test_determinism_is_given_up_only_on_request(allowed):
    machine = Machine({"risky": 2})
    risky = [Technique("risky", "risky", {}, gives_up_determinism=True)]
    assert machine.search(risky, allow_nondeterminism=allowed) == ["risky"] * allowed
    assert ("--allow_nondeterminism" in machine.rows["risky"].verdict) != allowed


@pytest.mark.parametrize("budget", [12, 20, 40])
def test_the_budget_ends_the_trials_and_keeps_what_was_found(budget):
    machine = Machine({"a": 2, "b": 1, "c": 1, "d": 1, "compile": 2})
    assert machine.search("a", "b", "c", "d", "compile", budget=budget) == ["a"]
    assert machine.now <= budget
    assert "larger budget" in machine.advice
    assert machine.rows["a + compile"].verdict == "cut short: the time budget ran out"
