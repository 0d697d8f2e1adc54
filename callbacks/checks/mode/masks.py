"""Recognizes dropout that is written by hand, by following random numbers to where they apply."""

import ctypes
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from lit_guide.callbacks._guard.tracing import Operation
from lit_guide.callbacks.checks.mode.fingerprints import is_readable


def _spellings(names: str) -> frozenset[str]:
    forms = ("{}", "{}_", "__{}__", "__r{}__", "__i{}__")
    return frozenset(form.format(name) for name in names.split() for form in forms)


_COINS = _spellings("bernoulli")
_UNIFORM = _spellings("rand rand_like uniform randint randint_like")
_NORMAL = _spellings("randn randn_like normal")
_THRESHOLDS = _spellings("gt ge lt le eq ne greater less floor round bool")
_TIMES = _spellings("mul multiply")
_OVER = _spellings("div truediv divide true_divide")
_PLUS = _spellings("add")
_SELECTS = _spellings("masked_fill where setitem")
_IMPORTS = _spellings("tensor as_tensor")
_READS = _spellings("getitem sum masked_select")
_KEEPS = _spellings(
    "sub rsub invert logical_not to type type_as float half bfloat16 double long int view view_as "
    "reshape reshape_as expand expand_as unsqueeze squeeze repeat clone detach contiguous cuda"
)
_SPREADS = _spellings("expand expand_as repeat")
OPERATIONS = (
    _COINS | _UNIFORM | _NORMAL | _THRESHOLDS | _TIMES | _OVER | _PLUS | _SELECTS | _READS | _KEEPS
) | _IMPORTS
# The state of NumPy's global generator is 624 words and a position.
_TWISTER_BYTES = 625 * 4


@dataclass
class _Draw:
    uses: int = 0
    # The numbers that shaped it, among which is the rate.
    constants: set[float] = field(default_factory=set)


@dataclass(frozen=True)
class _Noise:
    """A tensor made of random numbers and constants only."""

    form: str  # "uniform", "normal", "mask", or "around one" as in Gaussian dropout
    draw: _Draw
    factors: tuple[float, ...] = ()
    # One draw stands for several places in a sample, as for all the features of a token.
    is_spread: bool = False


@dataclass
class Masking:
    """A random mask was applied to data. The rest of the pass may show more about it."""

    draw: _Draw
    # By which the mask, the data or the result was multiplied.
    factors: tuple[float, ...]
    hides_single_features: bool

    def is_dropout(self, on_hidden_units: bool) -> bool:
        """Masked models and guidance don't rescale, hide whole tokens, or score by their mask."""
        plain = on_hidden_units and self.hides_single_features and self.draw.uses == 1
        rates = {rate for constant in self.draw.constants for rate in (constant, 1 - constant)}
        return plain or any(
            abs(factor * rate - 1) < 0.01 for factor in self.factors for rate in rates
        )


