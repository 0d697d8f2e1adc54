"""The outermost module calls of a traced batch, kept so that a side pass can repeat them."""

import dis
import inspect
import math
import sys
from dataclasses import dataclass
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any

from torch import Tensor, nn
from typing_extensions import override

from lit_guide.callbacks._guard.check import Check
from lit_guide.callbacks._guard.events import Observer
from lit_guide.callbacks._guard.nests import is_dense, map_tensors
from lit_guide.callbacks._guard.reach import Reach
from lit_guide.callbacks._guard.run import Run
from lit_guide.callbacks._guard.tracing import Operation

_MOST_CALLS = 32
_MAY_MOVE_AXES = frozenset(
    {"view", "reshape", "permute", "transpose", "t", "swapaxes", "movedim", "moveaxis", "einsum"}
    | {"stack", "contiguous", "pad_sequence", "_pad_packed_sequence"}
)


@dataclass
class Call:
    """A module's first call in a batch, without its graph, and how many calls it had in all.

    Attributes:
        keeps_layout: Whether nothing before it can have moved the batch's axes.
    """

    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    keeps_layout: bool
    count: int = 1
    _reach: Reach | None = None

    def reach(self, root: nn.Module) -> Reach:
        """Worked out once, since each side pass leaves everything as it was."""
        self._reach = self._reach or Reach([self.module, self.args, self.kwargs], root)
        return self._reach


class OutermostCalls(Observer):
    """Holds a batch and its calls, until its checks call `release` at the batch's end."""

    # These are also what a forward pass tends to do to its argument before the first layer.
    operations = _MAY_MOVE_AXES | {"flatten", "unsqueeze", "float", "mean", "div"}

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.batch: Any = None
        self.calls: dict[nn.Module, Call] = {}
        self._outermost: nn.Module | None = None
        self._is_redirected = False
        self.keeps_layout = self._kept_layout_at_call = True

    @override
    def on_train_batch_start(self, batch: Any) -> None:
        self.batch, self.calls, self._outermost = batch, {}, None
        self.keeps_layout = True

    @override
    def on_traced_eval_start(self, batch: Any) -> None:
        self.on_train_batch_start(batch)

    @override
    def on_module_start(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        if self._outermost is not None:
            return
        # DDP calls the LightningModule with its forward replaced by the step.
        if _child(module, "module") is self.run.module:
            self._is_redirected = True
        elif self._is_redirected and module is self.run.module:
            self._is_redirected = False
        elif self.run.path(module) is not None:
            self._outermost = module
            self.keeps_layout &= all(a.is_contiguous() for a in args if is_dense(a))
            self._kept_layout_at_call = self.keeps_layout
            # What compiled code does can't be seen.
            self.keeps_layout &= "_orig_mod" not in module._modules
            if module is not self.run.module:
                self._look_for_direct_forward()

    @override
    def on_operation(self, operation: Operation) -> None:
        self.keeps_layout &= operation.name not in _MAY_MOVE_AXES
        if self._outermost is None:
            self._look_for_direct_forward()

    @override
    def on_module_end(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any
    ) -> None:
        if module is self._outermost:
            self._outermost = None
            if output is not None:
                uncompiled = _child(module, "_orig_mod") or module
                self._add(uncompiled, args, kwargs, self._kept_layout_at_call)

    @property
    def is_in_call(self) -> bool:
        return self._outermost is not None

    def release(self, reader: Check) -> None:
        """Lets go of the batch, unless a check that comes after this one has yet to read it."""
        if reader is [check for check in self.run.checks if self in check.observers][-1]:
            self.close()

    @override
    def close(self) -> None:
        self.batch, self.calls = None, {}

    def _add(self, module: nn.Module, args: Any, kwargs: Any, keeps_layout: bool) -> None:
        if module in self.calls:
            self.calls[module].count += 1
        elif len(self.calls) < _MOST_CALLS:
            try:
                args, kwargs = map_tensors((args, kwargs), Tensor.detach)
                self.calls[module] = Call(module, args, kwargs, keeps_layout)
            except (TypeError, ValueError, AttributeError, AssertionError):
                # A container that can't be rebuilt leaves its call out.
                return

    def _look_for_direct_forward(self) -> None:
        """`self.forward(x)` fires no hook, but its frame is on the stack while it runs."""
        root = self.run.module
        if root in self.calls:
            return
        code = getattr(inspect.unwrap(type(root).forward), "__code__", None)
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and frame.f_code is not code:
            frame = frame.f_back
        if frame is None or code is None:
            return
        names = code.co_varnames[: code.co_argcount]
        # An argument that was already replaced would be prepared twice.
        if frame.f_lasti <= _first_replacement(code):
            owner, *args = (frame.f_locals.get(name) for name in names)
            if owner is root:
                self._add(root, tuple(args), {}, keeps_layout=False)


def _child(module: nn.Module, name: str) -> nn.Module | None:
    # A scripted module's table of children has no `get`.
    return dict(module._modules.items()).get(name)


@lru_cache(maxsize=16)
def _first_replacement(code: CodeType) -> float:
    """The offset at which a function first assigns to one of its arguments."""
    arguments = set(code.co_varnames[: code.co_argcount])
    for instruction in dis.get_instructions(code):
        if instruction.opname.startswith(("STORE_FAST", "STORE_DEREF")):
            stored = instruction.argval
            if arguments.intersection(stored if isinstance(stored, tuple) else [stored]):
                return instruction.offset
    return math.inf
