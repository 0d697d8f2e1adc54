"""Where a run's seed comes from, and the seeds derived from it. Nothing here is public."""

import hashlib
import os
import random
import secrets
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from lit_guide.callbacks._support.errors import InputError, check_integer

__all__: list[str] = []

_LARGEST_SEED = 2**32 - 1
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
    digest = hashlib.blake2b("/".join(map(str, key)).encode(), digest_size=12).digest()
    return struct.unpack("<3I", digest)


def keyed_generator(*key: int | str) -> torch.Generator:
    return torch.Generator().manual_seed(derive(*key)[0])


def reseed(*key: int | str, device: torch.device | None = None) -> None:
    """Seeds torch, NumPy and `random` from a key, quickly enough to do so for every sample."""
    # One each, because all three are Mersenne Twisters and would share their numbers.
    for_torch, for_numpy, for_python = derive(*key)
    torch.default_generator.manual_seed(for_torch)
    np.random.seed(for_numpy)
    random.seed(for_python)
    if device is not None and device.type != "cpu":
        backend = getattr(torch, device.type, None)
        getattr(backend, "manual_seed", torch.manual_seed)(for_torch)


def generator_states() -> tuple[Any, Any, Any]:
    return torch.get_rng_state(), np.random.get_state(), random.getstate()


def set_generator_states(states: tuple[Any, Any, Any]) -> None:
    torch.set_rng_state(states[0])
    np.random.set_state(states[1])
    random.setstate(states[2])


@contextmanager
def generators_restored(device: torch.device | None = None) -> Iterator[None]:
    """Puts the global generators back as they were."""
    backend = None
    if device is not None and device.type in ("cuda", "mps"):
        backend = torch.get_device_module(device)
    on_device = backend.get_rng_state(device) if backend else None
    states = generator_states()
    try:
        yield
    finally:
        set_generator_states(states)
        if backend:
            backend.set_rng_state(on_device, device)
