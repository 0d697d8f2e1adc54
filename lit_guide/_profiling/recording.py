"""Records a few steps with torch.profiler, with a span for each module call."""

from collections.abc import Callable
from contextlib import ExitStack

import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile

from lit_guide._profiling.costs import Layer
from lit_guide._profiling.spans import open_span, printable
from lit_guide.callbacks._support.module_hooks import is_capturing


class Recording:
    """Starts at once.

    Its hooks sit on the modules themselves, since global ones would make compiled code recompile.

    Attributes:
        profiler: Holds the events, once this has been stopped.
        layers: The module behind the name of each span.
    """

    def __init__(self, root: nn.Module, on_gpu: bool, is_wanted: Callable[[], bool]) -> None:
        self.layers: dict[str, Layer] = {}
        self._is_wanted = is_wanted
        self._calls: list[ExitStack | None] = []
        self._cleanup = ExitStack()
        for path, module in root.named_modules():
            # A compiled module's insides are hidden behind its wrapper.
            if not isinstance(module, torch.jit.ScriptModule) and "_orig_mod" not in path:
                self._watch(path, module)
        self._activities = [ProfilerActivity.CPU, *([ProfilerActivity.CUDA] if on_gpu else [])]
        self._profiling = self._cleanup.enter_context(ExitStack())
        self.start_over()

    def start_over(self) -> None:
        """Drops what was recorded. The hooks stay, since the compiler may have just seen them."""
        self._profiling.close()
        self.profiler = self._profiling.enter_context(profile(activities=self._activities))

    def stop(self) -> None:
        self._cleanup.close()

    def _watch(self, path: str, module: nn.Module) -> None:
        kind = type(module._modules.get("_orig_mod", module)).__name__
        layer = Layer(path or "forward", kind, is_compiled="_orig_mod" in module._modules)
        name = printable(str(layer))
        self.layers[name] = layer
        # Closures, so that a deep copy of the model doesn't try to copy the profiler.
        hooks = (
            module.register_forward_pre_hook(lambda *_: self._start_call(name), prepend=True),
            module.register_forward_hook(lambda *_: self._finish_call(), always_call=True),
        )
        for hook in hooks:
            self._cleanup.callback(hook.remove)

    def _start_call(self, name: str) -> None:
        if not is_capturing():
            self._calls.append(open_span(name) if self._is_wanted() else None)

    def _finish_call(self) -> None:
        if not is_capturing() and self._calls and (span := self._calls.pop()) is not None:
            span.close()
