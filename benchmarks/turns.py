"""Times jobs that take turns step by step, so that a drifting machine slows them alike.

A job is a function of a `Turns`. It gives that to its Trainer as the first callback, or calls
`turns.start_step(epoch)` in a loop of its own. Each job runs in a fork, so this needs Linux.
"""

import ctypes
import gc
import math
import multiprocessing
import os
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection

import lightning.pytorch as pl
import torch

Clock = Callable[[], float]


class Ring:
    """Lets one process run at a time, in order, and passes over those that have finished."""

    def __init__(self, size: int) -> None:
        context = multiprocessing.get_context("fork")
        self.signals = [context.Semaphore(int(seat == 0)) for seat in range(size)]
        self.has_left = context.RawArray(ctypes.c_bool, size)

    def pass_on(self, seat: int) -> None:
        size = len(self.signals)
        order = ((seat + offset) % size for offset in range(1, size + 1))
        self.signals[next((other for other in order if not self.has_left[other]), seat)].release()


class Turns(pl.Callback):
    """Hands the machine to the next job before each step, and times this job's own turns."""

    def __init__(self, ring: Ring, seat: int, clock: Clock) -> None:
        self.ring, self.seat, self.clock = ring, seat, clock
        self.seconds_by_epoch: dict[int, float] = defaultdict(float)
        self.epoch = 0

    def on_train_batch_start(self, trainer: pl.Trainer, *_: object) -> None:
        self.start_step(trainer.current_epoch)

    def start_step(self, epoch: int) -> None:
        if epoch and not self.epoch:
            # What set-up allocated makes one full collection due, which takes as long as ten
            # steps. Left alone, it falls into the timed steps of some jobs and not of others.
            gc.collect()
        self._give()
        self.epoch = epoch
        self._take()

    def run(self, job: Callable[["Turns"], object], results: Connection) -> None:
        self._take()
        try:
            job(self)
        finally:
            self.ring.has_left[self.seat] = True
            self._give()
        results.send(dict(self.seconds_by_epoch))

    def _take(self) -> None:
        self.ring.signals[self.seat].acquire()
        self.started = self.clock()

    def _give(self) -> None:
        self.seconds_by_epoch[self.epoch] += self.clock() - self.started
        self.ring.pass_on(self.seat)


def take_turns(
    jobs: Sequence[Callable[[Turns], object]], clock: Clock = time.process_time
) -> list[dict[int, float]]:
    """Returns each job's seconds by epoch. Epoch 0 includes the job's set-up.

    Call it before this process has trained anything, since it can't safely fork afterwards. Don't
    use it for jobs with loader workers, which would fetch ahead while the others have their turns.
    """
    context = multiprocessing.get_context("fork")
    ring = Ring(len(jobs))
    running = []
    for seat, job in enumerate(jobs):
        receiver, sender = context.Pipe(duplex=False)
        process = context.Process(target=Turns(ring, seat, clock).run, args=(job, sender))
        process.start()
        sender.close()
        running.append((process, receiver))
    try:
        return [receiver.recv() for _, receiver in running]
    except EOFError:
        raise SystemExit("A job failed.") from None
    finally:
        for process, _ in running:
            process.kill()
            process.join()


def take_rounds(
    jobs: Sequence[Callable[[Turns], object]], rounds: int, clock: Clock = time.process_time
) -> list[list[dict[int, float]]]:
    """Repeats `take_turns` with new processes in other seats. Returns each job's rounds.

    Twin processes can differ by 1% for as long as they live, which no number of steps evens out.
    """
    by_job: list[list[dict[int, float]]] = [[] for _ in jobs]
    for number in range(rounds):
        seated = [(seat + number) % len(jobs) for seat in range(len(jobs))]
        # Every other round runs backwards, so that a job doesn't always follow the same one.
        seated = seated[::-1] if number % 2 else seated
        results = take_turns([jobs[index] for index in seated], clock)
        for index, seconds in zip(seated, results, strict=True):
            by_job[index].append(seconds)
    return by_job


def mean_and_error(values: Sequence[float]) -> tuple[float, float]:
    """The mean and its standard error."""
    spread = statistics.stdev(values) if len(values) > 1 else math.nan
    return statistics.fmean(values), spread / math.sqrt(len(values))


def later_step_ms(seconds_by_epoch: dict[int, float], steps_per_epoch: int) -> float:
    """A step's mean time after the first epoch, with its share of validation and epoch ends."""
    later = [seconds for epoch, seconds in seconds_by_epoch.items() if epoch]
    return 1e3 * sum(later) / (len(later) * steps_per_epoch)


def steady_the_machine() -> None:
    """Keeps this process and its forks on one core, with one thread and a steady allocator."""
    torch.set_num_threads(1)
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    # glibc tunes these by what a process has freed so far, which made twin jobs differ by 10%.
    trim_threshold, mmap_threshold = -1, -3
    ctypes.CDLL(None).mallopt(trim_threshold, 2**30)
    ctypes.CDLL(None).mallopt(mmap_threshold, 2**25)
