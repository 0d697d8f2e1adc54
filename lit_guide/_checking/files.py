"""Sends checkpoints to a temporary folder. They are still written, as code may read them back."""

import hashlib
import os
from collections.abc import Callable
from contextlib import ExitStack
from importlib import import_module
from typing import Any

from lit_guide.callbacks import Checkpoint
from lit_guide.callbacks._support import internals
from lit_guide.callbacks._support.patching import NAMESPACES, replace, wrap
from lit_guide.callbacks.checks.results.monitors import checkpoint_callbacks


class Files:
    """Gives each path that Lightning would write to a twin in the scratch folder."""

    def __init__(self, undo: ExitStack, scratch: str) -> None:
        self._undo = undo
        self._scratch = os.path.realpath(scratch)
        self._has_saved = False

    def install(self) -> None:
        for namespace in NAMESPACES:
            home = import_module(namespace)
            wrap(self._undo, home.Trainer, "save_checkpoint", self._save)
            wrap(self._undo, home.strategies.Strategy, "remove_checkpoint", self._remove)

    def contain(self, trainer: Any) -> None:
        """Call it once `ckpt_path` is resolved, so that "last" is found where it really is."""
        root = self._twin(trainer.default_root_dir)
        os.makedirs(root, exist_ok=True)
        internals.move_root_folder(trainer, root)
        for callback in checkpoint_callbacks(trainer):
            if isinstance(callback, Checkpoint):
                # Without a folder of its own, it would write beside the file that it resumes from.
                folder = self._twin(callback._given_dirpath or "checkpoints")
                replace(self._undo, callback, "_given_dirpath", folder)
            elif callback.dirpath is not None:
                replace(self._undo, callback, "dirpath", self._twin(callback.dirpath))

    def save_on_trial(self, trainer: Any) -> None:
        """Shows the guard a checkpoint, if the run is too short for its first one."""
        savers = [c for c in checkpoint_callbacks(trainer) if c.save_top_k or c.save_last]
        if savers and not self._has_saved:
            weights_only = all(callback.save_weights_only for callback in savers)
            trainer.save_checkpoint(os.path.join(self._scratch, "trial.ckpt"), weights_only)

    def _twin(self, path: Any) -> str:
        path = os.fspath(path)
        if os.path.realpath(path).startswith(self._scratch + os.sep):
            return path
        digest = hashlib.sha256(os.fsencode(path)).hexdigest()[:12]
        return os.path.join(self._scratch, digest, os.path.basename(os.path.abspath(path)))

    def _save(
        self, original: Callable[..., None], trainer: Any, filepath: Any, *args: Any, **kwargs: Any
    ) -> None:
        self._has_saved |= not os.path.basename(filepath).startswith(".")
        original(trainer, self._twin(filepath), *args, **kwargs)

    def _remove(self, original: Callable[..., None], strategy: Any, filepath: Any) -> None:
        original(strategy, self._twin(filepath))
