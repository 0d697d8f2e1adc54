"""Watching every module call without attaching anything to the modules."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from threading import Lock, get_ident
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import (
    _global_forward_hooks,
    _global_forward_hooks_with_kwargs,
    _global_forward_pre_hooks,
    register_module_forward_hook,
    register_module_forward_pre_hook,
)

from lit_guide.callbacks._support.quiet import ignoring


def is_capturing() -> bool:
    """Whether code runs to be made into a graph, which side effects would break or enter."""
    return is_compiling_or_exporting() or is_capturing_on_cuda()


def is_compiling_or_exporting() -> bool:
    return torch.compiler.is_compiling() or torch._C._is_tracing()


def is_capturing_on_cuda() -> bool:
    """Whether a CUDA graph is being recorded. No kernel runs then, and reading a value raises."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def _is_watched(module: nn.Module, thread: int | None) -> bool:
    if is_capturing() or (thread is not None and thread != get_ident()):
        return False
    # `torch.jit.freeze` leaves a module without a mode, weights or layers: a plain function.
    return hasattr(module, "training")


_THREAD = "lit_guide_thread"
_eager_lock = Lock()
_eager_users = 0
_eager_stance = ExitStack()


@contextmanager
def eagerly() -> Iterator[None]:
    """Runs compiled code uncompiled. Unlike torch's own, callbacks may leave it in any order."""
    global _eager_users
    with _eager_lock:
        if not _eager_users:
            _eager_stance.enter_context(torch.compiler.set_stance("force_eager"))
        _eager_users += 1
    try:
        yield
    finally:
        with _eager_lock:
            _eager_users -= 1
            if not _eager_users:
                _eager_stance.close()


@contextmanager
def without_global_hooks() -> Iterator[None]:
    """Leaves the `ModuleHooks` of other threads, which switch them on and off meanwhile."""
    with ExitStack() as undo:
        for table in (_global_forward_hooks, _global_forward_pre_hooks):
            for key, hook in reversed([*table.items()]):
                if getattr(hook, _THREAD, get_ident()) == get_ident():
                    undo.callback(table.__setitem__, key, hook)
                    table.pop(key, None)
        yield


class ModuleHooks:
    """A pair of global forward hooks that can be switched on and off.

    Hooks on a module itself would be copied and pickled with it, and would turn off the fast path
    of transformer layers, which changes their results. Global hooks do neither. They are not
    called for layers inside compiled code.
    """

    def __init__(
        self,
        before: Callable[[nn.Module, tuple[Any, ...]], None],
        after: Callable[[nn.Module, tuple[Any, ...], dict[str, Any], Any], None],
        only_this_thread: bool = False,
    ) -> None:
        thread = get_ident() if only_this_thread else None

        def call_before(module: nn.Module, args: tuple[Any, ...]) -> None:
            if _is_watched(module, thread):
                before(module, args)

        def call_after(module: nn.Module, args: tuple[Any, ...], *rest: Any) -> None:
            # After an exception, torch leaves out the keyword arguments.
            if _is_watched(module, thread):
                after(module, args, rest[0] if len(rest) == 2 else {}, rest[-1])

        vars(call_before)[_THREAD] = vars(call_after)[_THREAD] = get_ident()
        handles = (
            register_module_forward_pre_hook(call_before),
            register_module_forward_hook(call_after, with_kwargs=True, always_call=True),
        )
        # The same keys go back in each time, because new ones would make compiled code recompile.
        self._slots: list[tuple[Any, int, Any]] = []
        for handle, hook in zip(handles, (call_before, call_after), strict=True):
            self._slots.append((handle.hooks_dict_ref(), handle.id, hook))
        self._handles = handles
        self.switch_off()
        self._quiet = ExitStack()
        self._quiet.enter_context(ignoring(r"Using `torch.compile\(module\)` when there are glob"))

    def switch_on(self) -> None:
        for hooks, key, hook in self._slots:
            hooks[key] = hook

    def switch_off(self) -> None:
        for hooks, key, _ in self._slots:
            hooks.pop(key, None)

    def remove(self) -> None:
        self._quiet.close()
        for handle in self._handles:
            handle.remove()
            # torch's handle forgets this entry.
            _global_forward_hooks_with_kwargs.pop(handle.id, None)
