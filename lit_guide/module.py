"""The base LightningModule."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, Self

from lightning.pytorch import LightningModule
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torchmetrics import Metric, MetricCollection
from typing_extensions import override

from lit_guide._practices import batches, rebuilding
from lit_guide._practices.default_callbacks import install_callbacks
from lit_guide._practices.optimizing import build_optimizer
from lit_guide._practices.options import Options, check_lr_and_monitor
from lit_guide._practices.state import ModuleState
from lit_guide.callbacks._support import internals
from lit_guide.seeding import generators_restored
from lit_guide.step_output import StepOutput
from lit_guide.weights import rename_like

__all__ = ["GuideModule"]


def _installing_callbacks(configure: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps `configure_callbacks`, the one hook through which all the practices get in."""

    @functools.wraps(configure)
    def configure_callbacks(self: "GuideModule") -> Any:
        returned = configure(self)
        # Only the outermost override knows every callback that the user wants.
        if type(self).configure_callbacks is configure_callbacks and internals.has_trainer(self):
            install_callbacks(self, returned)
        return returned

    return configure_callbacks


class GuideModule(LightningModule):
    """A LightningModule that applies the practices under a bare `Trainer()`. Write `step`.

    Args:
        optimizer: Builds the optimizer from the parameters. None is AdamW.
        lr: The learning rate of groups that name none. None keeps the optimizer's own.
        scheduler: Builds the scheduler from the optimizer. A `total_steps` or
            `num_training_steps` argument that is still open gets the run's length.
        scheduler_interval: How often the scheduler steps. "auto" knows those of torch's classes
            whose unit is clear.
        warmup_steps: Optimizer steps over which the rate rises linearly to the scheduled one.
        precision: Any Lightning precision. "auto" is mixed precision on CUDA, else 32-true.
        matmul_precision: Passed to `torch.set_float32_matmul_precision` for the run.
        clip_norm: The largest gradient norm. None is off.
        accumulate: Batches per optimizer step.
        monitor: The logged score that picks the best checkpoint and drives a plateau scheduler.
        monitor_mode: "min" or "max". None works it out from the metric or the name.
        seed: Governs data order, augmentation, dropout, and layers built after this constructor.
            None keeps the seed in force, or draws one.
        deterministic: Use deterministic algorithms. False turns on `cudnn.benchmark` instead.
        compile: Run `step` through `torch.compile`. A string names its backend or mode.
        channels_last: Keep 4-dimensional weights and inputs in channels_last memory format.
        guard: Add a `Guard` to the Trainer, unless it has one.
    """

    def __init__(
        self,
        *,
        optimizer: Callable[[Iterable], Optimizer] | None = None,
        lr: float | None = None,
        scheduler: Callable[[Optimizer], LRScheduler] | None = None,
        scheduler_interval: Literal["auto", "epoch", "step"] = "auto",
        warmup_steps: int = 0,
        precision: str | int = "auto",
        matmul_precision: Literal["highest", "high", "medium"] | None = None,
        clip_norm: float | None = 1.0,
        accumulate: int = 1,
        monitor: str = "val_loss",
        monitor_mode: Literal["min", "max"] | None = None,
        seed: int | None = None,
        deterministic: bool = True,
        compile: bool | str = False,
        channels_last: bool = False,
        guard: bool = True,
    ) -> None:
        super().__init__()
        check_lr_and_monitor(lr, monitor, monitor_mode)
        # Plain attributes, because Lightning's Tuner sets `lr` and Checkpoint reads the monitor.
        self.lr = lr
        self.monitor = monitor
        self.monitor_mode = monitor_mode
        options = Options(
            optimizer=optimizer,
            scheduler=scheduler,
            scheduler_interval=scheduler_interval,
            warmup_steps=warmup_steps,
            precision=precision,
            matmul_precision=matmul_precision,
            clip_norm=clip_norm,
            accumulate=accumulate,
            seed=seed,
            deterministic=deterministic,
            compile=compile,
            channels_last=channels_last,
            guard=guard,
        )
        self._guide = ModuleState(options, rebuilding.constructor_arguments(self))

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        owner = next(base for base in cls.__mro__ if "configure_callbacks" in vars(base))
        # A copy of an inherited wrapper would hide the override of a base that comes later.
        if owner is cls or not issubclass(owner, GuideModule):
            cls.configure_callbacks = _installing_callbacks(cls.configure_callbacks)  # type: ignore[method-assign]

    @override
    def __setattr__(self, name: str, value: Any) -> None:
        # Lightning sets this some forty times a step, and torch would test each value for being
        # a parameter, a layer or a buffer.
        if name == internals.RUNNING_HOOK_ATTRIBUTE:
            self.__dict__[name] = value
        else:
            super().__setattr__(name, value)

    def step(self, batch: Any) -> Tensor | StepOutput:
        """Returns the batch's mean loss, or a `StepOutput`. All stages but predict use it."""
        raise batches.missing_step(self)

    def configure_metrics(self) -> Mapping[str, Metric] | MetricCollection:
        """Returns metrics by name. Each stage and loader gets its own copy of each."""
        return {}

    def configure_parameter_groups(self) -> Iterable[Any]:
        """Returns what `optimizer` receives: parameters, or groups with settings of their own."""
        return self.parameters()

    @override
    @_installing_callbacks
    def configure_callbacks(self) -> Any:
        return []

    @override
    def configure_optimizers(self) -> Any:
        optimizer = build_optimizer(self)
        schedulers = self._guide.schedule.build(self, optimizer)
        return ([optimizer], schedulers) if schedulers else optimizer

    @override
    def training_step(self, batch: Any, batch_idx: int = 0) -> Tensor:
        output = self._guide.run_step(self, batch, "train")
        self._guide.accumulation.count = float(output.count or 0)
        return output.loss

    @override
    def clip_gradients(
        self,
        optimizer: Optimizer,
        gradient_clip_val: float | None = None,
        gradient_clip_algorithm: str | None = None,
    ) -> None:
        if self._guide.clipping.applies(self):
            self._guide.clipping.clip(self, optimizer, gradient_clip_val, gradient_clip_algorithm)
        else:
            super().clip_gradients(optimizer, gradient_clip_val, gradient_clip_algorithm)

    @override
    def lr_scheduler_step(self, scheduler: Any, metric: Any | None) -> None:
        self._guide.schedule.step(self.trainer, scheduler, metric)

    @override
    def validation_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> Tensor:
        return self._guide.run_step(self, batch, "val", dataloader_idx).loss

    @override
    def test_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> Tensor:
        return self._guide.run_step(self, batch, "test", dataloader_idx).loss

    @override
    def predict_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> Any:
        """Calls `forward` on the batch's inputs, leaving out a target if there is one."""
        return self._guide.execution.run(type(self)._guide_predict, self, batch)

    @override
    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._guide.save(checkpoint)

    @override
    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        own = self.state_dict()
        if any("_orig_mod." in name for name in (*own, *state_dict)):
            state_dict = rename_like(state_dict, own)
        return super().load_state_dict(state_dict, strict, assign)

    @classmethod
    @override
    def load_from_checkpoint(
        cls,
        checkpoint_path: Any,
        map_location: Any = None,
        hparams_file: Any = None,
        strict: bool | None = None,
        weights_only: bool | None = True,
        **kwargs: Any,
    ) -> Self:
        """Rebuilds the module and loads its weights. Call `eval()` before predicting by hand.

        A checkpoint from the command holds all that this takes. One from Python holds the
        constructor's plain arguments, so pass the others, such as `model=`, as keywords.
        """
        if weights_only is not False and hparams_file is None:
            rebuilding.check_rebuildable(cls, checkpoint_path, kwargs)
        # Seeding is for the run that trains; loading must leave the caller's generators alone.
        with generators_restored():
            return super().load_from_checkpoint(
                checkpoint_path, map_location, hparams_file, strict, weights_only, **kwargs
            )

    def _guide_predict(self, batch: Any) -> Any:
        args, kwargs = batches.forward_arguments(self, batch)
        return self(*args, **kwargs)
