"""Holds SIGTERM and SLURM's requeue signal back until every rank is at a safe point."""

import multiprocessing
import os
import signal
import sys
import threading
from types import FrameType
from typing import Any

import torch
from lightning.pytorch import Trainer

from lit_guide.callbacks._support import internals
from lit_guide.callbacks._support.output import say

EXIT_STATUS = 128 + signal.SIGTERM


class Preemption:
    """Notes signals, and acts on them when asked to.

    It takes the place of Lightning's handlers, which act between any two lines: they save half a
    step, run a collective call on one rank, and exit with 0. Lightning's teardown removes it.
    """

    def __init__(self) -> None:
        self._heard: set[int] = set()
        self._must_exit = self._must_requeue = False
        self._trainer_id: int | None = None
        self._users_handler: Any = None
        self._requeue: tuple[int, Any] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(Preemption())

    def listen(self, trainer: Trainer) -> "Preemption":
        """Returns the one that hears this fit's signals, which several Checkpoints share."""
        listener = getattr(signal.getsignal(signal.SIGTERM), "__self__", None)
        if isinstance(listener, Preemption) and listener._trainer_id == id(trainer):
            return listener
        if threading.current_thread() is threading.main_thread():
            self._take_over(trainer)
        return self

    def _take_over(self, trainer: Trainer) -> None:
        self._trainer_id = id(trainer)
        self._users_handler = internals.handler_before_fit(trainer, signal.SIGTERM)
        signal.signal(signal.SIGTERM, self._hear)
        if internals.take_sigterm(trainer):
            self._heard.add(signal.SIGTERM)
        number = getattr(internals.cluster_environment(trainer), "requeue_signal", None)
        if number and signal.getsignal(number) != internals.handler_before_fit(trainer, number):
            self._requeue = (number, signal.signal(number, self._hear))
        if trainer.world_size > 1 and multiprocessing.parent_process() is not None:
            internals.signal_on_parents_death(signal.SIGTERM)

    def may_be_requested(self, trainer: Trainer) -> bool:
        """A quick answer, the same on all ranks. False means that `is_requested` is too."""
        return trainer.world_size > 1 or bool(self._heard) or self._must_exit or self._must_requeue

    def is_requested(self, trainer: Trainer) -> bool:
        """Whether any rank has had a signal. All ranks must ask at the same point."""
        heard = self._heard.copy()
        self._heard -= heard
        flags = [signal.SIGTERM in heard, bool(heard - {signal.SIGTERM})]
        if trainer.world_size > 1:
            mine = torch.tensor(flags, dtype=torch.int32, device=trainer.strategy.root_device)
            flags = trainer.strategy.reduce(mine, reduce_op="sum").tolist()
        self._must_exit |= bool(flags[0])
        self._must_requeue |= bool(flags[1])
        return self._must_exit or self._must_requeue

    def requeue_if_agreed(self) -> None:
        """Lets Lightning save its own checkpoint and call scontrol, as it would have at once."""
        if self._must_requeue and self._requeue is not None:
            number, handler = self._requeue
            handler(number, None)
        self._must_requeue = False

    def exit_if_agreed(self, trainer: Trainer, saved: str) -> None:
        if not self._must_exit:
            return
        say(trainer, f"Stopped by SIGTERM at step {trainer.global_step}. Resume from {saved}")
        trainer.strategy.barrier()
        # Lightning's launcher answers a child's failure with SIGKILL, which would hide the 143.
        launcher = type(internals.cluster_environment(trainer)).__name__
        is_child = trainer.local_rank > 0 and launcher == "LightningEnvironment"
        raise SystemExit(0 if is_child else EXIT_STATUS)

    def _hear(self, number: int, frame: FrameType | None) -> None:
        self._heard.add(number)
        if number == signal.SIGTERM and callable(self._users_handler):
            self._users_handler(number, frame)


def outlive_sigterm(worker_id: int) -> None:
    """A `worker_init_fn` that keeps a loader's worker going when its whole group is signalled.

    Ignoring SIGTERM won't do, because that is also how torch ends a worker that is stuck.
    """
    if sys.platform != "linux":
        return
    parent = os.getppid()

    def exit_when_parent_asks() -> None:
        while signal.sigwaitinfo({signal.SIGTERM}).si_pid != parent:
            pass
        os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    threading.Thread(target=exit_when_parent_asks, daemon=True).start()
