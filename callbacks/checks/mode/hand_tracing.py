"""Shows the torch functions of a hand-written evaluation, which comes unannounced."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode, _get_current_function_mode

from lit_guide.callbacks._guard.events import Listener
from lit_guide.callbacks._guard.layers import HAVE_A_FAST_PATH
from lit_guide.callbacks._guard.tracing import Operation, leave_mode
from lit_guide.callbacks._support.module_hooks import is_capturing


class CallTracer(TorchFunctionMode):
    """Traces one module call. It steps aside where it would change a result or recompile."""

    def __init__(
        self, listener: Listener, handler: Callable[[Operation], None], running: list[nn.Module]
    ) -> None:
        super().__init__()
        self._listener = listener
        self._handler = handler
        self._running = running
        self._resting_in: nn.Module | None = None

    @staticmethod
    def can_trace(module: nn.Module) -> bool:
        """Not beside another function mode, nor around code that is compiled in place."""
        return _get_current_function_mode() is None and all(
            part._compiled_call_impl is None for part in module.modules()
        )

    def enter_call(self) -> None:
        module = self._running[-1]
        if len(self._running) == 1:
            self.__enter__()
        is_fragile = isinstance(module, HAVE_A_FAST_PATH) or "_orig_mod" in module._modules
        if is_fragile and self.leave():
            self._resting_in = module

    def finish_call(self) -> None:
        if self._running[-1] is self._resting_in:
            self._resting_in = None
            self.__enter__()
        if len(self._running) == 1:
            self.leave()

    def leave(self) -> bool:
        return leave_mode(self)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if is_capturing():
            return result
        run, name = self._listener.run, getattr(func, "__name__", "")
        is_wanted = name in (self._listener.operations or ()) and not run.is_busy
        if is_wanted and not torch._C._are_functorch_transforms_active():
            operation = Operation(name, args, kwargs, result, self._running)
            with torch.no_grad():
                run.call(self._listener, self._handler, operation)
        return result
