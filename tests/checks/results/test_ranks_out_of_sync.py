import lightning.pytorch as pl
import pytest

from lit_guide.callbacks import Guard
from tests.checks.jobs import Job, run_job
from tests.checks.results.two_ranks import APART

RULE = "ranks-out-of-sync"


@pytest.mark.slow
@pytest.mark.parametrize("job", APART)
def test_only_parameters_that_differ_by_rank_are_named(job, found_on_two_ranks):
    found = found_on_two_ranks(job, faulty=True)
    assert [where for rule, where in found if rule == RULE] == [APART[job]]
    assert RULE not in dict(found_on_two_ranks(job, faulty=False))


@pytest.mark.on_cpu
def test_a_sharded_strategy_is_left_unchecked(capsys):
    class FSDPStrategy(pl.strategies.SingleDeviceStrategy):
        """The real one needs a GPU."""

    guard = Guard(select=[RULE])
    run_job(Job, guard, strategy=FSDPStrategy(), max_epochs=1)
    assert not guard.findings
    assert f"shards the model: {RULE}" in "".join(capsys.readouterr())
