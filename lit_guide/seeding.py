"""Where a run's seed comes from, and the seeds derived from it. Nothing here is public."""

import hashlib
import os
import random
import secrets
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from lit_guide.callbacks._support.errors import InputError, check_integer

__all__: list[str] = []

# A flag each for torch, NumPy and `random`.
ALL_GENERATORS = (True, True, True)
_LARGEST_SEED = 2**32 - 1
_THREE_SEEDS = struct.Struct("<3I")
_drawn_here: set[int] = set()


@dataclass(frozen=True)
class Seed:
    """A seed, and who chose it."""

    value: int
    source: str


def check_seed(name: str, seed: int | None, optional: bool = True) -> None:
    if seed is not None or not optional:
        check_integer(name, seed, minimum=0, maximum=_LARGEST_SEED)


def seed_in_force() -> Seed | None:
    """The seed that the user gave Lightning, or else torch."""
    text = os.environ.get("PL_GLOBAL_SEED")
    if text is not None:
        if not text.isdecimal():
            raise InputError(f"PL_GLOBAL_SEED={text!r} is not a seed. Set it to a whole number.")
        return Seed(int(text), "seed_everything")
    # Left alone, torch starts from 64 random bits, so a small seed is one that someone chose.
    initial = torch.initial_seed()
    if initial <= _LARGEST_SEED and initial not in _drawn_here:
        return Seed(initial, "torch.manual_seed")
    return None


def draw_seed() -> int:
    seed = secrets.randbits(32)
    _drawn_here.add(seed)
    return seed


def seed_generators(seed: int) -> None:
    """Seeds what `seed_everything` seeds, without changing the seed that Lightning holds."""
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def derive(*key: int | str) -> tuple[int, ...]:
    """Three unrelated 32-bit seeds, which depend on the key alone."""
    return _THREE_SEEDS.unpack(_hash_of(key).digest())


def derive_each(key: Sequence[int | str], indices: Sequence[int]) -> list[tuple[int, ...]]:
    """`derive(*key, index)` for each index, in under half the time."""
    start, seeds = _hash_of((*key, "")), []
    for index in indices:
        whole = start.copy()
        whole.update(str(index).encode())
        seeds.append(_THREE_SEEDS.unpack(whole.digest()))
    return seeds


def _hash_of(key: Sequence[int | str]) -> "hashlib.blake2b":
    return hashlib.blake2b("/".join(map(str, key)).encode(), digest_size=_THREE_SEEDS.size)


def keyed_generator(*key: int | str) -> torch.Generator:
    return torch.Generator().manual_seed(derive(*key)[0])


def reseed(*key: int | str, device: torch.device | None = None) -> None:
    """Seeds torch, NumPy and `random` from a key."""
    seeds = derive(*key)
    seed_each(seeds, ALL_GENERATORS)
    if device is not None and device.type != "cpu":
        backend = getattr(torch, device.type, None)
        getattr(backend, "manual_seed", torch.manual_seed)(seeds[0])


def seed_each(seeds: Sequence[int], only: Sequence[bool]) -> None:
    """One seed each, because all three are Mersenne Twisters and would share their numbers."""
    if only[0]:
        torch.default_generator.manual_seed(seeds[0])
    if only[1]:
        np.random.seed(seeds[1])
    if only[2]:
        random.seed(seeds[2])


class Tripwire:
    """Notices draws from some generators, far more quickly than comparing their states would.

    It seeds them, and later sees whether each still gives its first number. Code that draws and
    then restores a generator goes unnoticed, so each use needs seeds of its own.
    """

    def __init__(self, seeds: Sequence[int], watched: Sequence[bool]) -> None:
        self._watched = watched
        seed_each(seeds, watched)
        self._first_numbers = self._draw()
        seed_each(seeds, watched)

    def has_tripped(self) -> bool:
        return self._draw() != self._first_numbers

    def _draw(self) -> tuple[Any, ...]:
        of_torch, of_numpy, of_python = self._watched
        return (
            of_torch and torch.rand((), dtype=torch.float64, device="cpu").item(),
            of_numpy and np.random.random(),
            of_python and random.random(),
        )


def generator_states(device: torch.device | None = None) -> tuple[Any, ...]:
    """The states of torch, NumPy and `random`, and then of the device's generator if it has one."""
    states = (torch.get_rng_state(), np.random.get_state(), random.getstate())
    if device is None or device.type not in ("cuda", "mps"):
        return states
    return (*states, torch.get_device_module(device).get_rng_state(device))


def set_generator_states(states: tuple[Any, ...], device: torch.device | None = None) -> None:
    torch.set_rng_state(states[0])
    if isinstance(states[1], dict):
        np.random.set_state(states[1])
    else:
        kind, words, *rest = states[1]
        # NumPy reads a list five times as fast as its own array.
        np.random.set_state((kind, words.tolist(), *rest))
    random.setstate(states[2])
    if device is not None and len(states) > 3:
        torch.get_device_module(device).set_rng_state(states[3], device)


def generators_used(before: tuple[Any, ...], after: tuple[Any, ...]) -> tuple[bool, ...]:
    """Which of torch, NumPy and `random` were drawn from or seeded between two states."""
    of_numpy = _comparable(before[1]) != _comparable(after[1])
    return not torch.equal(before[0], after[0]), of_numpy, before[2] != after[2]


def digest_of(states: tuple[Any, ...]) -> int:
    """A number that equal states of torch, NumPy and `random` share, in any process."""
    return derive(repr((states[0].tolist(), _comparable(states[1]), states[2])))[0]


def _comparable(numpy_state: Any) -> Any:
    # Bit generators other than the default give a dict of a few numbers.
    if isinstance(numpy_state, dict):
        return repr(numpy_state)
    return numpy_state[1].tobytes(), numpy_state[2:]


@contextmanager
def generators_restored(device: torch.device | None = None) -> Iterator[None]:
    """Puts the global generators back as they were."""
    states = generator_states(device)
    try:
        yield
    finally:
        set_generator_states(states, device)
