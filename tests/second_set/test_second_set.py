"""Each faulty job of the second set is named, and each sound one runs as it would unguarded."""

import json
from pathlib import Path

import pytest

from tests.helpers import run_python
from tests.second_set.scoring import jobs_in, problems_of

NOT_JOBS = {"__init__", "models", "pipelines", "scoring", "test_second_set", "ranks"}
FILES = sorted({path.stem for path in Path(__file__).parent.glob("*.py")} - NOT_JOBS)
# On a GPU, their mistakes end the run with an error from torch.
ON_CPU = {
    "LateStageInPlainDict",
    "LayersInPlainList",
    "PlainClassWeights",
    "PlainPositionTable",
    "StatisticsInDict",
    "UnfrozenButStillInEval",
}

# The jobs make mistakes on purpose, and Lightning and torch warn of a few.
pytestmark = pytest.mark.filterwarnings("ignore", "error:The check .* failed")


def case(job):
    marks = pytest.mark.on_cpu if job.__name__ in ON_CPU else ()
    return pytest.param(job, id=job.__name__, marks=marks)


@pytest.mark.parametrize("job", [case(job) for job in jobs_in(*FILES)])
def test_in_one_process(job):
    assert problems_of(job) == []


@pytest.mark.slow
def test_on_two_ranks():
    done = run_python("-m", "tests.second_set.scoring", "ranks")
    assert done.returncode == 0, done.stderr
    report = json.loads(Path("report.json").read_text())
    assert report == {job.__name__: [] for job in jobs_in("ranks")}
