"""Reading samples in a fork can neither hold up a run nor change it."""

import multiprocessing
import os
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch

from lit_guide.callbacks.checks.data import rehearsal, sandbox
from lit_guide.callbacks.checks.data.ingredients import Ingredients
from tests.checks.data.loading import Noisy, loader

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks")


def doing(action, **options):
    class Acts(Noisy):
        def noise(self, index):
            action()
            return super().noise(index)

    return loader(Acts(), **options)


def rehearse(data):
    return rehearsal.rehearse(data, Ingredients(), seed=0)


def test_files_can_be_read():
    np.save("sample.npy", np.ones(3))
    found = rehearse(doing(lambda: np.load("sample.npy"), num_workers=2))
    assert [one.generators for one in found] == [[rehearsal.TORCH]] * 2


@pytest.mark.parametrize(
    "action",
    [
        lambda: Path("kept").write_text("changed"),
        lambda: os.remove("kept"),
        lambda: os.mkdir("cache"),
        lambda: torch.save(torch.ones(1), "cache.pt"),
        lambda: (Path("kept").read_text(), torch.save(torch.ones(1), "cache.pt")),
    ],
    ids=["write", "remove", "folder", "compiled write", "compiled write after a read"],
)
def test_files_stay_as_they_were(action):
    Path("kept").write_text("kept")
    assert rehearse(doing(action)) == []
    assert {path.name: path.read_text() for path in Path().iterdir()} == {"kept": "kept"}


def test_shared_memory_and_mapped_files_stay_as_they_were():
    cache, mapped = torch.zeros(2, 2).share_memory_(), np.memmap("mapped", mode="w+", shape=2)
    assert rehearse(doing(lambda: cache.add_(1))) == rehearse(doing(lambda: mapped.fill(1))) == []
    assert not cache.any()
    assert not mapped.any()


def test_an_open_file_keeps_its_position_and_nothing_is_printed(capfd):
    Path("rows").write_text("abc")
    with open("rows", "rb", buffering=0) as file:
        rehearse(doing(lambda: (file.read(1), os.write(1, b"read"))))
        assert file.read() == b"abc"
    assert capfd.readouterr() == ("", "")


def test_a_read_that_never_ends_is_given_up_for_good(monkeypatch):
    monkeypatch.setattr(rehearsal, "_MOST_SECONDS", 0.1)
    data = doing(threading.Event().wait)
    assert rehearse(data) == []
    monkeypatch.delattr(rehearsal, "run_in_forks")
    assert rehearse(data) == []


def test_a_daemonic_process_can_rehearse(monkeypatch):
    monkeypatch.setattr(multiprocessing.current_process(), "daemon", True)
    assert rehearse(loader(Noisy()))


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [
        (sandbox, "_memory_maps", b"7f00-7f01 -w-s 00000000 00:05 642    /dev/infiniband/uverbs0"),
        (threading, "active_count", 99),
    ],
    ids=["InfiniBand", "threads"],
)
def test_a_busy_process_is_forked_only_if_its_loader_forks_too(monkeypatch, owner, name, value):
    monkeypatch.setattr(owner, name, lambda: value)
    assert not rehearsal._may_fork(loader(Noisy()))
    assert not rehearsal._may_fork(loader(Noisy(), num_workers=1, multiprocessing_context="spawn"))
    assert rehearsal._may_fork(loader(Noisy(), num_workers=1))
