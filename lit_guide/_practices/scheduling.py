"""Builds the schedulers, and steps each at its own pace."""

import functools
import inspect
import math
from collections.abc import Callable
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

from lightning.pytorch import Trainer
from torch import Tensor
from torch.optim import Optimizer, lr_scheduler
from torch.optim.lr_scheduler import OneCycleLR, ReduceLROnPlateau

from lit_guide._practices.options import Options
from lit_guide._practices.table import Row
from lit_guide._practices.warmup import Warmup
from lit_guide.callbacks._support import internals, monitor
from lit_guide.callbacks._support.errors import InputError
from lit_guide.callbacks._support.loss_scaling import loss_scaler
from lit_guide.callbacks._support.output import say

if TYPE_CHECKING:
    from lit_guide.module import GuideModule

_BY_STEP = (OneCycleLR, lr_scheduler.CyclicLR)
_BY_EPOCH = (
    lr_scheduler.StepLR,
    lr_scheduler.MultiStepLR,
    lr_scheduler.ExponentialLR,
    lr_scheduler.CosineAnnealingLR,
    lr_scheduler.CosineAnnealingWarmRestarts,
    ReduceLROnPlateau,
)
_LENGTH_ARGUMENTS = {"total_steps", "num_training_steps"}


class Schedule:
    """The module's scheduler and its warm-up."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._scale_before_step: float | None = None
        self._judged: Tensor | None = None

    def build(self, module: "GuideModule", optimizer: Optimizer) -> list[dict[str, Any]]:
        """Returns Lightning's scheduler configs."""
        configs: list[dict[str, Any]] = []
        if self._options.scheduler is not None:
            scheduler = _build_scheduler(self._options.scheduler, module, optimizer)
            # Lightning would step a plateau scheduler after the checkpoint is saved, and on a
            # stale score. Told that it is none, Lightning passes no metric and `step` skips it.
            interval = self._interval(scheduler)
            configs.append(
                {"scheduler": scheduler, "interval": interval, "reduce_on_plateau": False}
            )
        if self._options.warmup_steps:
            warmup = Warmup(optimizer, int(self._options.warmup_steps))
            configs.append({"scheduler": warmup, "interval": "step"})
        return configs

    def rows(self, trainer: Trainer, module: "GuideModule") -> list[Row]:
        rows = []
        for config in trainer.lr_scheduler_configs:
            scheduler = config.scheduler
            source = "module" if module.automatic_optimization else "yours to step, when manual"
            if isinstance(scheduler, Warmup):
                rows.append(Row("warmup_steps", str(scheduler.steps), source))
            else:
                value = f"{type(scheduler).__name__}, by {config.interval}"
                rows.append(Row("scheduler", value, source))
        return rows

    def check(self, trainer: Trainer, module: "GuideModule") -> None:
        """Raises now what would otherwise end the run later."""
        for config in trainer.lr_scheduler_configs:
            cycle, steps = config.scheduler, trainer.estimated_stepping_batches
            by_step = config.interval == "step" and module.automatic_optimization
            if isinstance(cycle, OneCycleLR) and by_step and cycle.total_steps < steps < math.inf:
                raise InputError(
                    f"OneCycleLR ends after {cycle.total_steps} steps, but this run has {steps}. "
                    "Leave total_steps out to have it filled in; a finished cycle can't be resumed."
                )
        warmup = self._options.warmup_steps
        if warmup and not trainer.fast_dev_run:  # type: ignore[attr-defined]
            steps = trainer.estimated_stepping_batches
            if 0 < steps < warmup:
                say(
                    trainer,
                    f"warning: the run has {steps} steps and warmup_steps is {warmup}, so the rate "
                    "never reaches its full value. Lower warmup_steps, or train for longer.",
                )
        if _own_plateau_schedulers(trainer, ("step",)) and not monitor.has_validation(trainer):
            raise InputError(
                "With scheduler_interval='step', ReduceLROnPlateau steps after each validation, "
                "and there is no validation. Use scheduler_interval='epoch'."
            )
        for scheduler in _own_plateau_schedulers(trainer, ("epoch",)):
            name = getattr(scheduler, "monitor", module.monitor)
            if monitor.needs_validation(name) and not monitor.has_validation(trainer):
                raise InputError(
                    f"ReduceLROnPlateau follows {name!r}, but there is no validation. Add "
                    "validation data, or pass monitor='train_loss'."
                )

    def before_optimizer_step(self, trainer: Trainer) -> None:
        scaler = loss_scaler(trainer) if trainer.lr_scheduler_configs else None
        self._scale_before_step = None if scaler is None else scaler.get_scale()

    def step(self, trainer: Trainer, scheduler: Any, metric: Any | None) -> None:
        if isinstance(scheduler, ReduceLROnPlateau) and metric is None:
            return
        configs = trainer.lr_scheduler_configs
        by_step = any(c.scheduler is scheduler and c.interval == "step" for c in configs)
        if by_step and metric is None and self._scaler_skipped(trainer):
            return
        warmup = next((c.scheduler for c in configs if isinstance(c.scheduler, Warmup)), scheduler)
        with nullcontext() if warmup is scheduler else warmup.lifted():
            scheduler.step(*(() if metric is None else (metric,)))

    def step_plateau(self, trainer: Trainer, module: "GuideModule", interval: str) -> None:
        """Steps on a score that the scheduler hasn't seen, if there is one."""
        for scheduler in _own_plateau_schedulers(trainer, (interval,)):
            name = getattr(scheduler, "monitor", module.monitor)
            score = monitor.logged_score(trainer, name)
            if score is None and module._guide.scores.has_reported(name):
                raise monitor.not_logged(name, trainer.callback_metrics)
            if score is not None and score is not self._judged:
                self._judged = score
                _follow_direction(scheduler, module, name)
                self.step(trainer, scheduler, trainer.strategy.broadcast(float(score)))

    def judged_name(self, trainer: Trainer) -> str | None:
        """The name of the latest score, if a plateau scheduler has already stepped on it."""
        scores = internals.latest_scores(trainer).items()
        return next((name for name, score in scores if score is self._judged), None)

    def mark_judged(self, trainer: Trainer, name: str | None) -> None:
        self._judged = internals.latest_scores(trainer).get(name or "")

    def _scaler_skipped(self, trainer: Trainer) -> bool:
        # The scale falls exactly when the scaler has skipped the optimizer's step.
        before, scaler = self._scale_before_step, loss_scaler(trainer)
        return before is not None and scaler is not None and scaler.get_scale() < before

    def _interval(self, scheduler: Any) -> str:
        if self._options.scheduler_interval != "auto":
            return self._options.scheduler_interval
        if isinstance(scheduler, _BY_STEP + _BY_EPOCH):
            return "step" if isinstance(scheduler, _BY_STEP) else "epoch"
        raise InputError(
            f"Can't tell whether this {type(scheduler).__name__} counts epochs or optimizer steps. "
            "Pass scheduler_interval='step' (as Hugging Face warm-ups need) or 'epoch'."
        )


