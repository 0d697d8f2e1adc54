"""What the advice needs to know about a job besides its times."""

import inspect
from dataclasses import dataclass
from typing import Any

from lightning.pytorch.utilities import suggested_max_num_workers

from lit_guide.callbacks._support.internals import combined_loader
from lit_guide.data import GuideDataModule


@dataclass(frozen=True)
class Setting:
    """A job as it is set up for training.

    Attributes:
        workers: Those of its training loader. None if it isn't a DataLoader.
        most_workers: How many this machine has cores for.
        queued_batches: How many the workers make ahead of time.
        has_workers_option: Whether `--data.num_workers` sets the workers.
        optimizers: The names of their classes.
        could_fuse: Whether one of them has a fused version that it isn't using.
    """

    device: str
    accumulated_batches: int
    workers: int | None
    most_workers: int
    queued_batches: int
    has_workers_option: bool
    keeps_workers: bool
    optimizers: tuple[str, ...]
    could_fuse: bool


def read_setting(trainer: Any) -> Setting:
    loaders = [each for each in combined_loader(trainer)[0] if hasattr(each, "num_workers")]
    queues = (each.num_workers * (getattr(each, "prefetch_factor", 2) or 0) for each in loaders)
    return Setting(
        device=trainer.strategy.root_device.type,
        accumulated_batches=trainer.accumulate_grad_batches,
        workers=min((loader.num_workers for loader in loaders), default=None),
        most_workers=suggested_max_num_workers(1),
        queued_batches=max(queues, default=0),
        has_workers_option=_takes_workers(trainer.datamodule),
        keeps_workers=all(getattr(loader, "persistent_workers", True) for loader in loaders),
        optimizers=tuple(dict.fromkeys(type(each).__name__ for each in trainer.optimizers)),
        could_fuse=any(map(_could_fuse, trainer.optimizers)),
    )


def _takes_workers(datamodule: Any) -> bool:
    if datamodule is None:
        return False
    parameters = inspect.signature(type(datamodule).__init__).parameters
    passes_on = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    return "num_workers" in parameters or (passes_on and isinstance(datamodule, GuideDataModule))


def _could_fuse(optimizer: Any) -> bool:
    # A subclass may spend its time in code of its own.
    is_torchs = type(optimizer).__module__.startswith("torch.optim.")
    return is_torchs and not optimizer.defaults.get("fused", True)
