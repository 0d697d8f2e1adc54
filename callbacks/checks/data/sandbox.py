"""Running the user's code in short-lived forks that can change nothing outside themselves."""

import ctypes
import faulthandler
import gc
import os
import pickle
import select
import signal
import sys
import time
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import torch

if sys.platform == "linux":
    import resource

_WRITES = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_READING_EVENTS = ("open", "os.listdir", "os.scandir", "os.walk")
_OUTSIDE = ("os.", "shutil.", "socket.", "subprocess.", "sqlite3.", "tempfile.", "fcntl.")
_MOST_GIGABYTES = 8


def can_fork() -> bool:
    """A fork takes time in proportion to the memory in use."""
    if sys.platform != "linux":
        return False
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss < _MOST_GIGABYTES * 2**20


def uses_infiniband() -> bool:
    """After a fork, memory that a network card writes to may no longer be the parent's."""
    return b" /dev/infiniband/" in _memory_maps()


def run_in_forks(jobs: Sequence[Callable[[], Any]], seconds: float) -> list[Any]:
    """Returns each job's result, or nothing if one fails, is late or reaches outside."""
    deadline = time.monotonic() + seconds
    # Unpickling what a job left unfinished can raise nearly anything.
    with suppress(Exception), ExitStack() as cleanup:
        pipes = [_start(job, seconds, cleanup) for job in jobs]
        return [pickle.loads(_receive(pipe, deadline)) for pipe in pipes]
    return []


def _start(job: Callable[[], Any], seconds: float, cleanup: ExitStack) -> int:
    # Unlike multiprocessing, a bare fork works in a daemonic process and runs no exit handlers.
    reading_end, writing_end = os.pipe()
    cleanup.callback(os.close, reading_end)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            if not (pid := os.fork()):
                _serve(job, seconds, writing_end)
    finally:
        os.close(writing_end)
    cleanup.callback(_end, pid)
    return reading_end


def _receive(pipe: int, deadline: float) -> bytes:
    poll, chunks = select.poll(), []
    poll.register(pipe, select.POLLIN)
    while poll.poll(max(deadline - time.monotonic(), 0) * 1000):
        chunks.append(os.read(pipe, 2**20))
        if not chunks[-1]:
            break
    return b"".join(chunks)


def _end(pid: int) -> None:
    with suppress(OSError):
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)


def _serve(job: Callable[[], Any], seconds: float, pipe: int) -> NoReturn:
    try:
        # It ends by itself even if the parent is killed first.
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.setitimer(signal.ITIMER_REAL, seconds)
        with open(pipe, "wb") as file:
            _seal(pipe)
            pickle.dump(job(), file)
    finally:
        os._exit(0)


def _seal(pipe: int) -> None:
    # The parent's garbage may have finalizers, and its thread pool isn't there.
    gc.disable()
    torch.set_num_threads(1)
    # Inherited files share their position with the parent, and sockets their stream.
    nowhere = os.open(os.devnull, os.O_RDWR)
    for descriptor in set(map(int, os.listdir("/proc/self/fd"))) - {pipe}:
        os.dup2(nowhere, descriptor)
    # A write to shared memory or to a mapped file ends the process, quietly.
    faulthandler.disable()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    libc = ctypes.CDLL(None)
    libc.signal(signal.SIGSEGV, libc._exit)
    for line in _memory_maps().splitlines():
        span, mode, _ = line.split(b" ", 2)
        if mode == b"rw-s":
            start, end = (int(address, 16) for address in span.split(b"-"))
            if libc.mprotect(ctypes.c_void_p(start), ctypes.c_size_t(end - start), 1):
                os._exit(0)
    sys.dont_write_bytecode = True
    # Compiled code opens files unannounced, so only announced reads get a descriptor.
    _limit_descriptors(0)
    sys.addaudithook(_allow_only_reading)
    # NumPy reads from an open file through a copy of its descriptor.
    os.dup = partial(_duplicate, os.dup)


def _memory_maps() -> bytes:
    return Path("/proc/self/maps").read_bytes()


def _duplicate(dup: Callable[[int], int], descriptor: int) -> int:
    _limit_descriptors(None)
    try:
        return dup(descriptor)
    finally:
        _limit_descriptors(0)


def _allow_only_reading(event: str, arguments: tuple[Any, ...]) -> None:
    if event in _READING_EVENTS and not (event == "open" and arguments[2] & _WRITES):
        profile = sys.getprofile()

        def shut_again(*_: Any) -> None:
            _limit_descriptors(0)
            sys.setprofile(profile)

        # The next call or return comes once the file is open.
        sys.setprofile(shut_again)
        _limit_descriptors(None)
    elif event == "open" or (event.startswith(_OUTSIDE) and event != "os.putenv"):
        os._exit(0)


def _limit_descriptors(limit: int | None) -> None:
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard if limit is None else limit, hard))
