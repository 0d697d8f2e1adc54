import json

import pytest

from tests.checks.results import two_ranks
from tests.helpers import run_python


@pytest.fixture(scope="session")
def found_on_two_ranks(tmp_path_factory):
    """Gives a job's warnings, each as [rule, where]. One process start serves all the jobs."""
    folder = tmp_path_factory.mktemp("two_ranks")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        done = run_python(two_ranks.__file__)
    assert done.returncode == 0, done.stderr
    return lambda job, faulty: json.loads((folder / f"{job.__name__}-{faulty}.json").read_text())
