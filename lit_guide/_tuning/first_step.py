"""Records a trial's first optimizer step, with dropout off."""

import math
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any
from unittest import mock

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from typing_extensions import override

from lit_guide._tuning.numerics import FirstStep, Samples
from lit_guide.callbacks._support import internals
from lit_guide.callbacks._support.loss_scaling import loss_scaler
from lit_guide.seeding import seed_generators

_VALUES_PER_PARAMETER = 4096
# Where each function takes its rate.
_RATES = {
    **dict.fromkeys(("dropout", "dropout1d", "dropout2d", "dropout3d", "dropout_"), (1, "p")),
    **dict.fromkeys(("alpha_dropout", "feature_alpha_dropout", "feature_dropout"), (1, "p")),
    functional.scaled_dot_product_attention.__name__: (4, "dropout_p"),
    functional.multi_head_attention_forward.__name__: (10, "dropout_p"),
}


class NoDropout(TorchFunctionMode):
    """Masks depend on the memory format and on compiling, even under one seed."""

    @override
    def __torch_function__(
        self, func: Callable, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in _RATES:
            place, keyword = _RATES[name]
            if len(args) > place:
                args = (*args[:place], 0.0, *args[place + 1 :])
            else:
                kwargs = {**kwargs, keyword: 0.0}
        elif name in ("randn_like", "rand_like") and len(args) == 1 and not kwargs:
            # So do these draws, and on the number format too.
            return func(args[0].float().contiguous()).to(args[0].dtype)
        return func(*args, **kwargs)


class FirstStepRecorder(Callback):
    """Call `finish` when the first optimizer step is over.

    Args:
        nudge: The share by which each weight is moved first, at most.
        is_random: Whether the step is known to draw random numbers besides dropout's.
    """

    def __init__(self, nudge: float, is_random: bool) -> None:
        self._nudge, self._is_random = nudge, is_random
        self._changes: ExitStack | None = None
        self._loss: float | None = None
        self._gradients: Samples | None = None

    @override
    def on_fit_start(self, trainer: Any, pl_module: LightningModule) -> None:
        if (scaler := loss_scaler(trainer)) is not None:
            # The usual first scale overflows on purpose, to find the largest that doesn't.
            scaler.load_state_dict({**scaler.state_dict(), "scale": 256.0})

    @override
    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        if self._changes is not None:
            return
        self._changes = ExitStack()
        if self._nudge:
            with torch.no_grad():
                for weight in pl_module.parameters():
                    if weight.is_floating_point() and not nn.parameter.is_lazy(weight):
                        weight.mul_(1 + self._nudge * (2 * torch.rand_like(weight) - 1))
        for layer in pl_module.modules():
            if isinstance(layer, nn.RNNBase):
                self._changes.enter_context(mock.patch.object(layer, "dropout", 0.0))
        if self._is_random:
            self._changes.enter_context(internals.compiled_code_draws_like_eager())
        self._changes.enter_context(NoDropout())
        seed_generators(0)
        self._generator_state = _generator_state(pl_module.device)

    @override
    def on_before_backward(self, trainer: Trainer, pl_module: Any, loss: Tensor) -> None:
        if self._loss is None:
            self._loss = float(loss.detach().sum()) / _scale(trainer)
            self._is_random = self._generator_state != _generator_state(pl_module.device)
            self._weights = _sampled(pl_module.named_parameters())

    @override
    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._gradients is None:
            named = ((n, p.grad) for n, p in pl_module.named_parameters() if p.grad is not None)
            self._gradients = {n: g / _scale(trainer) for n, g in _sampled(named).items()}

    def finish(self, module: LightningModule) -> FirstStep | None:
        """None while no step has run a backward pass, which `training_step` may skip."""
        if self._changes is None or self._loss is None or self._gradients is None:
            return None
        self._changes.close()
        after = _sampled(module.named_parameters())
        updates = {name: after[name] - before for name, before in self._weights.items()}
        return FirstStep(self._loss, self._gradients, self._weights, updates, self._is_random)


def _sampled(named: Iterable[tuple[str, Tensor]]) -> Samples:
    """Scaled so that each sample's norm estimates that of its whole tensor."""
    samples = {}
    for name, tensor in named:
        if nn.parameter.is_lazy(tensor) or not tensor.numel():
            continue
        values = tensor.detach().to_dense()
        values = (torch.view_as_real(values) if values.is_complex() else values).flatten()
        stride = values.numel() // _VALUES_PER_PARAMETER + 1
        # A stride that divides a row would see only a few columns.
        while math.gcd(stride, values.numel()) > 1:
            stride += 1
        picked = values[::stride].cpu().double().numpy()
        samples[name.replace("_orig_mod.", "")] = picked * math.sqrt(stride)
    return samples


def _scale(trainer: Trainer) -> float:
    scaler = loss_scaler(trainer)
    return 1.0 if scaler is None else scaler.get_scale()


def _generator_state(device: Any) -> bytes:
    backend = torch if device.type == "cpu" else torch.get_device_module(device)
    return backend.get_rng_state().numpy().tobytes()
