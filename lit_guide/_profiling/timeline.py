"""Splits the time of each training batch into parts, with nothing counted twice."""

import threading
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any, NamedTuple

import torch
from lightning.pytorch.profilers import Profiler
from typing_extensions import override

from lit_guide._profiling.parts import (
    CALLBACKS,
    EPOCH_END,
    LOADER_START,
    LOOP,
    NEXT_BATCH,
    VALIDATION,
    Part,
    nested,
    part_of,
)
from lit_guide._profiling.spans import STEP, open_span

_EPOCH = "run_training_epoch"
_BATCH = "run_training_batch"


@dataclass
class Step:
    """The seconds of one training batch, from its fetch to the next one's.

    Attributes:
        seconds: By part.
        seconds_outside: Those of validation and of the hooks between epochs, since the last step.
    """

    seconds: dict[Part, float] = field(default_factory=lambda: defaultdict(float))
    seconds_outside: dict[Part, float] = field(default_factory=lambda: defaultdict(float))

    @property
    def total(self) -> float:
        return sum(self.seconds.values())


class _Running(NamedTuple):
    action: str
    part: Part
    span: ExitStack | None = None


class Timeline(Profiler):
    """Charges each moment to the innermost action that Lightning says is running.

    Lightning's own profilers count nested actions twice: its optimizer step holds the forward and
    the backward pass.

    Attributes:
        is_traced: Whether torch.profiler is recording, so that each part gets a span in its trace.
    """

    def __init__(self, trainer: Any, on_step: Callable[[Step], None]) -> None:
        super().__init__()
        self.is_traced = False
        self._trainer = trainer
        self._on_step = on_step
        self._device = trainer.strategy.root_device
        self._thread = threading.get_ident()
        self._running: list[_Running] = []
        self._step = Step()
        self._step_span: ExitStack | None = None
        self._has_trained = False
        self._since = perf_counter()

    def __deepcopy__(self, memo: dict[int, Any]) -> "Timeline":
        return self

    @property
    def part(self) -> Part | None:
        """What is running, or None outside a training step."""
        return self._running[-1].part if self._is_in_epoch and self._trainer.training else None

    @property
    def _is_in_epoch(self) -> bool:
        return bool(self._running) and self._running[0].action == _EPOCH

    @override
    @torch.compiler.disable
    def start(self, action_name: str) -> None:
        if threading.get_ident() != self._thread:
            return
        self._charge()
        if self._running:
            self._push(action_name)
        else:
            part = LOADER_START if action_name == _EPOCH else part_of(action_name)
            self._running.append(_Running(action_name, part or Part(LOOP)))
        self._since = perf_counter()

    @override
    @torch.compiler.disable
    def stop(self, action_name: str) -> None:
        actions = [running.action for running in self._running]
        if threading.get_ident() != self._thread or action_name not in actions:
            return
        self._charge()
        # An action that raised may never have been stopped.
        for _ in range(actions[::-1].index(action_name) + 1):
            if (span := self._running.pop().span) is not None:
                span.close()
        self._has_trained |= action_name == _BATCH
        if not self._running:
            self._finish_step()
        self._since = perf_counter()

    def _push(self, action: str) -> None:
        own = part_of(action)
        if len(self._running) == 1 and self._is_in_epoch:
            self._running[0] = _Running(_EPOCH, Part(LOOP))
            # A step that fetches its own batches starts with the hook.
            starts_step = own == NEXT_BATCH or action.endswith(".on_train_batch_start")
            if not self._trainer.training or (starts_step and self._has_trained):
                self._finish_step()
            if self.is_traced and self._trainer.training and self._step_span is None:
                self._step_span = open_span(STEP)
        outer = self._running[-1].part
        part = nested(outer, own)
        has_span = self._step_span is not None and part != outer
        self._running.append(_Running(action, part, open_span(str(part)) if has_span else None))

    def _charge(self) -> None:
        """The time that this class takes falls between a charge and the next `_since`."""
        if self._device.type != "cpu" and not self.is_traced:
            # Or queued work would be charged to whichever part next reads a value.
            torch.get_device_module(self._device).synchronize()
        seconds = perf_counter() - self._since
        if (part := self.part) is not None:
            self._step.seconds[part] += seconds
        elif self._running and self._running[-1].part.phase == CALLBACKS:
            self._step.seconds_outside[self._running[-1].part] += seconds
        else:
            self._step.seconds_outside[VALIDATION if self._is_in_epoch else EPOCH_END] += seconds

    def _finish_step(self) -> None:
        span, self._step_span = self._step_span, None
        if span is not None:
            span.close()
        if self._has_trained:
            step, self._step, self._has_trained = self._step, Step(), False
            self._on_step(step)
