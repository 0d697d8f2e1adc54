import pytest

from tests.checks.jobs import assert_sound
from tests.checks.results.two_ranks import UNSYNCED, UnsyncedLoss


@pytest.mark.slow
@pytest.mark.parametrize("job", UNSYNCED)
def test_only_a_monitor_that_differs_by_rank_is_named(job, found_on_two_ranks):
    found = found_on_two_ranks(job, faulty=True)
    assert [where for rule, where in found if rule == "unsynced-monitor"] == [UNSYNCED[job]]
    assert found_on_two_ranks(job, faulty=False) == []


@pytest.mark.filterwarnings("ignore:Checkpoint directory")
def test_one_process_needs_no_sync():
    assert_sound(lambda: UnsyncedLoss(faulty=True))
