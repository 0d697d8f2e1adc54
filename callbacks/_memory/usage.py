"""What the process, its loader workers and its device hold at a moment, and at most."""

import mmap
import multiprocessing
import os
import sys
import time
from contextlib import suppress
from typing import NamedTuple

import psutil
import torch

# Reading a worker's own pages takes milliseconds, so it gets this much time and no more.
_FREE_SECONDS = 0.05
_SHARE_OF_TIME = 0.002
_MOST_SAMPLES = 1024


class Sample(NamedTuple):
    """Bytes by key, after so many training batches."""

    batches: int
    phase: str
    sizes: dict[str, int]


def resident_bytes(*, with_mapped_files: bool = True) -> int:
    """What this process has in memory. Only Linux can leave out the pages of mapped files."""
    if sys.platform != "linux":
        return psutil.Process().memory_info().rss
    # psutil reads the same file, and takes five times as long.
    file = os.open("/proc/self/statm", os.O_RDONLY)
    try:
        _, resident, mapped, *_ = os.read(file, 256).split()
    finally:
        os.close(file)
    return (int(resident) - (0 if with_mapped_files else int(mapped))) * mmap.PAGESIZE


def allocated_bytes(device: torch.device) -> int | None:
    """What tensors hold on an accelerator."""
    if device.type == "cuda":
        return torch.cuda.memory_allocated(device)
    return torch.mps.current_allocated_memory() if device.type == "mps" else None


def device_sizes(device: torch.device) -> dict[str, int]:
    allocated = allocated_bytes(device)
    sizes = {} if allocated is None else {"allocated": allocated}
    if device.type == "cuda":
        sizes["reserved"] = torch.cuda.memory_reserved(device)
        sizes["peak"] = torch.cuda.max_memory_allocated(device)
    return sizes


def _most_resident_bytes() -> int:
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    most = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return most if sys.platform == "darwin" else most * 1024


class Usage:
    """One Trainer call's samples, and the peaks of each of its phases.

    The system and CUDA each keep a high-water mark. When it rises, that is the running phase's
    exact peak. The marks are never reset, since the user may be reading them too, so a phase that
    stays below an earlier one is known only from samples.

    Attributes:
        history: Samples over the whole call. Their number is bounded.
        peaks: By phase, the most bytes of "process", workers included, and of "allocated".
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.history: list[Sample] = []
        self.peaks: dict[str, dict[str, int]] = {}
        self.most_workers = self.most_worker_bytes = 0
        self._phase = ""
        self._marks: dict[str, int] = {}
        self._worker_bytes = self._bytes_per_worker = 0
        self._started, self._seconds_on_workers = time.perf_counter(), 0.0
        self.first = self.latest = self._read()

    def enter(self, phase: str) -> None:
        self._read_marks()
        self._phase = phase
        self.peaks.setdefault(phase, {})
        if phase == "training":
            # It is listed first, though the sanity check ran before it.
            self.peaks = {phase: {}} | self.peaks

    def glance(self) -> None:
        """A quick look for the sake of the peaks, from inside a batch."""
        allocated = allocated_bytes(self.device)
        if allocated is None:
            self._reach("process", resident_bytes() + self._worker_bytes)
        else:
            self._reach("allocated", allocated)

    def sample(self, batches: int) -> dict[str, int]:
        self.latest = self._read()
        self._read_marks()
        for key in self.latest.keys() & {"process", "allocated"}:
            self._reach(key, self.latest[key])
        self.history.append(Sample(batches, self._phase, self.latest))
        if len(self.history) > _MOST_SAMPLES:
            self._thin()
        return self.latest

    def _read(self) -> dict[str, int]:
        self._read_workers()
        sizes = {"process": resident_bytes() + self._worker_bytes}
        if self._worker_bytes:
            sizes["workers"] = self._worker_bytes
        return sizes | device_sizes(self.device)

    def _read_workers(self) -> None:
        # Other ranks are children of rank 0 too, but only a loader's workers are daemons.
        workers = [child for child in multiprocessing.active_children() if child.daemon]
        now = time.perf_counter()
        allowed = _FREE_SECONDS + _SHARE_OF_TIME * (now - self._started)
        if workers and self._seconds_on_workers <= allowed:
            own = []
            for worker in workers:
                # Resident memory would count again all that a fork shares with its parent.
                with suppress(psutil.Error):
                    own.append(psutil.Process(worker.pid).memory_full_info().uss)
            self._bytes_per_worker = sum(own) // len(own) if own else self._bytes_per_worker
            self._seconds_on_workers += time.perf_counter() - now
        self._worker_bytes = len(workers) * self._bytes_per_worker
        if self._worker_bytes > self.most_worker_bytes:
            self.most_workers, self.most_worker_bytes = len(workers), self._worker_bytes

    def _read_marks(self) -> None:
        marks = {"process": _most_resident_bytes()}
        if self.device.type == "cuda":
            marks["allocated"] = torch.cuda.max_memory_allocated(self.device)
        for key, mark in marks.items():
            if mark != self._marks.get(key, mark):
                self._reach(key, mark + self._worker_bytes * (key == "process"))
        self._marks = marks

    def _reach(self, key: str, size: int) -> None:
        if self._phase:
            peaks = self.peaks[self._phase]
            peaks[key] = max(peaks.get(key, 0), size)

    def _thin(self) -> None:
        """Keeps each phase's highest sample in equal stretches of the run."""
        stretch = self.history[-1].batches // (_MOST_SAMPLES // 4) + 1
        rising = sorted(self.history, key=lambda sample: sample.sizes["process"])
        kept = {(sample.batches // stretch, sample.phase): sample for sample in rising}
        self.history = sorted(kept.values(), key=lambda sample: sample.batches)
