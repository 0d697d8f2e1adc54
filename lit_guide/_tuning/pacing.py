"""Inside a trial: trains only during the turns that it is given, and times them."""

import time
from collections.abc import Generator, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from typing import Any

import psutil
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import Timer
from torch import Tensor
from typing_extensions import override

from lit_guide._command.job import hold_schedulers
from lit_guide._tuning.batches import BatchSwap
from lit_guide._tuning.facts import Facts, gather_facts
from lit_guide._tuning.first_step import FirstStepRecorder
from lit_guide._tuning.protocol import Opening, Turn
from lit_guide.callbacks._support import internals

_WARM_UP_STEPS = 3


class Pacer(Callback):
    """Times whole steps, with their loading and their epoch ends, but not validation."""

    def __init__(
        self, connection: Connection, swap: BatchSwap, recorder: FirstStepRecorder | None
    ) -> None:
        self._connection, self._swap, self._recorder = connection, swap, recorder
        self._batches = self._resident_bytes = 0
        self._validation_seconds = 0.0
        self._samples_memory = True

    @override
    def on_train_start(self, trainer: Any, pl_module: LightningModule) -> None:
        self._device = trainer.strategy.root_device
        self._script = self._steps(pl_module, gather_facts(trainer, pl_module))
        trainer.callbacks = [c for c in trainer.callbacks if not isinstance(c, Timer)]
        hold_schedulers(trainer)

    @override
    def on_before_backward(self, trainer: Trainer, pl_module: Any, loss: Tensor) -> None:
        if self._samples_memory:
            self._resident_bytes = max(self._resident_bytes, psutil.Process().memory_info().rss)

    @override
    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        self._batches += 1
        if not (pl_module.automatic_optimization and internals.is_accumulating(trainer)):
            next(self._script)
        internals.keep_going(trainer)

    @override
    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.sanity_checking:
            self._validation_start = self._now()

    @override
    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.sanity_checking:
            self._validation_seconds += self._now() - self._validation_start

    def _steps(self, module: LightningModule, facts: Facts) -> Iterator[None]:
        """The trial from its first optimizer step on. Each `yield` lets the next one run."""
        first_step = None
        while self._recorder and (first_step := self._recorder.finish(module)) is None:
            yield
        self._connection.send(Opening(facts, first_step, self._swap.first))
        self._swap.shortens_next = True
        for _ in range(_WARM_UP_STEPS):
            turn = yield from self._turn(seconds=0)
        self._samples_memory = False
        while True:
            with self._standing_still():
                self._connection.send(turn)
                seconds = self._connection.recv()
            # Caches are cold, and workers that waited for a disk have finished a batch for free.
            if facts.workers or facts.device != "cpu" or turn.steps > 1:
                batches, start = self._batches + max(1, facts.workers), self._now()
                yield
                while self._batches < batches and self._now(wait=False) - start < seconds:
                    yield
            turn = yield from self._turn(seconds)

    def _turn(self, seconds: float) -> Generator[None, None, Turn]:
        batches, start = self._batches, self._now()
        yield
        while self._now(wait=False) - start < seconds:
            yield
        steps = self._batches - batches
        return Turn((self._now() - start) / steps, steps, self._memory_bytes())

    def _now(self, wait: bool = True) -> float:
        if wait:
            torch.get_device_module(self._device).synchronize()
        return time.perf_counter() - self._validation_seconds

    def _memory_bytes(self) -> int:
        if self._device.type == "cuda":
            return torch.cuda.max_memory_allocated(self._device)
        if self._samples_memory:
            self._worker_bytes = 0
            for worker in psutil.Process().children():
                with suppress(psutil.Error):
                    self._worker_bytes += worker.memory_full_info().uss
        return self._resident_bytes + self._worker_bytes

    @contextmanager
    def _standing_still(self) -> Iterator[None]:
        """Or loader workers would fetch ahead in another trial's time, and on its cores."""
        if self._device.type == "cuda":
            torch.cuda.empty_cache()
        workers = psutil.Process().children(recursive=True)
        try:
            for worker in workers:
                with suppress(psutil.Error):
                    worker.suspend()
            yield
        finally:
            for worker in workers:
                with suppress(psutil.Error):
                    worker.resume()
