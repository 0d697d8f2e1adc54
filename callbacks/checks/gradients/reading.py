"""Reading parameters and gradients cheaply, and naming them in a finding."""

from collections.abc import Sequence
from typing import TypeGuard

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lit_guide.callbacks._support.compiled_names import uncompiled

_SAMPLE_SIZE = 256


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def is_ordinary(parameter: Tensor) -> TypeGuard[nn.Parameter]:
    """Leaves out lazy, quantized and sharded parameters, whose values can't simply be read."""
    return type(parameter) is nn.Parameter and parameter.layout == torch.strided


def named_parameters(module: nn.Module) -> dict[Tensor, str]:
    return {p: uncompiled(name) for name, p in module.named_parameters()}


def stored_values(tensor: Tensor) -> Tensor:
    """The real numbers that a dense, sparse or complex tensor holds."""
    tensor = tensor.detach()
    if tensor.layout != torch.strided:
        tensor = tensor._values() if tensor.is_sparse else tensor.values()
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def sample(tensor: Tensor) -> Tensor:
    """A copy of a few hundred values. The stride is odd so that it doesn't follow one column."""
    values = stored_values(tensor)
    if values.ndim != 1:
        values = values.reshape(-1)
    stride = values.numel() // _SAMPLE_SIZE | 1
    return (values if stride == 1 else values[::stride]).clone()


def is_finite(tensor: Tensor) -> bool:
    return bool(stored_values(tensor).isfinite().all())


def is_nonzero(gradient: Tensor | None) -> bool:
    return gradient is not None and bool(stored_values(gradient).any())


def layer_of(name: str) -> str:
    """The path of a parameter's layer. One that sits on the LightningModule stands for itself."""
    return name.rpartition(".")[0] or name


def optimizer_name(optimizer: Optimizer, known: Sequence[Optimizer]) -> str:
    kind = type(optimizer).__name__
    is_one_of_several = len(known) > 1 and optimizer in known
    return f"optimizer {known.index(optimizer)} ({kind})" if is_one_of_several else kind
