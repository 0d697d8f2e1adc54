"""Keeps the best and the latest state of a run."""

import math
import os
import uuid
from pathlib import Path
from typing import Any, Literal
from weakref import proxy

import torch
from lightning.pytorch import LightningModule, Trainer
from typing_extensions import override

from lit_guide.callbacks._support import lineage, monitor, position, run_folder
from lit_guide.callbacks._support.checkpoint_file import check_reads, stamp, stamped
from lit_guide.callbacks._support.errors import InputError, SaveError, check_choice, check_integer
from lit_guide.callbacks._support.namespaces import ModelCheckpoint
from lit_guide.callbacks._support.output import say
from lit_guide.callbacks._support.save_points import SavePoints


class Checkpoint(ModelCheckpoint):
    """Writes best.ckpt when the monitor improves, and last.ckpt after every epoch.

    On SIGTERM it writes last.ckpt at the next optimizer step, and exits with 143.

    Args:
        dirpath: The folder to write to. A fresh run refuses one that holds checkpoints.
            None takes a new numbered folder.
        monitor: The logged score that picks the best. None takes the module's `monitor`, or else
            "val_loss". With several validation loaders, the first counts.
        mode: "min" or "max". None asks the metric's `higher_is_better`, and takes "min" for a
            name that ends in "loss".
        every_n_steps: Also write last.ckpt after every so many optimizer steps.
    """

    monitor: str
    # The command adds a Checkpoint to plain modules too, which never promised a val_loss.
    _insists_on_monitor = True

    def __init__(
        self,
        dirpath: str | Path | None = None,
        monitor: str | None = None,
        mode: Literal["min", "max"] | None = None,
        every_n_steps: int | None = None,
    ) -> None:
        check_choice("mode", mode, ("min", "max", None))
        if every_n_steps is not None:
            check_integer("every_n_steps", every_n_steps, minimum=1)
        super().__init__(dirpath, monitor=monitor or "val_loss", mode=mode or "min", save_last=True)
        self.every_n_steps = every_n_steps
        self._given_dirpath = None if self.dirpath is None else str(self.dirpath)
        self._given_monitor = monitor
        self._given_mode = mode
        self._knows_mode = False
        self._home: lineage.Home | None = None
        self._fitted: tuple[int, int] | None = None
        self._resumed: dict[str, Any] = {}
        self._resumption: position.Resumption | None = None
        self._points: SavePoints | None = None
        self._score_to_beat: float | None = None
        self._judged: torch.Tensor | None = None
        self._has_validated = False
        self._said_last_only = False

    @property
    @override
    def state_key(self) -> str:
        # The inherited key holds the mode, which is only worked out during the run.
        return f"lit_guide.Checkpoint({self._given_monitor or ''})"

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        check_reads(trainer)
        modules_monitor = getattr(pl_module, "monitor", None)
        self.monitor = self._given_monitor or (
            modules_monitor if isinstance(modules_monitor, str) else "val_loss"
        )
        self._knows_mode = self._has_validated = self._said_last_only = False
        self._resumed, self._resumption = {}, None
        saves = stage == "fit" and not _is_dev_run(trainer)
        self._points = SavePoints(self._save_last, self.every_n_steps) if saves else None
        if stage == "fit":
            # Only the same Trainer, going on with the same module, is still the same run.
            earlier, self._fitted = self._fitted, (id(trainer), id(pl_module))
            if trainer.global_step == 0 or earlier != self._fitted:
                self._home = None

    @override
    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if position.is_resuming(trainer):
            self._home, self._resumed = None, stamped(checkpoint).get("run", {})
            self._resumption = position.Resumption.prepare(trainer, checkpoint)

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restores nothing: the best score is read from best.ckpt, which may be the newer file."""

    @override
    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.strategy.restore_checkpoint_after_setup:
            self._settle(trainer)

    @override
    def on_sanity_check_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._points is not None:
            self._points.listen(trainer)

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._settle(trainer)
        if (resumption := self._resumption) is not None:
            self._resumption = None
            resumption.enter(trainer)
            # Only a score from the very last batch can still belong to these weights.
            if resumption.position.batches is None or resumption.position.owed != "plateau":
                self._judged = monitor.logged_score(trainer, self.monitor)
        if self._points is not None:
            self._points.start_training(trainer)

    @override
    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._points is not None:
            self._points.start_epoch(trainer)

    @override
    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        """Saves nothing yet: the module's own hook comes after this one."""

    @override
    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn != "fit":
            return
        # Now, because the Metric objects that validation logged are out of reach later.
        self._learn_mode(trainer, pl_module)
        if trainer.sanity_checking:
            if monitor.would_have_logged(trainer, pl_module, self.monitor):
                self._require_score(trainer)
            return
        self._has_validated = True
        if not position.is_epochs_last_batch(trainer):
            if monitor.needs_validation(self.monitor):
                self._require_score(trainer)
            self._save_if_best(trainer)
            if self._points is not None:
                self._points.save_soon()

    @override
    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # last.ckpt is written whatever is wrong with the monitor, so the epoch isn't lost.
        try:
            self._learn_mode(trainer, pl_module)
            if not self._writes_last_only(trainer):
                if self._has_validated or not monitor.has_validation(trainer):
                    self._require_score(trainer)
                self._save_if_best(trainer)
            elif not self._said_last_only and not _is_dev_run(trainer):
                self._said_last_only = True
                say(trainer, "There is no validation, so only last.ckpt is written.")
        except InputError:
            if self._points is not None:
                self._points.save(trainer)
            raise
        if self._points is not None:
            self._points.end_epoch(trainer)

    @override
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._points is None:
            return
        if self._judged is not None and not self.best_model_path:
            say(trainer, f"{self.monitor} was never finite, so there is no best.ckpt.")
        self._points.end_training(trainer)

    @override
    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        position.BatchEnds.detach_all(trainer)

    @override
    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        position.save(trainer, checkpoint)
        if self._home is not None:
            best = None if self.best_model_score is None else float(self.best_model_score)
            record = {"id": self._home.run_id, "monitor": self.monitor, "best_score": best}
            record["mode"] = self.mode if self._knows_mode else self._home.best_mode
            record |= {"folder": self._home.folder, "score_to_beat": self._score_to_beat}
            datamodule = trainer.datamodule  # type: ignore[attr-defined]
            stamp(checkpoint, run=record, classes=lineage.run_classes(pl_module, datamodule))

    @override
    def _find_last_checkpoints(self, trainer: Trainer) -> set[str]:
        """What `ckpt_path="last"` chooses from. A run killed early may have only a best.ckpt."""
        found = super()._find_last_checkpoints(trainer)
        if found or self.dirpath is None:
            return found
        return {os.path.join(self.dirpath, run_folder.BEST)}

    def _settle(self, trainer: Trainer) -> None:
        """Picks the folder on rank 0, and tells every rank of it or of the refusal."""
        if self._home is not None or _is_dev_run(trainer):
            return
        outcome: lineage.Home | InputError | None = None
        if trainer.is_global_zero:
            try:
                outcome = self._find_home(trainer)
            except InputError as refusal:
                outcome = refusal
        outcome = trainer.strategy.broadcast(outcome)
        if isinstance(outcome, InputError):
            raise outcome
        assert outcome is not None
        self._home, self.dirpath, self._judged = outcome, outcome.folder, None
        last = os.path.join(outcome.folder, run_folder.LAST)
        self.last_model_path = last if run_folder.exists(last) else ""
        self._record_best(outcome.best_score, outcome.score_to_beat)

    def _find_home(self, trainer: Trainer) -> lineage.Home:
        if "id" not in self._resumed:
            return lineage.fresh_home(trainer, uuid.uuid4().hex, self._given_dirpath)
        resumed = str(trainer.ckpt_path)
        origin = os.path.dirname(resumed if "://" in resumed else os.path.abspath(resumed))
        if os.path.basename(resumed).startswith("hpc_ckpt_"):
            # Lightning's SLURM requeueing saves into default_root_dir, away from the run's files.
            origin = self._resumed.get("folder", origin)
        return lineage.resumed_home(
            trainer, self._resumed["id"], self.monitor, self._given_dirpath, origin
        )

    def _writes_last_only(self, trainer: Trainer) -> bool:
        # A hook may evaluate by hand, and log the score without a validation loop.
        return (
            monitor.needs_validation(self.monitor)
            and not monitor.has_validation(trainer)
            and monitor.logged_score(trainer, self.monitor) is None
        )

    def _require_score(self, trainer: Trainer) -> None:
        if self._insists_on_monitor and monitor.logged_score(trainer, self.monitor) is None:
            raise monitor.not_logged(self.monitor, trainer.callback_metrics)

    def _learn_mode(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._knows_mode or monitor.logged_score(trainer, self.monitor) is None:
            return
        mode = self._given_mode or monitor.known_direction(pl_module, self.monitor)
        if mode is None:
            raise monitor.unknown_direction(self.monitor)
        if self._home is not None and self._home.best_mode not in (None, mode):
            raise InputError(
                f"{self.best_model_path} was chosen with mode={self._home.best_mode!r}, so "
                f"mode={mode!r} would replace it. Keep the earlier mode, or move that file away."
            )
        self.mode, self._knows_mode = mode, True

    def _save_if_best(self, trainer: Trainer) -> None:
        logged = monitor.logged_score(trainer, self.monitor)
        # Lightning keeps showing the same tensor until the score is logged again.
        if logged is None or logged is self._judged:
            return
        self._judged = logged
        score = trainer.strategy.broadcast(float(logged))
        self.current_score = torch.tensor(score, dtype=torch.float64)
        if not math.isfinite(score) or self._points is None:
            return
        best = None if self.best_model_score is None else float(self.best_model_score)
        earlier = (best, self._score_to_beat)
        # A score that only a stop has brought about doesn't bar those of the resumed run.
        is_extra = self._points.has_saved_stop
        bar = best if is_extra else self._score_to_beat
        if bar is None or (score < bar if self.mode == "min" else score > bar):
            self._record_best(score, self._score_to_beat if is_extra else score)
            try:
                self._save(trainer, self.best_model_path)
            except SaveError:
                self._record_best(*earlier)
                raise

    def _record_best(self, score: float | None, score_to_beat: float | None) -> None:
        self._score_to_beat = score_to_beat
        if score is None:
            self.best_model_score, self.best_model_path, self.best_k_models = None, "", {}
        else:
            self.best_model_score = self.kth_value = torch.tensor(score, dtype=torch.float64)
            self.best_model_path = os.path.join(str(self.dirpath), run_folder.BEST)
            self.best_k_models = {self.best_model_path: self.best_model_score}
        self.kth_best_model_path = self.best_model_path

    def _save_last(self, trainer: Trainer) -> str:
        self.last_model_path = os.path.join(str(self.dirpath), run_folder.LAST)
        self._save(trainer, self.last_model_path)
        return self.last_model_path

    def _save(self, trainer: Trainer, path: str) -> None:
        failure = None
        try:
            trainer.save_checkpoint(path, weights_only=False)
        except SaveError as error:
            # The other ranks wait at the save's barrier, and must fail for the same reason.
            trainer.strategy.barrier()
            failure = error
        if failure := trainer.strategy.broadcast(failure):
            raise failure
        if trainer.is_global_zero:
            for logger in trainer.loggers:
                logger.after_save_checkpoint(proxy(self))


def _is_dev_run(trainer: Trainer) -> bool:
    return bool(trainer.fast_dev_run)  # type: ignore[attr-defined]
