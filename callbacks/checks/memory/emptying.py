"""Which attributes the code will empty or cap. A run that is still young can't show that."""

import dis
import inspect
import re
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterator
from itertools import pairwise
from types import CodeType
from typing import Any

import numpy as np
from torch import Tensor

from lit_guide.callbacks._guard.attributes import helpers_of
from lit_guide.callbacks._guard.container_sizes import capacity
from lit_guide.callbacks._guard.run import Run
from lit_guide.callbacks._support.searching import fields_of, has_fields
from lit_guide.callbacks.checks.results.score_keepers import holder_and_attribute, kept_values

_HOOKS = ("on_train_epoch_start", "on_train_epoch_end", "on_validation_epoch_end")
_CONTAINERS = (list, dict, set, deque, OrderedDict, defaultdict)


def is_emptied_between_epochs(trainer: Any, path: str) -> bool:
    """Whether an epoch's hook assigns, clears or resets one of the attributes along the path."""
    names = set(re.findall(r"\w+", path))
    owners = (trainer.lightning_module, *trainer.callbacks)
    hooks = (inspect.unwrap(getattr(type(owner), hook)) for owner in owners for hook in _HOOKS)
    return any(
        not names.isdisjoint(_emptied_by(hook.__code__))
        for hook in hooks
        if inspect.isfunction(hook)
    )


def is_below_its_capacity(run: Run, path: str) -> bool:
    """Whether a method makes room in the container at a length that it has yet to pass."""
    prefix, name = holder_and_attribute(path)
    users = [("", run.module), *helpers_of(run.trainer)]
    known = [*users, *kept_values(run)]
    # The census may have come by another way, as through a dataset. Then the name must do.
    holders = [one for at, one in known if at == prefix] or [one for _, one in known]
    return any(
        (length := _length(fields_of(holder).get(name))) is not None
        and length <= capacity(holder, name, (user for _, user in users))
        for holder in holders
        if has_fields(type(holder))
    )


def _length(held: Any) -> int | None:
    is_table = type(held) in (Tensor, np.ndarray) and held.ndim
    return len(held) if is_table or type(held) in _CONTAINERS else None


def _emptied_by(code: CodeType) -> Iterator[str]:
    uses = [one for one in dis.get_instructions(code) if one.opcode in dis.hasname]
    yield from (use.argval for use in uses if use.opname == "STORE_ATTR")
    yield from (use.argval for use, then in pairwise(uses) if then.argval in ("clear", "reset"))
