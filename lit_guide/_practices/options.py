"""GuideModule's arguments, checked as soon as they are given."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from lit_guide.callbacks._support.errors import (
    InputError,
    check_callable,
    check_choice,
    check_integer,
    check_positive,
)
from lit_guide.seeding import check_seed

DEFAULT_CLIP_NORM = 1.0
COMPILE_MODES = ("default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")
_SHORT_PRECISIONS = {"64": "64-true", "32": "32-true", "16": "16-mixed", "bf16": "bf16-mixed"}
_PRECISIONS = (
    "auto",
    *_SHORT_PRECISIONS.values(),
    "16-true",
    "bf16-true",
    "transformer-engine",
    "transformer-engine-float16",
)


@dataclass(frozen=True)
class Options:
    """See `GuideModule` for what each one means."""

    optimizer: Callable[..., Any] | None
    scheduler: Callable[..., Any] | None
    scheduler_interval: str
    warmup_steps: int
    precision: str | int
    matmul_precision: str | None
    clip_norm: float | None
    accumulate: int
    seed: int | None
    deterministic: bool
    compile: bool | str
    channels_last: bool
    guard: bool

    @property
    def precision_name(self) -> str:
        return _SHORT_PRECISIONS.get(str(self.precision), str(self.precision))

    def __post_init__(self) -> None:
        check_callable("optimizer", self.optimizer, "partial(torch.optim.SGD, lr=0.1)")
        check_callable("scheduler", self.scheduler, "partial(StepLR, step_size=10)")
        check_choice("scheduler_interval", self.scheduler_interval, ("auto", "epoch", "step"))
        check_integer("warmup_steps", self.warmup_steps, minimum=0)
        check_choice("precision", self.precision_name, _PRECISIONS)
        check_choice("matmul_precision", self.matmul_precision, ("highest", "high", "medium", None))
        check_positive("clip_norm", self.clip_norm, none_means="for no clipping")
        check_integer("accumulate", self.accumulate, minimum=1)
        check_seed("seed", self.seed)
        for name in ("deterministic", "channels_last", "guard"):
            check_choice(name, getattr(self, name), (True, False))
        if isinstance(self.compile, str):
            known = (*COMPILE_MODES, *torch.compiler.list_backends(exclude_tags=()))
            if self.compile not in known:
                raise InputError(
                    f"compile={self.compile!r} is neither a backend nor a mode of torch.compile. "
                    "Use True, or a name such as 'inductor' or 'max-autotune'."
                )
        else:
            check_choice("compile", self.compile, (True, False))


def check_lr_and_monitor(lr: float | None, monitor: str, monitor_mode: str | None) -> None:
    check_positive("lr", lr, none_means="to keep the optimizer's own")
    if not isinstance(monitor, str) or not monitor:
        raise InputError(f"monitor={monitor!r} is not valid. Name a logged score, like 'val_loss'.")
    check_choice("monitor_mode", monitor_mode, ("min", "max", None))
