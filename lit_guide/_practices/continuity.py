"""Carries a GuideModule's fit across a stop."""

from typing import TYPE_CHECKING, Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import GradientAccumulationScheduler

from lit_guide._practices import carry_over, changes
from lit_guide._practices.readiness import overrides
from lit_guide._practices.table import Row
from lit_guide.callbacks._support import position, ranks
from lit_guide.callbacks._support.checkpoint_file import stamp, stamped
from lit_guide.callbacks._support.errors import InputError
from lit_guide.callbacks._support.output import say

if TYPE_CHECKING:
    from lit_guide.module import GuideModule


class Continuity:
    """Saves what one fit needs to go on, and takes up what an earlier one saved."""

    def __init__(self, trainer: Trainer) -> None:
        self._asked = changes.of_callbacks(trainer)
        self._saved: dict[str, str] = {}
        self._resumption: position.Resumption | None = None
        self._shares: list[dict[str, Any]] = []
        self._carried = carry_over.CarryOver({})
        self._saved_step: int | None = None
        self._step_before_batch: int | None = None
        self.final_scores: dict[str, Any] = {}
        self._at_cut: dict[str, Any] | None = None

    def load(self, trainer: Trainer, checkpoint: dict[str, Any]) -> None:
        if position.is_resuming(trainer):
            ours = stamped(checkpoint)
            self._resumption = position.Resumption.prepare(trainer, checkpoint)
            self._saved, self._shares = ours.get("settings", {}), ours.get("ranks", [])
            self._saved = self._saved | {
                f"{package} version": version
                for package, version in ours.get("versions", {}).items()
            }
            self._saved_step = checkpoint.get("global_step")

    def start_fit(self, trainer: Trainer) -> None:
        self._asked |= changes.of_optimization(trainer)
        if len(set(steps := ranks.gather(self._saved_step))) > 1:
            raise InputError(
                f"The ranks resume from different steps: {steps}, where None is a fresh start. "
                "Keep the checkpoints in a folder that every machine sees."
            )
        if self._saved_step is None:
            return
        changes.refuse_misfits(self._saved, self._asked)
        if any(_has_stopped(stopper) for stopper in trainer.early_stopping_callbacks):
            trainer.should_stop = True
            say(trainer, "EarlyStopping had ended this run. To train on, resume without it.")

    def optimizer_rows(self, rows: list[Row]) -> list[Row]:
        """The start-up table's rows, unless the checkpoint is about to overrule them."""
        rates = self._saved.get("learning rate")
        if rates in (None, self._asked["learning rate"]):
            return rows
        return [Row("optimizer", f"{self._saved['optimizer']}, lr {rates}", "the checkpoint")]

    def start_training(self, trainer: Trainer, module: "GuideModule") -> None:
        self._asked |= changes.of_training(trainer, module)
        if lines := changes.report(self._saved, self._asked):
            say(trainer, "\n".join(lines))
        if (resumption := self._resumption) is None:
            return
        self._resumption = None
        # What a rank had summed up belongs to its share of the data, which a new count changes.
        if len(self._shares) == trainer.world_size:
            share = self._shares[trainer.global_rank]
            self._carried = carry_over.CarryOver(share)
            self._step_before_batch = trainer.global_step if "gradients" in share else None
        self.final_scores = self._shares[0].get("final_scores", {}) if self._shares else {}
        self._shares = []
        resumption.enter(trainer, lambda: self._before_first_batch(trainer))
        self._carried.start(trainer, module)
        if resumption.position.batches is not None:
            _announce_mid_epoch(trainer, module, resumption.position)

    def start_epoch(self) -> None:
        self._carried, self._at_cut, self.final_scores = carry_over.CarryOver({}), None, {}

    def start_batch(self, trainer: Trainer) -> None:
        self._step_before_batch = trainer.global_step

    def end_batch(self, trainer: Trainer) -> None:
        self._carried.merge_sums(trainer)

    def end_epoch(self, trainer: Trainer, module: "GuideModule") -> None:
        self._carried.merge_sums(trainer)
        if position.is_cut_short(trainer):
            # Ending the epoch drops its totals, which a checkpoint saved after the fit needs.
            self._at_cut = self._collect(trainer, module)

    def end_fit(self, trainer: Trainer) -> None:
        if self._resumption is not None:
            # The checkpoint was of a finished run, so training never started.
            self._resumption.restore_scores(trainer)

    def save(self, trainer: Trainer, module: "GuideModule", checkpoint: dict[str, Any]) -> None:
        position.save(trainer, checkpoint)
        shares = self._shares or ranks.gather(self._at_cut or self._collect(trainer, module))
        stamp(checkpoint, settings=changes.in_force(self._saved, self._asked), ranks=shares)

    def _before_first_batch(self, trainer: Any) -> None:
        self._carried.restore_generators(trainer)
        # Lightning doesn't repeat the epoch's start, where this callback does its work.
        for callback in trainer.callbacks:
            if isinstance(callback, GradientAccumulationScheduler):
                callback.on_train_epoch_start(trainer, trainer.lightning_module)

    def _collect(self, trainer: Trainer, module: "GuideModule") -> dict[str, Any]:
        has_stepped = self._step_before_batch != trainer.global_step
        return carry_over.collect(trainer, module, has_stepped)


def _has_stopped(stopper: Any) -> bool:
    return stopper.stopping_reason.name != "NOT_STOPPED"


def _announce_mid_epoch(trainer: Trainer, module: "GuideModule", place: position.Position) -> None:
    lines = [f"Resuming at step {trainer.global_step}, in epoch {place.epoch}."]
    if place.owed == "batch":
        lines.append("The checkpoint was saved inside a step, so that step may not repeat exactly.")
    if overrides(module, "on_train_epoch_start"):
        lines.append("on_train_epoch_start isn't called again, so checkpoint what it sets.")
    if not hasattr(trainer.train_dataloader, "load_state_dict") and not trainer.is_last_batch:
        lines.append(
            f"Your own loader starts over, so up to {place.batches} of this epoch's batches repeat "
            "and as many are missed. GuideDataModule resumes exactly."
        )
    say(trainer, " ".join(lines))
