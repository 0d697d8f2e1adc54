"""One Trainer call, as its checks see it, and the sending of events to them."""

import warnings
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from lightning.pytorch import LightningModule
from torch import Tensor, nn

from lit_guide.callbacks._guard.check import Check
from lit_guide.callbacks._guard.events import Listener, Observer
from lit_guide.callbacks._guard.handlers import Handlers, HandlerTable, UnprobedHandlers
from lit_guide.callbacks._support.compiled_names import uncompiled
from lit_guide.callbacks._support.loss_scaling import loss_scaler
from lit_guide.callbacks._support.namespaces import is_a
from lit_guide.callbacks.finding import Finding

_Observer = TypeVar("_Observer", bound=Observer)
_LOSSES_KEPT = 64
_SHARDED = ("FSDPStrategy", "DeepSpeedStrategy", "ModelParallelStrategy", "XLAStrategy")


class Run:
    """What checks and observers share.

    Attributes:
        trainer: The Trainer, of either namespace.
        module: The LightningModule.
        command: "fit", "validate", "test" or "predict".
        activity: "training", "the sanity check", "validation", "testing" or "prediction".
        is_probed: Whether the current training batch is part of a probe.
        is_traced: Whether it is one of the few in a probe whose calls and operations are shown.
        handlers: Who gets each event in that batch.
        batch: The current training batch, or None outside one.
        batches_started: How many training batches there have been.
        last_update: How many there had been when an optimizer last stepped.
        losses: Those since the last update, detached, each with its batch's number.
        is_busy: Whether a check is running, so that observers can leave out what it does.
        is_distributed: Whether there are other ranks to meet.
        meeting: Why the ranks are sharing: "probe", "evaluation", "epoch" or "end".
        wants_trace: A check sets this to have the next evaluation batch traced.
        operations_seen: Each traced operation's name, with the class of the module that ran it.
            When it grows, the model has taken a new path.
    """

    def __init__(self, trainer: Any, module: LightningModule, guard: Any) -> None:
        self.trainer = trainer
        self.module = module
        self.command: str = trainer.state.fn.value
        self.activity = "training" if self.command == "fit" else "setting up"
        self.is_probed = self.is_traced = self.is_busy = self.is_distributed = False
        self.wants_trace = True
        self.operations_seen: set[tuple[str, type | None]] = set()
        self.meeting = ""
        self.batch: Any = None
        self.batches_started = self.last_update = 0
        self.losses: deque[tuple[int, Tensor]] = deque(maxlen=_LOSSES_KEPT)
        self.unannounced: list[tuple[Finding, str]] = []
        self.not_checked: dict[str, str] = {}
        self.checks: list[Check] = []
        self._guard = guard
        self._observers: dict[type, Any] = {}
        self._to_close: list[Listener] = []
        table = HandlerTable(self._listeners)
        self._tables: dict[bool, dict[str, Handlers]] = {
            True: table,
            False: UnprobedHandlers(table),
        }
        self.handlers = self._tables[False]
        self._paths: dict[nn.Module, str] | None = None

    @property
    def step(self) -> int:
        return self.trainer.global_step

    @property
    def eval_split(self) -> str:
        """The command's evaluation data, as the Trainer's attributes name it."""
        return self.command if self.command in ("test", "predict") else "val"

    @property
    def scaler(self) -> Any:
        return loss_scaler(self.trainer)

    @property
    def is_sharded(self) -> bool:
        return is_a(self.trainer.strategy, *_SHARDED)

    @property
    def may_refuse_an_update(self) -> bool:
        """Whether a rule that stops runs is now watching the updates between probes."""
        return any(
            isinstance(listener, Check) and listener.severity == "error"
            for listener, _ in self._tables[False]["on_before_update"]
        )

    def neighbours(self) -> tuple[list[Any], list[Any]]:
        """The callbacks whose hooks run before the guard's, and those whose run after."""
        callbacks = self.trainer.callbacks
        place = callbacks.index(self._guard)
        return callbacks[:place], callbacks[place + 1 :]

    def path(self, module: nn.Module) -> str | None:
        """The module's name in the LightningModule, or None if it isn't registered there."""
        if self._paths is None:
            self._paths = {
                part: uncompiled(name) or type(part).__name__
                for name, part in self.module.named_modules()
            }
        return self._paths.get(module)

    def forget_paths(self) -> None:
        """For when layers may have been added or replaced."""
        self._paths = None

    def add(self, kind: type[Check], ignored_globs: list[str]) -> None:
        if self.command not in kind.commands:
            return
        if kind.needs_whole_model and self.is_sharded:
            self.not_checked[kind.rule] = "the strategy shards the model"
            return
        try:
            check = kind(self)
        except Exception as error:
            self._warn_of_failure(kind.rule, error)
            return
        check.ignored_globs = ignored_globs
        self.checks.append(check)
        self._to_close.append(check)

    def observer(self, kind: type[_Observer]) -> _Observer:
        if kind not in self._observers:
            self._observers[kind] = kind(self)
            self._to_close.append(self._observers[kind])
        return self._observers[kind]

    def remove(self, check: Check) -> None:
        self.checks = [other for other in self.checks if other is not check]
        for table in self._tables.values():
            table.clear()

    def forget_handlers(self, events: frozenset[str]) -> None:
        """For when someone starts or stops wanting these on steps that aren't probed."""
        for event in events:
            self._tables[False].pop(event, None)

    def note_unseen(self, events: Iterable[str], reason: str) -> None:
        """Has the closing summary list the rules that rely on these events."""
        for listener, _ in (pair for event in events for pair in self._tables[True][event]):
            for check in self._checks_relying_on(listener):
                self.not_checked.setdefault(check.rule, reason)

    def set_probed(self, is_probed: bool) -> None:
        self.is_probed, self.handlers = is_probed, self._tables[is_probed]

    def send(self, event: str, *arguments: Any) -> None:
        """Like `call` for each handler, but in one loop, since it runs several times a step."""
        was_busy, self.is_busy = self.is_busy, True
        try:
            for listener, handler in self.handlers[event]:
                try:
                    handler(*arguments)
                except Exception as error:
                    self.fail(listener, error)
        finally:
            self.is_busy = was_busy

    def call(self, listener: Listener, handler: Callable[..., Any], *arguments: Any) -> Any:
        """Runs a listener's code so that its failure can't reach the training."""
        was_busy, self.is_busy = self.is_busy, True
        try:
            return handler(*arguments)
        except Exception as error:
            self.fail(listener, error)
            return None
        finally:
            self.is_busy = was_busy

    def fail(self, listener: Listener, error: Exception) -> None:
        """Switches off a check, or all that depend on an observer."""
        for check in self._checks_relying_on(listener):
            self.remove(check)
            self._warn_of_failure(check.rule, error)

    def close(self) -> None:
        while self._to_close:
            listener = self._to_close.pop()
            self.call(listener, listener.close)
        self.checks = []
        for table in self._tables.values():
            table.clear()

    def _checks_relying_on(self, listener: Listener) -> list[Check]:
        return [
            check
            for check in self.checks
            if check is listener or any(listener is observer for observer in check.observers)
        ]

    def _listeners(self) -> list[Listener]:
        """The checks that are left, after the observers that they need."""
        needed = {id(observer) for check in self.checks for observer in check.observers}
        return [*(o for o in self._observers.values() if id(o) in needed), *self.checks]

    def _warn_of_failure(self, rule: str, error: Exception) -> None:
        self._guard.failed_checks.append(rule)
        self.not_checked[rule] = "the check broke"
        warnings.warn(
            f"The check {rule} failed with {error!r} and is off for this run. "
            "Training is not affected. Please report this to lit-guide.",
            stacklevel=1,
        )
