"""Puts the global random generators back after a forward pass of the guard's own."""

import random
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch

from lit_guide.callbacks._guard.attributes import is_users_namespace
from lit_guide.callbacks._guard.code_names import may_draw, may_seed
from lit_guide.callbacks._guard.reach import Reach
from lit_guide.callbacks._support.threads import frames_of_other_threads


def keep_random_state(undo: ExitStack, root: Any, reach: Reach) -> None:
    if not _is_left_to_other_threads(reach):
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        undo.callback(torch.set_rng_state, torch.get_rng_state())
    devices = {root.device, *(weight.device for weight in root.parameters())}
    for device in devices:
        if device.type == "cuda":
            # Setting a state, even the same one, would reseed the dropout of cuDNN's RNNs.
            index = torch.cuda.current_device() if device.index is None else device.index
            generator = torch.cuda.default_generators[index]
            undo.callback(generator.graphsafe_set_state, generator.graphsafe_get_state())
            generator.graphsafe_set_state(generator.clone_state())
        elif device.type not in ("cpu", "meta"):
            backend = torch.get_device_module(device)
            undo.callback(backend.set_rng_state, backend.get_rng_state(device), device)


def _is_left_to_other_threads(reach: Reach) -> bool:
    """Going back would make a reader thread repeat its draws, so there must be a reason to."""
    if not any(is_users_namespace(frame.f_globals) for frame in frames_of_other_threads()):
        return False
    names = reach.names | reach.global_names
    return not (may_draw(names) or may_seed(names))
