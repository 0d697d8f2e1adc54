"""Shows the checks a batch's module calls and torch functions, without changing a result."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode, _get_current_function_mode

from lit_guide.callbacks._guard.compiler import is_compiler_in_use
from lit_guide.callbacks._guard.events import TRACE_EVENTS
from lit_guide.callbacks._guard.layers import HAVE_A_FAST_PATH
from lit_guide.callbacks._guard.nests import named_tensors
from lit_guide.callbacks._guard.run import Run
from lit_guide.callbacks._support.module_hooks import (
    ModuleHooks,
    eagerly,
    is_capturing,
    is_compiling_or_exporting,
)

# The function that `torch.compile` returns. Older releases of torch name it `_fn`.
_COMPILED_CALLS = frozenset(
    f"_TorchDynamoContext.__call__.<locals>.{name}" for name in ("compile_wrapper", "_fn")
)


@dataclass(slots=True)
class Operation:
    """One call of a torch function or tensor method. Calls that it makes itself aren't seen.

    Attributes:
        name: As in "cross_entropy", "sub" or "__rsub__". Reading a property is "__get__".
        modules: The modules that are running, outermost first. Copy it to keep it.
    """

    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any
    modules: list[nn.Module]

    @property
    def copies_no_values(self) -> bool:
        """Whether it makes a tensor after another's type, as `ones_like` and `new_zeros` do."""
        return self.name.endswith("_like") or self.name.startswith("new_")

    @property
    def reads_only_first(self) -> bool:
        """Whether it takes only a type, a device or a shape from its other arguments."""
        return self.name in ("to", "type_as", "view_as", "expand_as", "reshape_as")

    def tensors_read(self) -> list[Tensor]:
        """The tensors among its arguments whose values can reach the result."""
        if self.copies_no_values:
            return []
        tensors = list(named_tensors((self.args, self.kwargs)).values())
        return tensors[:1] if self.reads_only_first else tensors

    def argument(self, position: int, name: str, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)


def leave_mode(mode: TorchFunctionMode) -> bool:
    """Exits the mode if it is the innermost, and returns whether it was."""
    is_on = _get_current_function_mode() is mode
    if is_on:
        mode.__exit__(None, None, None)
    return is_on


class Tracer(TorchFunctionMode):
    """Traces one batch at a time. It steps aside for compiled code, which would recompile."""

    def __init__(self, run: Run) -> None:
        super().__init__()
        self._run = run
        self._hooks = ModuleHooks(self._before_module, self._after_module, only_this_thread=True)
        self._cleanup: ExitStack | None = None
        self._modules: list[nn.Module] = []
        self._fast_module: nn.Module | None = None
        self._by_name: dict[str, list[Any]] = {}
        self._is_compiled: dict[str, bool] = {}

    def start(self) -> None:
        run = self._run
        self.stop()
        if self._is_compiled.get(run.activity) or not any(run.handlers[e] for e in TRACE_EVENTS):
            return
        run.forget_paths()
        self._cleanup, self._modules, self._by_name = ExitStack(), [], {}
        if run.trainer.sanity_checking:
            # Its results are thrown away, so here compiled code can run in the open.
            self._cleanup.enter_context(eagerly())
        else:
            self._step_aside_for_compiled_modules(self._cleanup)
            # The look slows every call. A first batch may be the one that compiles a function.
            if run.activity not in self._is_compiled or is_compiler_in_use():
                self._look_for_compiled_functions(self._cleanup)
        self._resume()

    def stop(self) -> None:
        if self._cleanup is not None:
            self._pause()
            cleanup, self._cleanup, self._fast_module = self._cleanup, None, None
            cleanup.close()
            self._modules = []
            self._run.send("on_trace_end")
        else:
            # A backward pass puts back a mode that was left while it ran.
            leave_mode(self)

    def remove(self) -> None:
        self.stop()
        self._hooks.remove()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if self._is_visible():
            name = getattr(func, "__name__", "")
            self._note_operation(name)
            if name not in self._by_name:
                self._by_name[name] = [
                    (listener, handler)
                    for listener, handler in self._run.handlers["on_operation"]
                    if listener.operations is None or name in listener.operations
                ]
            if handlers := self._by_name[name]:
                operation = Operation(name, args, kwargs, result, self._modules)
                with torch.no_grad():
                    for listener, handler in handlers:
                        self._run.call(listener, handler, operation)
        return result

    def _note_operation(self, name: str) -> None:
        if self._modules:
            self._run.operations_seen.add((name, type(self._modules[-1])))
        # Lightning's own work would count too: it logs in evaluation, and clears `.grad`.
        elif self._run.activity == "training" and name not in ("__get__", "__set__"):
            self._run.operations_seen.add((name, None))

    def _is_visible(self) -> bool:
        # Under vmap values can't be read, and a backward pass only repeats checkpointed layers.
        return not (
            is_capturing()
            or self._run.is_busy
            or self._cleanup is None
            or torch._C._are_functorch_transforms_active()
            or torch._C._current_graph_task_id() != -1
        )

    def _before_module(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        if not self._is_visible():
            return
        self._modules.append(module)
        self._send_unseen("on_module_start", module, args)
        is_fast = isinstance(module, HAVE_A_FAST_PATH) and not module.training
        if is_fast and self._fast_module is None and leave_mode(self):
            self._fast_module = module

    def _after_module(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        if module is self._fast_module:
            self._fast_module = None
            self.__enter__()
        if self._is_visible() and self._modules and self._modules[-1] is module:
            self._modules.pop()
            self._send_unseen("on_module_end", module, args, kwargs, output)

    def _send_unseen(self, event: str, *arguments: Any) -> None:
        if self._run.handlers[event]:
            was_on = leave_mode(self)
            self._run.send(event, *arguments)
            if was_on:
                self.__enter__()

    def _pause(self) -> bool:
        self._hooks.switch_off()
        return leave_mode(self)

    def _resume(self, with_mode: bool = True) -> None:
        self._hooks.switch_on()
        if with_mode:
            self.__enter__()

    def _step_aside_for_compiled_modules(self, cleanup: ExitStack) -> None:
        for module in self._run.module.modules():
            name = "forward" if "_orig_mod" in module._modules else "_compiled_call_impl"
            if (compiled := vars(module).get(name)) is not None:
                cleanup.callback(vars(module).__setitem__, name, compiled)
                vars(module)[name] = self._unseen(compiled)

    def _unseen(self, compiled: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            if is_compiling_or_exporting() or self._cleanup is None:
                return compiled(*args, **kwargs)
            looking = sys.getprofile() == self._profile
            if looking:
                sys.setprofile(None)
            had_mode = self._pause()
            try:
                return compiled(*args, **kwargs)
            finally:
                self._resume(had_mode)
                if looking:
                    sys.setprofile(self._profile)

        return call

    def _look_for_compiled_functions(self, cleanup: ExitStack) -> None:
        """Nothing marks a module whose step calls one, so traced batches watch for the call."""
        self._is_compiled[self._run.activity] = False
        if sys.getprofile() is None:
            sys.setprofile(self._profile)
            cleanup.callback(sys.setprofile, None)

    def _profile(self, frame: FrameType, event: str, argument: Any) -> None:
        if event == "call" and frame.f_code.co_qualname in _COMPILED_CALLS:
            run = self._run
            self._is_compiled[run.activity] = True
            self.stop()
            if run.activity == "training":
                run.note_unseen(TRACE_EVENTS, "the training step is compiled")
