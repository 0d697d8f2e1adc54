"""One pair of torch's global optimizer hooks, shared by all the guards of a process.

torch calls such hooks straight from its table. With a pair each, a guard that started or ended
would crash the step of a Trainer in another thread.
"""

from threading import Lock, get_ident
from typing import Any, Protocol

from torch.compiler import is_dynamo_compiling
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils.hooks import RemovableHandle

from lit_guide.callbacks._guard.compiler import (
    compiled_only_inline,
    never_compiled,
    step_ends_a_graph,
)
from lit_guide.callbacks._support.module_hooks import is_capturing_on_cuda

StepArguments = tuple[tuple[Any, ...], dict[str, Any]]


class StepWatcher(Protocol):
    """Sees the steps of the thread that added it, and of its own optimizers on any thread."""

    def owns(self, optimizer: Optimizer) -> bool: ...

    def before(self, optimizer: Optimizer, args: Any, kwargs: Any) -> StepArguments: ...

    def after(self, optimizer: Optimizer) -> None: ...

    def miss(self) -> None:
        """Stands for both inside a CUDA graph or a compiled one, and is compiled with it."""


_lock = Lock()
_handles: list[RemovableHandle] = []
# Replaced whole, so that a step can go through it without the lock.
_watchers: tuple[tuple[int, StepWatcher], ...] = ()


def add(watcher: StepWatcher) -> None:
    global _watchers
    with _lock:
        _watchers += ((get_ident(), watcher),)
        if not _handles:
            _handles.append(register_optimizer_step_pre_hook(_before))
            _handles.append(register_optimizer_step_post_hook(_after))


def remove(watcher: StepWatcher) -> None:
    global _watchers
    with _lock:
        _watchers = tuple(entry for entry in _watchers if entry[1] is not watcher)
        while _handles and not _watchers:
            _handles.pop().remove()


@compiled_only_inline
def _before(optimizer: Optimizer, args: Any, kwargs: Any) -> StepArguments | None:
    if not is_dynamo_compiling() or step_ends_a_graph(optimizer, kwargs):
        return _show_before(optimizer, args, kwargs)
    for _, watcher in _watchers:
        watcher.miss()
    return None


@compiled_only_inline
def _after(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    if not is_dynamo_compiling() or step_ends_a_graph(optimizer, kwargs):
        _show_after(optimizer)


@never_compiled
def _show_before(optimizer: Optimizer, args: Any, kwargs: Any) -> StepArguments:
    for thread, watcher in _watchers:
        if thread == get_ident() or watcher.owns(optimizer):
            if is_capturing_on_cuda():
                watcher.miss()
            else:
                args, kwargs = watcher.before(optimizer, args, kwargs)
    return args, kwargs


@never_compiled
def _show_after(optimizer: Optimizer) -> None:
    for thread, watcher in _watchers:
        if (thread == get_ident() or watcher.owns(optimizer)) and not is_capturing_on_cuda():
            watcher.after(optimizer)
