"""Finds a run's schedulers, and counts how each advances."""

import dis
import gc
import inspect
import re
from collections.abc import Iterator
from types import CodeType
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau
from torch.utils.data import DataLoader, Dataset

from lit_guide.callbacks._guard.attributes import (
    attributes_of,
    helpers_of,
    own_classes,
    with_nested,
)
from lit_guide.callbacks._guard.run import Run
from lit_guide.callbacks._support.namespaces import is_a
from lit_guide.callbacks._support.searching import Search, is_of
from lit_guide.callbacks.checks.gradients.schedule_sizes import parts_of

# Without a finished epoch, this many batches show a pace.
EARLY_BATCHES = 100


class Pace:
    """One scheduler's advances, beside the batches, updates and epochs that they came in.

    Attributes:
        config: Lightning's entry for it, if it has one.
        is_lightnings: Whether Lightning advances it, and so counts its optimizer's updates.
        doubles: How often it advanced several times with no update in between.
        was_reset: Whether it ever went back.
    """

    def __init__(self, scheduler: Any, name: str, config: Any, run: Run) -> None:
        self.scheduler = scheduler
        self.name = name
        self.config = config
        self.is_lightnings = config is not None and run.module.automatic_optimization
        self.optimizer = unwrapped(scheduler.optimizer)
        self.advances = self.batches = self.updates = self.epochs = self.doubles = 0
        self.was_reset = False
        # A ChainedScheduler keeps no count of its own.
        self._counter = scheduler if hasattr(scheduler, "last_epoch") else parts_of(scheduler)[0]
        self._position, self._calls = self._read()
        self._updates_before, self._first_step = 0, run.step

    def catch_up(self, run: Run) -> None:
        """Adds what has happened since the last call, which may be many steps ago."""
        position, calls = self._read()
        if self.is_lightnings:
            self.updates = run.step - self._first_step
        jump, due = position - self._position, max(1, self.updates - self._updates_before)
        # A call may set the position, and a long jump is a fast-forward after a resume.
        if due < jump <= 3 * due and not 0 < calls - self._calls <= due:
            self.doubles += 1
        self.was_reset |= jump < 0
        self.advances += max(0, jump)
        self._position, self._calls, self._updates_before = position, calls, self.updates

    def is_by_epoch(self, is_final: bool) -> bool:
        if self.is_lightnings:
            has_waited = self.epochs > 0 or is_final or self.batches >= EARLY_BATCHES
            is_told = self.config.interval == "epoch" and self.advances <= self.epochs
            return has_waited and is_told and self.updates >= 2 * self.epochs
        return 0 < self.advances <= self.epochs <= self.updates / 2

    def _read(self) -> tuple[int, int]:
        return self._counter.last_epoch, getattr(self._counter, "_step_count", 0)


def unwrapped(optimizer: Any) -> Any:
    return optimizer.optimizer if is_a(optimizer, "LightningOptimizer") else optimizer


def find_schedulers(run: Run) -> list[tuple[Any, str, Any]]:
    """Those that Lightning knows and those kept by hand, each with its name and its config."""
    configs = run.trainer.lr_scheduler_configs
    kinds = [type(config.scheduler).__name__ for config in configs]
    found = {}
    for number, (config, kind) in enumerate(zip(configs, kinds, strict=True), 1):
        name = f"{kind} (scheduler {number} of {len(kinds)})" if kinds.count(kind) > 1 else kind
        found[id(config.scheduler)] = (config.scheduler, name, config)
    search = Search(
        lambda value: is_of(value, LRScheduler),
        closed=(LRScheduler, Dataset, DataLoader),
        seen=[run.module],
    )
    for attribute in attributes_of([("", run.module), *helpers_of(run.trainer)]):
        for way, scheduler in search.within(attribute.value):
            name = f"{attribute.path}{''.join(way)} ({type(scheduler).__name__})"
            found.setdefault(id(scheduler), (scheduler, name, None))
    parts = {id(part) for scheduler, _, _ in found.values() for part in parts_of(scheduler)}
    return [entry for key, entry in found.items() if key not in parts]


def is_reached_by_code(pace: Pace, run: Run) -> bool:
    """Whether the user's module or callbacks read it anywhere but where it is built."""
    names = {"lr_schedulers", "lr_scheduler_configs", *re.findall(r"\w+", pace.name.split(" (")[0])}
    methods = (
        inspect.unwrap(method)
        for kind in own_classes([run.module, *run.trainer.callbacks])
        if not kind.__module__.startswith("lit_guide.")
        for name, method in vars(kind).items()
        if inspect.isfunction(method) and name != "configure_optimizers"
    )
    codes = (method.__code__ for method in methods if inspect.isfunction(method))
    return any(not names.isdisjoint(_attributes_read(code)) for code in codes)


def _attributes_read(code: CodeType) -> Iterator[str]:
    instructions = (one for part in with_nested(code) for one in dis.get_instructions(part))
    return (one.argval for one in instructions if one.opname in ("LOAD_ATTR", "LOAD_METHOD"))


def has_a_pace(scheduler: Any) -> bool:
    counts = hasattr(scheduler, "last_epoch") or bool(parts_of(scheduler))
    is_plateau = isinstance(scheduler, ReduceLROnPlateau) or hasattr(scheduler, "patience")
    return counts and hasattr(scheduler, "optimizer") and not is_plateau


def lost_its_scheduler(optimizer: Optimizer) -> bool:
    """Whether a scheduler was built for it and none has advanced. Ask only with other evidence."""
    # Torch's schedulers leave both marks.
    was_scheduled = hasattr(optimizer.step, "_wrapped_by_lr_sched")
    if not was_scheduled or "initial_lr" not in optimizer.param_groups[0]:
        return False
    holders = (vars(h) if is_of(h, LRScheduler) else h for h in gc.get_referrers(optimizer))
    return not any(type(fields) is dict and fields.get("last_epoch") for fields in holders)
