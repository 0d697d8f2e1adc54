"""Carries a GuideModule's fit across a stop."""

from typing import TYPE_CHECKING, Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import GradientAccumulationScheduler, StochasticWeightAveraging
from torch.nn.modules.batchnorm import _BatchNorm

from lit_guide._practices import carry_over, changes, layer_switches
from lit_guide._practices.table import Row
from lit_guide.callbacks._support import position, ranks
from lit_guide.callbacks._support.checkpoint_file import stamp, stamped
from lit_guide.callbacks._support.errors import InputError
from lit_guide.callbacks._support.output import say

if TYPE_CHECKING:
    from lit_guide.module import GuideModule

# Lightning doesn't repeat an epoch's start. These do their work there, and can do it twice.
_REPEATABLE = (GradientAccumulationScheduler, StochasticWeightAveraging)
_LIBRARIES = ("lightning.", "pytorch_lightning.", "lit_guide.")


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
        self._switches_at_start: layer_switches.Switches = {}
        self._saved_switches: layer_switches.Switches = {}
        self._at_cut: dict[str, Any] | None = None
        self._generators_at_exception: Any = None

    def load(self, trainer: Trainer, checkpoint: dict[str, Any]) -> None:
        if position.is_resuming(trainer):
            ours = stamped(checkpoint)
            self._resumption = position.Resumption.prepare(trainer, checkpoint)
            self._saved, self._shares = ours.get("settings", {}), ours.get("ranks", [])
            self._saved = self._saved | {
                f"{package} version": version
                for package, version in ours.get("versions", {}).items()
            }
            self._saved_switches = ours.get("layers", {})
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
        self._shares = []
        resumption.enter(trainer, lambda: self._before_first_batch(trainer))
        self._carried.start(trainer, module)
        if resumption.position.batches is not None:
            _announce_mid_epoch(trainer, module, resumption.position)

    def start_epoch(self, trainer: Trainer) -> None:
        self._carried, self._at_cut = carry_over.CarryOver({}), None
        self._switch_layers(trainer)

    def start_batch(self, trainer: Trainer) -> None:
        self._step_before_batch = trainer.global_step

    def end_batch(self, trainer: Trainer) -> None:
        self._carried.merge_sums(trainer)

    def end_epoch(self, trainer: Trainer, module: "GuideModule") -> None:
        self._carried.merge_sums(trainer)
        if position.is_cut_short(trainer):
            # Ending the epoch drops its totals, which a checkpoint saved after the fit needs.
            self._at_cut = self._collect(trainer, module)
        self._carried.log_the_rest(trainer)

    def interrupt(self, trainer: Trainer) -> None:
        """The caller is about to get its own generators back, and may then save a checkpoint."""
        self._generators_at_exception = carry_over.generators(trainer)

    def end_fit(self, trainer: Trainer) -> None:
        if self._resumption is not None:
            # The checkpoint was of a finished run, so training never started.
            self._resumption.restore_scores(trainer)

    def save(self, trainer: Trainer, module: "GuideModule", checkpoint: dict[str, Any]) -> None:
        position.save(trainer, checkpoint)
        shares = self._shares or ranks.gather(self._at_cut or self._collect(trainer, module))
        layers = self._saved_switches
        if self._switches_at_start:
            layers = layer_switches.changed_since(self._switches_at_start, trainer)
        settings = changes.in_force(self._saved, self._asked)
        stamp(checkpoint, settings=settings, ranks=shares, layers=layers)

    def _switch_layers(self, trainer: Trainer) -> None:
        """Once, after every `on_train_start`, which a resumed run goes through again."""
        if not self._switches_at_start:
            self._switches_at_start = layer_switches.read(trainer)
            layer_switches.apply(self._saved_switches, trainer)

    def _before_first_batch(self, trainer: Any) -> None:
        self._carried.restore_generators(trainer)
        self._switch_layers(trainer)
        for callback in trainer.callbacks:
            if isinstance(callback, _REPEATABLE):
                _start_epoch_again(callback, trainer)

    def _collect(self, trainer: Trainer, module: "GuideModule") -> dict[str, Any]:
        self._carried.merge_sums(trainer)
        has_stepped = self._step_before_batch != trainer.global_step
        share = carry_over.collect(trainer, module, has_stepped)
        self._carried.hand_on(share)
        if self._generators_at_exception is not None:
            share["generators"] = self._generators_at_exception
        return share


def _start_epoch_again(callback: Callback, trainer: Trainer) -> None:
    """SWA's extra epoch begins by clearing the BatchNorm statistics, now partly gathered."""
    module = trainer.lightning_module
    norms = [layer for layer in module.modules() if isinstance(layer, _BatchNorm)]
    gathered = [{name: b.clone() for name, b in norm.named_buffers()} for norm in norms]
    callback.on_train_epoch_start(trainer, module)
    for norm, buffers in zip(norms, gathered, strict=True):
        for name, buffer in norm.named_buffers():
            buffer.copy_(buffers[name])


def _has_stopped(stopper: Any) -> bool:
    return stopper.stopping_reason.name != "NOT_STOPPED"


def _announce_mid_epoch(trainer: Any, module: "GuideModule", place: position.Position) -> None:
    lines = [f"Resuming at step {trainer.global_step}, in epoch {place.epoch}."]
    if place.owed == "batch":
        lines.append("The checkpoint was saved inside a step, so that step may not repeat exactly.")
    for owner in (module, *trainer.callbacks):
        if not type(owner).on_train_epoch_start.__module__.startswith(_LIBRARIES):
            hook = f"{type(owner).__name__}.on_train_epoch_start"
            lines.append(f"{hook} isn't called again, so checkpoint what it sets.")
    if not hasattr(trainer.train_dataloader, "load_state_dict") and not trainer.is_last_batch:
        lines.append(
            f"Your own loader starts over, so up to {place.batches} of this epoch's batches repeat "
            "and as many are missed. GuideDataModule resumes exactly."
        )
    say(trainer, " ".join(lines))
