"""The rule unloadable-checkpoint."""

import os
from itertools import islice
from typing import Any

from typing_extensions import override

from lit_guide.callbacks._guard.check import Check
from lit_guide.callbacks._guard.stand_ins import Tap
from lit_guide.callbacks.checks.results.monitors import checkpoint_callbacks
from lit_guide.callbacks.checks.results.safe_loading import refused_values

_LIGHTNING = ("lightning.", "lightning_fabric.", "pytorch_lightning.")
_TUNERS_FILES = (".lr_find_", ".scale_batch_size_")


class UnloadableCheckpoint(Check):
    """The checkpoint holds a value that `torch.load(weights_only=True)` refuses.

    Why it matters:
        That is how torch loads by default, and with it `load_from_checkpoint` and `ckpt_path=`.
        Saving works, so the error comes only when the run is over or has to be resumed.

    Failing:
        from pathlib import Path

        class Model(Base):
            def __init__(self, data_dir):
                super().__init__()
                self.save_hyperparameters()

        fit(Model(Path("data")))

    Fixed:
        class Model(Base):
            def __init__(self, data_dir):
                super().__init__()
                self.save_hyperparameters()

        fit(Model("data"))

    Stays quiet on:
        Runs that save no checkpoint, values that `on_save_checkpoint` removes or converts, and
        classes that were allowed with `torch.serialization.add_safe_globals`.

    Known false alarms and misses:
        It warns of classes that only the loading program allows. It misses a checkpoint that is
        saved after `fit` has returned, and those of a sharded strategy or a custom CheckpointIO.
    """

    rule = "unloadable-checkpoint"
    _tap: "Tap | None" = None

    @override
    def on_start(self) -> None:
        strategy = self.run.trainer.strategy
        writer = strategy.checkpoint_io
        writer = getattr(writer, "checkpoint_io", None) or writer
        home = type(writer).save_checkpoint.__module__
        if self.run.is_sharded or not home.startswith((*_LIGHTNING, "lit_guide.callbacks.")):
            self.cannot_run("checkpoints aren't written by torch.save")
            return
        # A callback's hook comes before the module's, and not at all with `save_weights_only`.
        self._tap = Tap(strategy, "save_checkpoint", self._on_save)

    @override
    def on_train_start(self) -> None:
        trainer, module = self.run.trainer, self.run.module
        if self._is_sure_to_save() and not self._may_be_edited():
            owners = [owner for owner in (module, trainer.datamodule) if owner is not None]
            self._judge(
                {owner.CHECKPOINT_HYPER_PARAMS_KEY: dict(owner.hparams) for owner in owners}
            )

    @override
    def close(self) -> None:
        if self._tap is not None:
            self._tap.remove()

    def _is_sure_to_save(self) -> bool:
        trainer = self.run.trainer
        return not trainer.fast_dev_run and any(
            callback.save_last
            or (
                callback.save_top_k
                and callback.every_n_epochs == trainer.check_val_every_n_epoch == 1
            )
            for callback in checkpoint_callbacks(trainer)
        )

    def _may_be_edited(self) -> bool:
        """Whether a hook could still take the hyperparameters out, as GuideModule's does."""
        homes = (
            getattr(owner.on_save_checkpoint, "__module__", "")
            for owner in (self.run.module, *self.run.trainer.callbacks)
        )
        return not all(home.startswith((*_LIGHTNING, "lit_guide.callbacks.")) for home in homes)

    def _on_save(self, checkpoint: dict[str, Any], filepath: Any, *_: Any, **__: Any) -> None:
        is_tuners = os.path.basename(str(filepath)).startswith(_TUNERS_FILES)
        if self in self.run.checks and not is_tuners:
            self.run.call(self, self._judge, checkpoint)

    def _judge(self, checkpoint: dict[str, Any]) -> None:
        refused = (pair for pair in refused_values(checkpoint) if not self.is_ignored(pair[0]))
        if not (found := list(islice(refused, 4))):
            return
        listed = ", ".join(f"{path} ({_kind(value)})" for path, value in found[:3])
        self.report(
            found[0][0],
            f"The checkpoint holds {listed}{' and more' if found[3:] else ''}, which "
            "torch.load(weights_only=True) refuses.\n"
            "Saving works, but load_from_checkpoint and resuming will fail.",
            "save plain values (str(path), enum.value, array.tolist(), vars(namespace), a "
            "state_dict), or leave a hyperparameter out with save_hyperparameters(ignore=[...]).",
        )
        self.retire()


def _kind(value: Any) -> str:
    kind = type(value)
    return f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins.")
