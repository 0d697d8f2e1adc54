"""Shows the timeline the backward passes and optimizer steps that Lightning doesn't announce."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from lightning.pytorch.profilers import Profiler
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from lit_guide.callbacks._support.module_hooks import is_capturing

_STEP = "[Optimizer].optimizer_step"


@contextmanager
def announcing_manual_optimization(profiler: Profiler) -> Iterator[None]:
    """Without this, all of a manual `training_step` would count as its forward pass."""

    def announced(action: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            with profiler.profile(action):
                return function(*args, **kwargs)

        return call

    def before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        if is_capturing():
            return None
        profiler.start(_STEP)
        if callable(kwargs.get("closure")):
            return args, {**kwargs, "closure": announced("training_step", kwargs["closure"])}
        if len(args) == 2 and callable(args[1]):
            return (args[0], announced("training_step", args[1])), kwargs
        return None

    def after_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if not is_capturing():
            profiler.stop(_STEP)

    backward = torch.compiler.disable(announced("backward", torch.autograd.backward))
    with (
        register_optimizer_step_pre_hook(before_step),
        register_optimizer_step_post_hook(after_step),
        patch.object(torch.autograd, "backward", backward),
    ):
        yield
