"""A job's background threads neither break a check nor lose their work."""

import itertools
import queue
import sys
import threading
from collections import deque

import pytest

from lit_guide.callbacks._guard.reach import Reach
from lit_guide.callbacks._guard.side_pass import side_pass
from tests.checks.jobs import Job, findings_of


class Prefetcher:
    """Fills and empties its containers as fast as it can."""

    def __init__(self):
        self.waiting, self.by_index, self.rows = deque(), {}, []
        self.stop = threading.Event()
        self.thread = threading.Thread(target=self.churn)

    def churn(self):
        for index in itertools.takewhile(lambda _: not self.stop.is_set(), itertools.count()):
            self.waiting.append([index])
            self.rows.append([index])
            self.by_index[index] = [index]
            if index % 400 == 0:
                for container in (self.waiting, self.by_index, self.rows):
                    container.clear()


@pytest.fixture
def prefetcher():
    helper, interval = Prefetcher(), sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    helper.thread.start()
    yield helper
    helper.stop.set()
    helper.thread.join()
    sys.setswitchinterval(interval)


@pytest.mark.slow
def test_containers_that_a_thread_changes_break_no_check(prefetcher):
    def build():
        job = Job()
        job.prefetcher = prefetcher
        return job

    for _ in range(3):
        assert findings_of(build) == []


def test_a_side_pass_leaves_another_threads_work_done():
    job = Job()
    job.to_write, job.prefetcher, job.own = queue.Queue(), Prefetcher(), []
    job.to_write.put("a picture")

    def work():
        job.prefetcher.rows.append(job.to_write.get())

    with side_pass(job, Reach([job.net], job)):
        worker = threading.Thread(target=work)
        worker.start()
        worker.join()
        job.own.append("from the pass")
    assert job.to_write.empty()
    assert job.prefetcher.rows == ["a picture"]
    assert job.own == []
