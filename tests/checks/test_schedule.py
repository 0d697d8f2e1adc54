"""Probes come at the start, then ever more rarely, and once more near the end."""

from itertools import pairwise

from lit_guide.callbacks._guard.schedule import Schedule


def probed_steps(epochs, steps_per_epoch, max_steps=-1):
    schedule, probed = Schedule(), []
    for step in range(epochs * steps_per_epoch):
        if step % steps_per_epoch == 0:
            schedule.start_epoch(is_last=max_steps < 0 and step // steps_per_epoch == epochs - 1)
        if schedule.is_probed:
            probed.append(step)
        schedule.finish_step(steps_left=max_steps - step - 1)
    return probed


def test_a_short_run_is_probed_in_every_epoch_on_steps_in_a_row():
    probed = probed_steps(3, 8)
    assert all({step, step + 1} <= set(probed) for step in (0, 2, 8, 16))
    assert len(probed) < 12


def test_a_long_run_is_probed_rarely_and_to_its_end():
    probed = probed_steps(1, 50_000, max_steps=50_000)
    assert len(probed) < 150
    assert max(later - step for step, later in pairwise(probed)) <= 1001
    assert probed[-2:] == [49_998, 49_999]


def test_a_mistake_that_lasts_is_probed_before_the_run_is_twice_as_long():
    for steps_per_epoch in (8, 50, 200, 5000):
        probed = probed_steps(5000 // steps_per_epoch, steps_per_epoch, max_steps=10**9)
        assert all(later <= 2 * step + 2 for step, later in pairwise(probed))


def test_every_long_epoch_is_probed_at_its_start_or_just_before():
    probed = set(probed_steps(40, 200))
    assert all(probed & set(range(start - 128, start + 1)) for start in range(0, 8000, 200))


def test_short_epochs_are_not_all_probed_but_the_last_is():
    probed = probed_steps(500, 8)
    assert len(probed) < 0.05 * 4000
    assert 499 * 8 in probed