def _build_scheduler(build: Callable[..., Any], module: "GuideModule", optimizer: Optimizer) -> Any:
    length = {name: _run_length(module.trainer, name) for name in _open_length_arguments(build)}
    try:
        scheduler = build(optimizer, **length)
    except (TypeError, ValueError) as error:
        advice = "Check its arguments."
        if "total_steps" in str(error):
            advice = "Pass it as partial(OneCycleLR, max_lr=...) to have total_steps filled in."
        raise InputError(f"The scheduler can't be built: {error}. {advice}") from error
    if not hasattr(scheduler, "step") or getattr(scheduler, "optimizer", None) is not optimizer:
        raise InputError(
            f"`scheduler` returned a {type(scheduler).__name__}. It must take the optimizer and "
            "return its scheduler, as partial(StepLR, step_size=10) does."
        )
    return scheduler


def _open_length_arguments(build: Callable[..., Any]) -> set[str]:
    given: dict[str, Any] = {}
    if isinstance(build, functools.partial):
        # From a config, the class is the first argument of jsonargparse's own builder.
        given = build.keywords
        build = next((arg for arg in build.args if isinstance(arg, type)), build.func)
    if given.get("epochs") is not None and given.get("steps_per_epoch") is not None:
        return set()
    accepted = _LENGTH_ARGUMENTS.intersection(inspect.signature(build).parameters)
    return {name for name in accepted if given.get(name) is None}


def _run_length(trainer: Trainer, argument: str) -> int:
    steps = trainer.estimated_stepping_batches
    if not 0 < steps < math.inf:
        raise InputError(
            f"The scheduler needs {argument}, and this run's length isn't known. Set the "
            f"Trainer's max_steps, or give the scheduler its {argument}."
        )
    return int(steps)


def _own_plateau_schedulers(trainer: Trainer, intervals: tuple[str, ...]) -> list[Any]:
    return [
        config.scheduler
        for config in trainer.lr_scheduler_configs
        if isinstance(config.scheduler, ReduceLROnPlateau)
        and not config.reduce_on_plateau
        and config.interval in intervals
        and trainer.lightning_module.automatic_optimization
    ]


def _follow_direction(scheduler: Any, module: "GuideModule", name: str) -> None:
    """Torch's default is "min", which would cut the rate of a run whose accuracy is rising."""
    direction = monitor.known_direction(module, name)
    if direction is None or direction == scheduler.mode:
        return
    if direction == "min":
        raise InputError(
            f"ReduceLROnPlateau has mode='max', but a lower {name!r} is better. Drop its mode, "
            "or pass the monitor that it should follow."
        )
    scheduler.mode, scheduler.mode_worse, scheduler.best = "max", -math.inf, -math.inf
    say(module.trainer, f"ReduceLROnPlateau uses mode='max', because a higher {name} is better.")
