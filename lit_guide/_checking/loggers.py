"""Keeps loggers from writing to the project, and from starting at all if they may be remote."""

import inspect
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from importlib import import_module
from typing import Any

from lit_guide.callbacks._support.patching import NAMESPACES, replace, wrap
from lit_guide.callbacks.checks.results.monitors import is_a

_LOCAL = ("TensorBoardLogger", "CSVLogger")
# Code calls these on the module, and counts on the logger to have started a run.
_WANDB_RUN = ("run", "config", "summary", "log", "watch", "save", "define_metric", "log_artifact")


class Inert:
    """Takes any call, attribute, item or `with`, and does nothing. As a path, it is `folder`."""

    def __init__(self, folder: str) -> None:
        self._folder = folder

    def __fspath__(self) -> str:
        return self._folder

    def __getattr__(self, name: str) -> "Inert":
        if name.startswith("__"):
            raise AttributeError(name)
        return self

    def _itself(self, *args: Any, **kwargs: Any) -> "Inert":
        return self

    def _nothing(self, *args: Any) -> None:
        pass

    __call__ = __getitem__ = __enter__ = __add__ = __radd__ = _itself
    __setitem__ = __exit__ = _nothing

    def __iter__(self) -> Iterator[Any]:
        return iter(())

    def __repr__(self) -> str:
        return "check"


class Loggers:
    """Acts on each logger as it is built, since scripts use theirs before there is a Trainer."""

    def __init__(self, undo: ExitStack, scratch: str) -> None:
        self._undo = undo
        self._folder = os.path.join(scratch, "logs")
        os.makedirs(self._folder, exist_ok=True)

    def install(self) -> None:
        for namespace in NAMESPACES:
            home = import_module(f"{namespace}.loggers")
            for kind in _descendants(home.Logger):
                self._intercept(kind)
            on_subclass = classmethod(lambda kind, **_: self._intercept(kind))
            replace(self._undo, home.Logger, "__init_subclass__", on_subclass)

    def contain(self, trainer: Any) -> None:
        """For loggers that were built before the check began, or without a constructor."""
        trainer.loggers = [
            logger if self._is_contained(logger) else self._stand_in(logger)
            for logger in trainer.loggers
        ]

    def _is_contained(self, logger: Any) -> bool:
        is_ours = getattr(type(logger), "_is_inert", False)
        return is_ours or (_is_local(type(logger)) and logger.save_dir == self._folder)

    def _stand_in(self, logger: Any) -> Any:
        return object.__new__(self._inert_class(type(logger)))

    def _intercept(self, kind: type) -> None:
        if "__init__" in vars(kind):
            wrap(self._undo, kind, "__init__", self._build)

    def _build(
        self, original: Callable[..., None], logger: Any, /, *args: Any, **kwargs: Any
    ) -> None:
        if not _is_local(type(logger)):
            self._make_inert(logger)
            return
        call = inspect.signature(original).bind(logger, *args, **kwargs)
        call.arguments["save_dir"] = self._folder
        # Joined to the folder, an absolute path or ".." would lead out of it.
        for part in ("name", "version", "sub_dir"):
            if isinstance(value := call.arguments.get(part), str | os.PathLike):
                call.arguments[part] = "".join(c if c.isalnum() else "_" for c in os.fspath(value))
        original(*call.args, **call.kwargs)

    def _make_inert(self, logger: Any) -> None:
        logger.__class__ = self._inert_class(type(logger))
        if is_a(logger, "WandbLogger") and (wandb := sys.modules.get("wandb")):
            for name in _WANDB_RUN:
                replace(self._undo, wandb, name, Inert(self._folder))

    def _inert_class(self, kind: type) -> type:
        """A subclass, so that the script's `isinstance` takes the branch that it normally takes."""
        plain: dict[str, Any] = {"name": "check", "version": 0, "group_separator": "/"}
        plain |= dict.fromkeys(("save_dir", "root_dir", "log_dir"), self._folder)

        def attribute(logger: Any, name: str) -> Any:
            if name in ("__class__", "__dict__", "__reduce_ex__"):
                return object.__getattribute__(logger, name)
            if name.startswith("__"):
                raise AttributeError(name)
            return plain.get(name, Inert(self._folder))

        members = {
            "_is_inert": True,
            "__module__": __name__,
            "__getattribute__": attribute,
            "__setattr__": lambda *_: None,
            "__del__": lambda _: None,
            "__reduce_ex__": lambda *_: (Inert, (self._folder,)),
        }
        return type(kind)(kind.__name__, (kind,), members)


def _is_local(kind: type) -> bool:
    """A subclass of one may upload, or write to a place of its own."""
    return kind.__name__ in _LOCAL and kind.__module__.startswith(NAMESPACES)


def _descendants(base: type) -> set[type]:
    children: list[type] = base.__subclasses__()
    return {kind for child in children for kind in (child, *_descendants(child))}
