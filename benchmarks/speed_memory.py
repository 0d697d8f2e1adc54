"""Measures the memory that lit-guide itself holds near the end of a run."""

import gc
import tracemalloc
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import lightning.pytorch as pl
import torch
from speed_contenders import lit_guide_fit


@dataclass(frozen=True)
class Held:
    """In KiB: what our code allocated in Python, and all tensors but the data's and the model's."""

    kib: float
    largest: list[str]


def _tensors() -> dict[int, torch.Tensor]:
    """One for each storage."""
    tensors = (found for found in gc.get_objects() if type(found) is torch.Tensor)
    return {tensor.untyped_storage().data_ptr(): tensor for tensor in tensors}


class _Measure(pl.Callback):
    def __init__(self) -> None:
        # Such as other workloads' data. Kept alive, so that their addresses aren't used again.
        self.earlier = _tensors()

    def on_train_batch_end(
        self, trainer: pl.Trainer, module: pl.LightningModule, *_: object
    ) -> None:
        if trainer.global_step != trainer.estimated_stepping_batches - 1:
            return
        gc.collect()
        ours = tracemalloc.Filter(True, "*/lit_guide/*")
        lines = tracemalloc.take_snapshot().filter_traces([ours]).statistics("lineno")
        tracemalloc.stop()
        sizes = {str(line.traceback): line.size for line in lines}
        sizes.update(_other_tensors(trainer, module, self.earlier))
        largest = sorted(sizes, key=sizes.__getitem__, reverse=True)[:8]
        shown = [f"{sizes[name] / 1024:8.0f} KiB  {name}" for name in largest]
        self.held = Held(sum(sizes.values()) / 1024, shown)


def _other_tensors(
    trainer: pl.Trainer, module: pl.LightningModule, earlier: dict[int, torch.Tensor]
) -> Counter[str]:
    storages = {address: t for address, t in _tensors().items() if address not in earlier}
    data = [t for split in ("train", "val") for t in trainer.datamodule.load(split).tensors]
    states = [t for state in trainer.optimizers[0].state.values() for t in state.values()]
    gradients = [weight.grad for weight in module.parameters()]
    for tensor in (*data, *states, *gradients):
        storages.pop(tensor.untyped_storage().data_ptr(), None)
    sizes: Counter[str] = Counter()
    for tensor in storages.values():
        sizes[f"tensors of {tensor.dtype}, {list(tensor.shape)}"] += (
            tensor.untyped_storage().nbytes()
        )
    return sizes


def held_by_lit_guide(args: Sequence[str]) -> Held:
    measure = _Measure()
    tracemalloc.start()
    lit_guide_fit(args, [measure])
    return measure.held