class MaskTracker:
    """Follows one pass. It holds no tensor."""

    def __init__(self) -> None:
        self._noise = WeakIdKeyDictionary()
        self._masked = WeakIdKeyDictionary()
        self._scaled_up = WeakIdKeyDictionary()
        self._numpy_position = _numpy_position()

    def follow(self, operation: Operation) -> tuple[Masking, Tensor] | None:
        """Returns the masking and the data that it was applied to, if this operation is one."""
        name, result = operation.name, operation.result
        values = (*operation.args, *operation.kwargs.values())
        values = values[:1] if operation.reads_only_first else values
        tensors = [value for value in values if isinstance(value, Tensor)]
        if name in _COINS or name in _UNIFORM or name in _NORMAL:
            self._note_draw(operation)
            return None
        self._note_numpy_draw([result] if name in _IMPORTS else tensors, name in _IMPORTS)
        random = [tensor for tensor in tensors if tensor in self._noise]
        if not random:
            if (factors := _upscaling(operation)) and isinstance(result, Tensor):
                self._scaled_up[result] = factors
                if (masking := self._masked.get(tensors[0])) is not None:
                    masking.factors += factors
            return None
        noise: _Noise = self._noise[random[0]]
        data = [t for t in tensors if t not in self._noise and not _is_constant(t)]
        if not data and name not in _READS:
            if noise.form != "mask":
                noise.draw.constants |= _constants(values)
            if isinstance(result, Tensor):
                self._noise[result] = _after(noise, operation)
            return None
        noise.draw.uses += 1
        masking = self._masking(operation, noise, random[0], data[0]) if data else None
        if isinstance(result, Tensor):
            # An in-place operation may have written data over the noise.
            self._noise.pop(result, None)
        if masking is None:
            return None
        self._masked[result if isinstance(result, Tensor) else data[0]] = masking
        return masking, data[0]

    def _note_draw(self, operation: Operation) -> None:
        name, result = operation.name, operation.result
        settings = (*operation.args[name.endswith("_") :], *operation.kwargs.values())
        # With probabilities or means that the model computed, it is the model's own sample.
        computed = "like" not in name and any(
            isinstance(value, Tensor) and not _is_constant(value) for value in settings
        )
        if name == "bernoulli" and any(isinstance(value, float) for value in settings):
            computed = False
        if computed or not isinstance(result, Tensor):
            return
        form = "mask" if name in _COINS else "uniform" if name in _UNIFORM else "normal"
        if name == "normal_" and operation.argument(1, "mean") == 1:
            form = "around one"
        self._noise[result] = _Noise(form, _Draw(constants=_constants(settings)))

    def _note_numpy_draw(self, tensors: list[Tensor], are_copies: bool) -> None:
        """NumPy's draws can't be traced, but a mask that arrives right after one is its result."""
        last, self._numpy_position = self._numpy_position, _numpy_position()
        if last == self._numpy_position:
            return
        for tensor in filter(is_readable, tensors):
            # Memory that is shared with an array can't be resized.
            is_imported = are_copies or not tensor.untyped_storage().resizable()
            if is_imported and tensor.numel() and not tensor.is_complex():
                if ((tensor == 0) | (tensor == tensor.max())).all():
                    self._noise[tensor] = _Noise("mask", _Draw())
                elif tensor.min() >= 0 and tensor.max() < 1:
                    self._noise[tensor] = _Noise("uniform", _Draw())

    def _masking(
        self, operation: Operation, noise: _Noise, mask: Tensor, data: Tensor
    ) -> Masking | None:
        if not data.is_floating_point() or data.is_nested:
            return None
        is_elementwise = mask.shape == data.shape and not noise.is_spread
        if operation.name in _TIMES and noise.form == "around one":
            # On the inputs this is an augmentation, so it doesn't count as rescaled.
            return Masking(noise.draw, (), is_elementwise)
        if noise.form != "mask" or not mask.numel():
            return None
        if operation.name in _TIMES:
            if not ((mask == 0) | (mask == mask.max())).all():
                return None
        elif operation.name not in _SELECTS or not _fills_with_zero(operation):
            return None
        factors = noise.factors + self._scaled_up.get(data, ())
        return Masking(noise.draw, factors, is_elementwise)


def _numpy_position() -> Any:
    generator = np.random.get_bit_generator()  # type: ignore[attr-defined]
    if type(generator) is not np.random.MT19937:
        return repr(generator.state)
    # Its `state` takes fifty times as long to read, and this runs for every operation.
    return ctypes.string_at(generator.ctypes.state_address, _TWISTER_BYTES)


def _after(noise: _Noise, operation: Operation) -> _Noise:
    if operation.name in _THRESHOLDS:
        return replace(noise, form="mask", factors=())
    if operation.name in _SPREADS and _grows_within_samples(operation.args[0], operation.result):
        return replace(noise, is_spread=True)
    adds_one = operation.name in _PLUS and _number(operation.argument(1, "other")) == 1
    if adds_one and noise.form == "normal":
        return replace(noise, form="around one")
    return replace(noise, factors=noise.factors + _upscaling(operation))


def _grows_within_samples(before: Tensor, after: Tensor) -> bool:
    samples = len(after) if after.dim() > 1 else 1
    earlier_samples = len(before) if before.dim() == after.dim() > 1 else 1
    return after.numel() * earlier_samples > before.numel() * samples


def _upscaling(operation: Operation) -> tuple[float, ...]:
    """The factor, if this could be the division by the probability of keeping a unit."""
    if operation.name not in _TIMES and operation.name not in _OVER:
        return ()
    number = _number(operation.argument(1, "other")) or 1
    factor = number if operation.name in _TIMES else 1 / number
    return (factor,) if factor > 1 else ()


def _constants(values: tuple[Any, ...]) -> set[float]:
    numbers = (
        value[(0,) * value.dim()]
        if isinstance(value, Tensor) and value.numel() and _is_constant(value)
        else value
        for value in values
    )
    return {number for number in map(_number, numbers) if number is not None}


def _fills_with_zero(operation: Operation) -> bool:
    values = (*operation.args[1:], *operation.kwargs.values())
    return any(
        (value.is_floating_point() and not value.any()) if isinstance(value, Tensor) else value == 0
        for value in values
    )


def _number(value: Any) -> float | None:
    if isinstance(value, Tensor) and not value.dim() and value.is_floating_point():
        return None if value.is_meta else float(value)
    return value if isinstance(value, (int, float)) else None


def _is_constant(tensor: Tensor) -> bool:
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_meta:
        return False
    return not tensor.numel() or bool((tensor == tensor[(0,) * tensor.dim()]).all())
