"""The experiment behind batch-mixing: change one sample, and see whose outputs move."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from lit_guide.callbacks._guard.nests import is_dense, storage_of
from lit_guide.callbacks.checks.loss.calls import Call
from lit_guide.callbacks.checks.loss.repeats import Pass, repeat

_SLICE = 5
# How many numbers these draw depends on their input, so one sample shifts the others' noise.
_REJECTION_SAMPLERS = ("_standard_gamma", "_sample_dirichlet", "poisson", "binomial")


@dataclass(frozen=True)
class Experiment:
    """Side passes over one call, whose `size` samples are taken to lie along `axis`.

    Attributes:
        swapped: The ids of the input tensors in which a sample is changed.
    """

    root: nn.Module
    call: Call
    swapped: frozenset[int]
    size: int
    axis: int

    def mixing_layer(self) -> nn.Module | None:
        """The innermost layer where samples start to mix, if the output shows that they do."""
        suspects = None
        if self.size > _SLICE and (passes := self._pair(_SLICE, _SLICE // 2)):
            suspects = _mixed(passes[0].outputs, passes[1].outputs, _SLICE)
            if not suspects:
                return None
        # The slice may have upset the model, so only the real batch can convict it.
        passes = self._pair(self.size, (self.size - 1) // 2, with_layers=True)
        if passes is None:
            return None
        before, after = passes
        names = [
            name
            for name in _mixed(before.outputs, after.outputs, self.size)
            if (suspects is None or name in suspects) and not self._is_contrastive(before, name)
        ]
        if not names or not self._is_repeatable(before):
            return None
        for (layer, *old), (other, *new) in zip(before.layers, after.layers, strict=False):
            if layer is not other:
                break
            if _mixed(old[1], new[1], self.size) and not _mixed(old[0], new[0], self.size):
                return layer
        return self.call.module

    def keeps_samples_apart(self) -> bool:
        """Whether changing a sample moves its own output, and nothing else."""
        passes = self._pair(self.size, (self.size - 1) // 2)
        if passes is None:
            return False
        old, new = (result.outputs for result in passes)
        moved = [mask for mask in _changes(old, new).values() if mask.any()]
        return bool(moved) and all(_is_confined(mask, self.size) for mask in moved)

    def _pair(self, kept: int, sample: int, with_layers: bool = False) -> tuple[Pass, Pass] | None:
        before = repeat(self.root, self.call, self._edit(kept, None), with_layers=with_layers)
        if before is None or any(name in _REJECTION_SAMPLERS for name, _ in before.draws):
            return None
        after = repeat(self.root, self.call, self._edit(kept, sample), with_layers=with_layers)
        return None if after is None or after.draws != before.draws else (before, after)

    def _edit(self, kept: int, sample: int | None) -> Callable[[Tensor], Tensor]:
        def edit(tensor: Tensor) -> Tensor:
            is_swapped = id(tensor) in self.swapped
            # Lengths are batch-first beside time-first data, and recurrent states the reverse.
            axes = [
                a for a in (self.axis, 0, 1) if a < tensor.ndim and tensor.shape[a] == self.size
            ]
            if not axes:
                return tensor
            tensor = tensor.narrow(axes[0], 0, kept).clone()
            if sample is not None and is_swapped:
                # A neighbour's values are valid tokens, masks and sorted lengths. Signed features
                # are also enlarged, which moves a maximum over the batch.
                values = tensor.select(axes[0], sample + 1)
                is_signed = values.is_floating_point() and (values < 0).any() and (values > 0).any()
                tensor.select(axes[0], sample).copy_(3 * values if is_signed else values)
            return tensor

        return edit

    def _is_repeatable(self, first: Pass) -> bool:
        again = repeat(self.root, self.call, self._edit(self.size, None))
        return again is not None and not any(
            mask.any() for mask in _changes(first.outputs, again.outputs).values()
        )

    def _is_contrastive(self, result: Pass, name: str) -> bool:
        """Whether the output is a table of pairs, or each sample's score from such a table."""
        last = result.last_layer_output
        if last is not None and storage_of(last) == storage_of(result.outputs[name]):
            return False
        shape, size = result.outputs[name].shape, self.size
        partners = (size - 1, size, size + 1, 2 * size - 2, 2 * size - 1, 2 * size)
        is_table = len(shape) == 2 and shape[1] in partners
        return result.compared_pairs and (len(shape) == 1 or is_table)


def _mixed(old: dict[str, Tensor], new: dict[str, Tensor], size: int) -> list[str]:
    """The outputs with a part for each sample, in which more than one sample's part moved."""
    masks = {
        name: mask
        for name, mask in _changes(old, new).items()
        if size in mask.shape[:2] and "loss" not in name.lower()
    }
    mixed = [name for name, mask in masks.items() if not _is_confined(mask, size)]
    # Beside outputs that are kept apart, a mixed vector is a penalty or a statistic.
    return mixed if len(mixed) == len(masks) else [name for name in mixed if masks[name].ndim > 1]


def _changes(old: dict[str, Tensor], new: dict[str, Tensor]) -> dict[str, Tensor]:
    return {
        name: _moved(tensor, new[name])
        for name, tensor in old.items()
        if _are_comparable((tensor, new.get(name))) and tensor.shape == new[name].shape
    }


def _are_comparable(tensors: Iterable[Tensor | None]) -> bool:
    return all(
        t is not None and is_dense(t) and t.numel() and (t.is_floating_point() or t.is_complex())
        for t in tensors
    )


def _moved(old: Tensor, new: Tensor) -> Tensor:
    # Kernels round differently when routing changes their shapes, and more so with TF32.
    rounding = max(1e-4 if old.is_cpu else 2e-3, 4 * torch.finfo(old.dtype).eps)
    scale = old.abs().nan_to_num(0, 0, 0)
    # Masked scores such as -1e9 say nothing about the size of the others.
    limit = rounding * torch.maximum(scale, scale.masked_fill(scale > 1e3, 0).max())
    return (new - old).abs() > limit


def _is_confined(moved: Tensor, size: int) -> bool:
    """Whether what moved fits in one sample's share of an axis, or one row and column of pairs."""
    for axis, length in enumerate(moved.shape):
        slices = moved.movedim(axis, 0).reshape(length, -1).any(1)
        if length % size == 0 and int(slices.sum()) <= length // size:
            return True
    if moved.ndim > 1 and moved.shape[0] == moved.shape[1] == size:
        pairs = moved.reshape(size, size, -1).any(2)
        others = torch.arange(size, device=moved.device) != pairs.sum(1).argmax()
        return not pairs[others][:, others].any()
    return False
