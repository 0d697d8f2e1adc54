"""The callback that applies a GuideModule's practices, in the order that Lightning calls it."""

from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import torch
from lightning.pytorch import Callback, Trainer
from torch import Tensor
from torch.optim import Optimizer
from typing_extensions import override

from lit_guide._loading.loader import KeyedLoader
from lit_guide._practices import distribution, own_scores, readiness, table
from lit_guide._practices.accumulation import can_weight
from lit_guide._practices.batches import batch_size
from lit_guide._practices.clipping import unscale_for_fused
from lit_guide._practices.continuity import Continuity
from lit_guide._practices.global_flags import set_flags
from lit_guide._practices.modes import wake_trainable_parts
from lit_guide._practices.optimizing import optimizer_rows
from lit_guide._practices.trainer_settings import TrainerSettings
from lit_guide.callbacks._support import internals, position
from lit_guide.callbacks._support.checkpoint_file import check_reads, stamped
from lit_guide.callbacks._support.output import say

if TYPE_CHECKING:
    from lit_guide.module import GuideModule


class Conductor(Callback):
    """Does the work here rather than in the module's hooks, which users override freely."""

    def __init__(self) -> None:
        self.settings = TrainerSettings()
        self.added_guard: Callback | None = None
        # None while the Trainer runs a module that isn't ours, or nothing.
        self._module: GuideModule | None = None
        self._cleanup = ExitStack()
        self._rows: list[table.Row] = []
        self._shown: list[table.Row] = []
        self._batch: Any = None
        self._before_filler: own_scores.BeforeFiller | None = None
        # Outlasts its fit, for a checkpoint that the user saves afterwards.
        self._continuity: Continuity | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_module": None, "_cleanup": ExitStack(), "_batch": None}

    @override
    def setup(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        self._finish()
        self.settings.take_back(trainer)
        if not hasattr(pl_module, "_guide"):
            return
        module: GuideModule = pl_module
        self._module, state = module, module._guide
        readiness.check_module(module, stage)
        readiness.check_data(trainer, stage)
        check_reads(trainer)
        state.scores.reset()
        state.built_optimizer = False
        if stage == "fit":
            state.seed.start_fit(trainer, self._cleanup)
        self._rows = self.settings.apply(trainer, module)
        self._rows += set_flags(state.options, state.named_trainer_arguments, self._cleanup)
        if stage == "fit":
            self._continuity = Continuity(trainer)
            state.accumulate_at_start = trainer.accumulate_grad_batches
            is_deterministic = torch.are_deterministic_algorithms_enabled()
            self._rows += distribution.prepare_strategy(trainer, is_deterministic)
        self._rows += state.execution.rows()
        state.execution.convert_weights(module)

    @override
    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: Any, checkpoint: dict[str, Any]
    ) -> None:
        if self._module is not None and trainer.state.fn == "fit":
            self._module._guide.seed.resume(trainer, stamped(checkpoint).get("seed"))
            self._fit.load(trainer, checkpoint)

    @override
    def on_fit_start(self, trainer: Trainer, pl_module: Any) -> None:
        if (module := self._module) is None:
            return
        state = module._guide
        readiness.check_optimizer_options(module)
        self._fit.start_fit(trainer)
        distribution.sync_again_at_the_bar(trainer, self._cleanup)
        # Again, for layers that the module's own setup or configure_model has built since.
        state.execution.convert_weights(module)
        self._rows = self.settings.spare_line_search(trainer, module, self._rows)
        self._show(
            trainer,
            [
                state.seed.row(is_fresh=not trainer.global_step and trainer.ckpt_path is None),
                *readiness.data_rows(trainer),
                *self._fit.optimizer_rows(optimizer_rows(trainer, module)),
                *state.schedule.rows(trainer, module),
                *self._rows,
                *wake_trainable_parts(module),
            ],
        )

    @override
    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        if self._module is not None:
            self._module._guide.schedule.check(trainer, self._module)
            self._start_epoch(trainer, self._module)
            if isinstance(loader := trainer.train_dataloader, KeyedLoader):
                self._cleanup.enter_context(loader.following(trainer))
            self._fit.start_training(trainer, self._module)

    @override
    def on_train_epoch_start(self, trainer: Trainer, pl_module: Any) -> None:
        if self._module is not None:
            self._start_epoch(trainer, self._module)
            self._fit.start_epoch(trainer)

    @override
    def on_train_batch_start(
        self, trainer: Trainer, pl_module: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._module is not None:
            self._module._guide.seed.start_batch(trainer, batch_idx)
            self._module._guide.has_run_backward = False
            self._start_batch(trainer, self._module, batch_idx)
            self._fit.start_batch(trainer)
            self._batch = batch

    @override
    def on_before_backward(self, trainer: Trainer, pl_module: Any, loss: Tensor) -> None:
        if self._module is not None and can_weight(trainer, self._module):
            self._module._guide.has_run_backward = True
            accumulation = self._module._guide.accumulation
            if self._module._guide.is_filler:
                accumulation.count = 0
            elif accumulation.count is None:
                # The user's own training_step has taken the place of `step`.
                accumulation.count = batch_size(self._batch) or 1
            accumulation.weigh(trainer, loss)

    @override
    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: Any, optimizer: Optimizer
    ) -> None:
        if self._module is not None and can_weight(trainer, self._module):
            self._module._guide.accumulation.close_if_open(trainer)
            unscale_for_fused(trainer, optimizer)
            self._module._guide.schedule.before_optimizer_step(trainer)

    @override
    def on_train_batch_end(
        self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._batch = None
        if self._module is not None:
            self._end_batch(trainer, self._module)
            self._fit.end_batch(trainer)
            if internals.is_logging_step(trainer):
                self._module._guide.scores.log_latest_loss(self._module)

    @override
    def on_validation_start(self, trainer: Trainer, pl_module: Any) -> None:
        self._start_evaluation(trainer, "val")
        if self._module is not None and trainer.state.fn == "fit":
            # Inside an accumulation window, each rank would score its own BatchNorm statistics.
            internals.share_buffers(trainer)

    @override
    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if self._module is not None:
            self._start_batch(trainer, self._module, batch_idx, dataloader_idx)

    @override
    def on_validation_batch_end(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        if self._module is not None:
            self._end_batch(trainer, self._module)

    on_test_batch_start = on_validation_batch_start
    on_test_batch_end = on_validation_batch_end

    @override
    def on_validation_epoch_end(self, trainer: Trainer, pl_module: Any) -> None:
        if self._module is not None:
            self._module._guide.scores.log(self._module, "val")

    @override
    def on_validation_end(self, trainer: Trainer, pl_module: Any) -> None:
        if self._module is not None and trainer.state.fn == "fit" and not trainer.sanity_checking:
            self._module._guide.schedule.step_plateau(trainer, self._module, "step")

    @override
    def on_train_epoch_end(self, trainer: Trainer, pl_module: Any) -> None:
        if self._module is not None:
            readiness.check_manual_steps(trainer, self._module)
            self._fit.end_epoch(trainer, self._module)
            self._module._guide.scores.log(self._module, "train")
            if not position.is_cut_short(trainer):
                self._module._guide.schedule.step_plateau(trainer, self._module, "epoch")
            distribution.sync_logged_scores(trainer)

    @override
    def on_fit_end(self, trainer: Trainer, pl_module: Any) -> None:
        if self._module is not None:
            readiness.check_training_data(trainer)
            self._fit.end_fit(trainer)

    @override
    def on_test_start(self, trainer: Trainer, pl_module: Any) -> None:
        self._start_evaluation(trainer, "test")

    @override
    def on_test_epoch_end(self, trainer: Trainer, pl_module: Any) -> None:
        if self._module is not None:
            self._module._guide.scores.log(self._module, "test")

    @override
    def on_predict_start(self, trainer: Trainer, pl_module: Any) -> None:
        self._start_evaluation(trainer, "predict")

    @override
    def on_predict_epoch_end(self, trainer: Trainer, pl_module: Any) -> None:
        distribution.drop_filler_predictions(trainer)

    @override
    def on_predict_end(self, trainer: Trainer, pl_module: Any) -> None:
        # After the prediction writers, which expect each rank's own batches.
        distribution.gather_predictions(trainer)

    @override
    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: Any, checkpoint: dict[str, Any]
    ) -> None:
        # The module's own hook does the same, for `save_weights_only`, where this one isn't called.
        if hasattr(pl_module, "_guide"):
            pl_module._guide.save(checkpoint)
            if self._continuity is not None:
                self._continuity.save(trainer, pl_module, checkpoint)

    @override
    def on_exception(self, trainer: Trainer, pl_module: Any, exception: BaseException) -> None:
        if self._module is not None and self._continuity is not None and trainer.state.fn == "fit":
            self._continuity.interrupt(trainer)
        self._finish()

    @override
    def teardown(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        # Not on an exception, after which a checkpoint may be saved that needs the totals.
        if self._module is not None:
            self._module._guide.scores.reset()
        self._finish()

    @property
    def _fit(self) -> Continuity:
        assert self._continuity is not None
        return self._continuity

    def _start_epoch(self, trainer: Trainer, module: "GuideModule") -> None:
        module._guide.scores.discard("train")
        module._guide.accumulation.reset()
        module._guide.seed.start_epoch(trainer)

    def _start_batch(self, trainer: Trainer, module: "GuideModule", *place: int) -> None:
        module._guide.is_filler = distribution.is_filler(trainer, *place)
        self._before_filler = own_scores.BeforeFiller(trainer) if module._guide.is_filler else None

    def _end_batch(self, trainer: Trainer, module: "GuideModule") -> None:
        module._guide.is_filler = False
        if self._before_filler is not None:
            self._before_filler.restore(trainer)
        if trainer.world_size > 1:
            own_scores.keep_counts_exact(trainer)

    def _start_evaluation(self, trainer: Trainer, stage: str) -> None:
        if self._module is None:
            return
        self._module._guide.scores.discard(stage)
        if trainer.state.fn != "fit":
            self._module._guide.execution.convert_weights(self._module)
            if any(row not in self._shown for row in self._rows):
                self._show(trainer, self._rows)

    def _show(self, trainer: Trainer, rows: list[table.Row]) -> None:
        self._shown = rows
        say(trainer, table.render(rows))

    def _finish(self) -> None:
        if self._module is not None:
            self._module._guide.is_filler = False
        self._module = self._batch = self._before_filler = None
        self._cleanup.close()
