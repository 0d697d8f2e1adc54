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


def test_short_epochs_are_not_all_probed_but_the_last_is():
    probed = probed_steps(500, 8)
    assert len(probed) < 0.05 * 4000
    assert 499 * 8 in probed
