"""Reading a few samples in forked workers of the guard's own, to see what is drawn for them.

A batch doesn't show which noise went into it. Whatever the reads change ends with the workers.
"""

import pickle
import random
import sys
import warnings
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from lit_guide.callbacks.checks.data.fingerprints import Leaf, leaves_of
from lit_guide.callbacks.checks.data.holdings import GENERATORS, Holdings, holdings_of
from lit_guide.callbacks.checks.data.structure import is_stream, length, name_of

TORCH, NUMPY, PYTHON = "torch's global generator", "NumPy's global generator", "Python's `random`"
GLOBALS = {TORCH: torch.default_generator, NUMPY: np.random, PYTHON: random}
_SAMPLES = 6
_TIMEOUT_SECONDS = 5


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


def rehearse(loader: Any, holdings: Holdings, seed: int) -> list[Rehearsal]:
    """Returns one rehearsal for each of up to two workers, or none where it isn't safe."""
    if sys.platform != "linux" or is_stream(loader) or holdings.is_shared:
        return []
    # lit-guide's own loaders seed every sample by its epoch and index.
    if type(loader).__module__.startswith("lit_guide.") or (length(loader.dataset) or 0) < 2:
        return []
    workers = 2 if loader.num_workers > 1 else 1
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            # The batches are empty, and collating them does the reading.
            side = DataLoader(
                loader.dataset,
                batch_sampler=[[]] * workers,
                collate_fn=partial(_read_twice, loader),
                num_workers=workers,
                worker_init_fn=loader.worker_init_fn if loader.num_workers else None,
                generator=torch.Generator().manual_seed(seed),
                multiprocessing_context="fork",
                timeout=_TIMEOUT_SECONDS,
            )
            return [pickle.loads(result) for result in side]
    except Exception:
        # The dataset may need other keys than integers, or a device that a fork can't use.
        return []


def _read_twice(loader: Any, empty_batch: Any) -> bytes:
    size = len(loader.dataset)
    indices = range(0, size, max(size // _SAMPLES, 1))[:_SAMPLES]
    seeded: dict[str, int] = {}
    torch.manual_seed = _noting(torch.manual_seed, TORCH, seeded)
    np.random.seed = _noting(np.random.seed, NUMPY, seeded)
    random.seed = _noting(random.seed, PYTHON, seeded)
    first, second = ([_read(loader, index, seeded) for index in indices] for _ in range(2))
    return pickle.dumps(Rehearsal(first, second))


def _noting(seed: Callable[..., Any], name: str, seeded: dict[str, int]) -> Any:
    def seed_and_note(*args: Any, **kwargs: Any) -> Any:
        result = seed(*args, **kwargs)
        seeded[name] = state_of(GLOBALS[name])
        return result

    return seed_and_note


def _read(loader: Any, index: int, seeded: dict[str, int]) -> Read:
    held = {**GLOBALS, **holdings_of(loader).generators}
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
    try:
        sample = loader.dataset[index]
        batch = loader.collate_fn(sample if loader.batch_sampler is None else [sample])
    finally:
        sys.setprofile(None)
    used = {**held, **holdings_of(loader).generators, **made}
    after = {name: state_of(generator) for name, generator in used.items()}
    draws = {
        name: seeded.get(name, state)
        for name, state in after.items()
        if state != seeded.get(name, before.get(name, 0))
    }
    return Read(draws, leaves_of(batch))
