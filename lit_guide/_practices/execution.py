"""Runs the user's code compiled, or in channels_last, where that was asked for."""

from collections.abc import Callable
from itertools import chain
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn

from lit_guide._practices.options import COMPILE_MODES, Options
from lit_guide._practices.table import Row
from lit_guide.callbacks._support.errors import InputError


class Execution:
    """Compiles functions rather than modules, so checkpoint keys stay as they are.

    That also covers a bare `nn.Sequential`, in which `Module.compile` finds nothing to compile.
    """

    def __init__(self, options: Options) -> None:
        self._compile = options.compile
        self._channels_last = options.channels_last
        self._compiled: dict[Callable[..., Any], Callable[..., Any]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_compiled": {}}

    def rows(self) -> list[Row]:
        chosen = {"compile": self._compile, "channels_last": self._channels_last}
        return [
            Row(name, "on" if v is True else str(v), "module") for name, v in chosen.items() if v
        ]

    def convert_weights(self, module: nn.Module) -> None:
        if self._channels_last:
            # By hand, because Module.to would also try the 5-dimensional ones, and fail.
            for tensor in chain(module.parameters(), module.buffers()):
                if not nn.parameter.is_lazy(tensor):
                    tensor.data = _channels_last(tensor.data)

    def run(self, function: Callable[..., Any], module: nn.Module, batch: Any) -> Any:
        if self._compile:
            if function not in self._compiled:
                self._compiled[function] = torch.compile(function, **self._compile_arguments())
            function = self._compiled[function]
        if not self._channels_last:
            return function(module, batch)
        try:
            return function(module, apply_to_collection(batch, Tensor, _channels_last))
        except RuntimeError as error:
            if "view size is not compatible" not in str(error):
                raise
            raise InputError(
                "The model calls .view() on a tensor that channels_last=True has reordered. "
                "Use .reshape() or .flatten() there, or pass channels_last=False."
            ) from error

    def _compile_arguments(self) -> dict[str, Any]:
        if isinstance(self._compile, str):
            return {"mode" if self._compile in COMPILE_MODES else "backend": self._compile}
        return {}


def _channels_last(tensor: Tensor) -> Tensor:
    is_image = tensor.ndim == 4 and tensor.is_floating_point()
    return tensor.to(memory_format=torch.channels_last) if is_image else tensor
