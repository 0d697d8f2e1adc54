"""Reading a few samples in forked workers of the guard's own, to see what is drawn for them.

A batch doesn't show which noise went into it. Whatever the reads change ends with the workers.
"""

import pickle
import random
import sys
import threading
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import FrameType
from typing import Any
from weakref import WeakSet

import numpy as np
import torch

from lit_guide.callbacks._support import internals
from lit_guide.callbacks.checks.data.fingerprints import Leaf, leaves_of
from lit_guide.callbacks.checks.data.ingredients import GENERATORS, Ingredients, ingredients_of
from lit_guide.callbacks.checks.data.sandbox import can_fork, run_in_forks, uses_infiniband
from lit_guide.callbacks.checks.data.structure import is_stream, length, name_of

TORCH, NUMPY, PYTHON = "torch's global generator", "NumPy's global generator", "Python's `random`"
GLOBALS = {TORCH: torch.default_generator, NUMPY: np.random, PYTHON: random}
_SAMPLES = 6
_MOST_SECONDS = 0.6
_MOST_THREADS = 16
# Loaders that were too slow or reached outside the fork aren't waited for again.
_GIVEN_UP: WeakSet[Any] = WeakSet()


@dataclass(frozen=True)
class Read:
    """One sample, and a number for each generator drawn from that is equal for equal draws."""

    draws: dict[str, int]
    leaves: dict[str, Leaf]


@dataclass(frozen=True)
class Rehearsal:
    """One worker's two readings of the same samples."""

    first: list[Read]
    second: list[Read]

    @property
    def generators(self) -> list[str]:
        """Those that both readings drew from, unlike one that only filled a cache."""
        again = {name for read in self.second for name in read.draws}
        return sorted(again.intersection(name for read in self.first for name in read.draws))

    def draws(self, name: str) -> tuple[int | None, ...]:
        return tuple(read.draws.get(name) for read in self.first)

    def is_reseeded(self, name: str) -> bool:
        """Whether a sample gets the same draws whenever it is read."""
        return self.draws(name) == tuple(read.draws.get(name) for read in self.second)


def state_of(generator: Any) -> int:
    if isinstance(generator, torch.Generator):
        return zlib.crc32(generator.get_state().numpy().tobytes())
    if isinstance(generator, np.random.Generator):
        return zlib.crc32(pickle.dumps(generator.bit_generator.state))
    if isinstance(generator, random.SystemRandom):
        return 0
    if generator is random or isinstance(generator, random.Random):
        return hash(generator.getstate()[1])
    state = generator.get_state(legacy=False)["state"]
    return zlib.crc32(state["key"], state["pos"]) if "pos" in state else hash(str(state))


def rehearse(loader: Any, ingredients: Ingredients, seed: int) -> list[Rehearsal]:
    """Returns one rehearsal for each of up to two workers, or none where it isn't safe."""
    if is_stream(loader) or ingredients.is_shared or loader in _GIVEN_UP or not _may_fork(loader):
        return []
    # lit-guide's own loaders seed every sample by its epoch and index.
    if type(loader).__module__.startswith("lit_guide.") or (length(loader.dataset) or 0) < 2:
        return []
    workers = range(2 if loader.num_workers > 1 else 1)
    jobs = [partial(_read_twice, loader, worker, seed % 2**62 + worker) for worker in workers]
    if not (rehearsals := run_in_forks(jobs, _MOST_SECONDS)):
        _GIVEN_UP.add(loader)
    return rehearsals


def _may_fork(loader: Any) -> bool:
    """A loader with forked workers shows that forking does this process no harm."""
    if loader.num_workers:
        context = loader.multiprocessing_context
        return can_fork() and (context is None or context.get_start_method() == "fork")
    return can_fork() and threading.active_count() <= _MOST_THREADS and not uses_infiniband()


def _read_twice(loader: Any, worker: int, seed: int) -> Rehearsal:
    torch.default_generator.manual_seed(seed)
    np.random.seed(seed % 2**32)
    random.seed(seed)
    workers = loader.num_workers
    info = {"id": worker, "num_workers": workers, "seed": seed, "dataset": loader.dataset}
    pose = partial(internals.pose_as_worker, **(info if workers else {}))
    pose()
    if workers and loader.worker_init_fn:
        loader.worker_init_fn(worker)
    size = len(loader.dataset)
    indices = range(0, size, max(size // _SAMPLES, 1))[:_SAMPLES]
    seeded: dict[str, int] = {}
    torch.manual_seed = _noting(torch.manual_seed, TORCH, seeded)
    np.random.seed = _noting(np.random.seed, NUMPY, seeded)
    random.seed = _noting(random.seed, PYTHON, seeded)
    first, second = ([_read(loader, index, seeded, pose) for index in indices] for _ in range(2))
    return Rehearsal(first, second)


def _noting(seed: Callable[..., Any], name: str, seeded: dict[str, int]) -> Any:
    def seed_and_note(*args: Any, **kwargs: Any) -> Any:
        result = seed(*args, **kwargs)
        seeded[name] = state_of(GLOBALS[name])
        return result

    return seed_and_note


def _read(loader: Any, index: int, seeded: dict[str, int], pose: Callable[[], None]) -> Read:
    held = {**GLOBALS, **ingredients_of(loader).generators}
    before = {name: state_of(generator) for name, generator in held.items()}
    known = {id(generator) for generator in held.values()}
    made: dict[str, Any] = {}

    def note_new_generators(frame: FrameType, event: str, result: Any) -> None:
        if event == "return":
            for name, value in frame.f_locals.items():
                if name != "self" and isinstance(value, GENERATORS) and id(value) not in known:
                    made[f"`{name}` in {name_of(loader)}'s {frame.f_code.co_name}"] = value

    seeded.clear()
    sys.setprofile(note_new_generators)
    pose()
    sample = loader.dataset[index]
    # In a worker, torch would collate into a new file of shared memory.
    internals.pose_as_worker()
    batch = loader.collate_fn(sample if loader.batch_sampler is None else [sample])
    sys.setprofile(None)
    used = {**held, **ingredients_of(loader).generators, **made}
    after = {name: state_of(generator) for name, generator in used.items()}
    draws = {
        name: seeded.get(name, state)
        for name, state in after.items()
        if state != seeded.get(name, before.get(name, 0))
    }
    return Read(draws, leaves_of(batch))
