"""A job as `fit` reads it, for the commands that measure it rather than train it.

A job is `fit`'s arguments: configs and overrides. A bad one ends as it does under `fit`, with a
short error and exit status 2.
"""

import tempfile
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from jsonargparse import Namespace
from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer
from lightning.pytorch import callbacks as stock
from lightning.pytorch.cli import ArgsType, LightningArgumentParser
from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.plugins import TorchCheckpointIO
from typing_extensions import override

from lit_guide._command import messages
from lit_guide._command.record import RunRecord
from lit_guide.callbacks._support import internals
from lit_guide.cli import GuideCLI

# The finder's search costs many steps, and picks a rate that needn't be the same in each run.
_ALWAYS_LEFT_OUT = (RunRecord, stock.Checkpoint, stock.EarlyStopping, stock.LearningRateFinder)


@dataclass(frozen=True)
class ThrowawayRun:
    """A job's module, data and Trainer, on one device, with nowhere to save or log."""

    module: LightningModule
    datamodule: LightningDataModule | None
    trainer: Trainer

    def fit(self) -> None:
        """Trains from the weights that the config builds, whatever its `ckpt_path`."""
        with messages.calm_output(), messages.short_errors():
            self.trainer.fit(self.module, datamodule=self.datamodule)


def parse_job(args: Sequence[str]) -> dict[str, Any]:
    """Returns the job's settings as plain data, defaults included. It builds and seeds nothing."""
    config: dict[str, Any] = {}
    with suppress(_Parsed), _own_arguments():
        _ParsingCLI(args, config)
    return config


@contextmanager
def throwaway_run(
    args: Sequence[str],
    callbacks: Sequence[Callback] = (),
    without: tuple[type, ...] = (),
    **trainer_settings: Any,
) -> Iterator[ThrowawayRun]:
    """Builds the job as `fit` would, but with no checkpoints, logs, early stopping or rate finder.

    Args:
        args: The arguments of `fit`.
        callbacks: Added to the job's own.
        without: Further kinds of callbacks to leave out, even if the module brings them.
        **trainer_settings: Plain values that take the place of the job's, such as `max_steps`.
            `default_root_dir` names the scratch folder, for a caller that removes it itself.
    """
    root = trainer_settings.get("default_root_dir")
    with nullcontext(root) if root else tempfile.TemporaryDirectory(prefix="lit-guide-") as scratch:
        with _own_arguments():
            cli = _BuildingCLI(args, {"default_root_dir": scratch, **trainer_settings})
        trainer: Any = cli.trainer
        if cli.has_logger:
            trainer.logger = _Unlogged(scratch)
        trainer.strategy.checkpoint_io = _ScratchOnly(scratch)
        unwanted = (*_ALWAYS_LEFT_OUT, *without)
        kept = [callback for callback in trainer.callbacks if not isinstance(callback, unwanted)]
        trainer.callbacks = [_Dismissal(unwanted), *kept, *callbacks]
        yield ThrowawayRun(cli.model, cli.datamodule, trainer)


def hold_schedulers(trainer: Trainer) -> None:
    """For a run that outlasts its job: OneCycleLR raises when it is stepped past its end."""
    for config in trainer.lr_scheduler_configs:
        config.scheduler.step = _hold_rate  # type: ignore[method-assign]


def _hold_rate(*_: Any, **__: Any) -> None:
    """Takes the place of a scheduler's `step`. A lambda would keep its state from being saved."""


class _Parsed(Exception):
    """Leaves LightningCLI's constructor, which would go on to seed and build."""


class _FitOnlyCLI(GuideCLI):
    def __init__(self, args: Sequence[str]) -> None:
        super().__init__(args=["fit", *args], parser_kwargs={"prog": "lit-guide"})

    @staticmethod
    @override
    def subcommands() -> dict[str, set[str]]:
        return {"fit": GuideCLI.subcommands()["fit"]}


class _ParsingCLI(_FitOnlyCLI):
    def __init__(self, args: Sequence[str], config: dict[str, Any]) -> None:
        self._plain_config = config
        super().__init__(args)

    @override
    def parse_arguments(self, parser: LightningArgumentParser, args: ArgsType) -> None:
        super().parse_arguments(parser, args)
        text = internals.subcommand_parser(self, "fit").dump(self._job(), skip_none=False)
        self._plain_config.update(yaml.safe_load(text))
        raise _Parsed


class _BuildingCLI(_FitOnlyCLI):
    def __init__(self, args: Sequence[str], trainer_settings: Mapping[str, Any]) -> None:
        self._trainer_settings = trainer_settings
        super().__init__(args)

    @override
    def before_instantiate_classes(self) -> None:
        self._ckpt_path = None
        trainer = self._job().trainer
        self.has_logger = trainer.logger is not False and not trainer.barebones
        # Before anything is built, because some loggers open a run on a server when they are.
        trainer.logger, trainer.profiler, trainer.fast_dev_run = False, None, False
        trainer.enable_checkpointing = None
        _use_one_device(trainer)
        for name, value in self._trainer_settings.items():
            trainer[name] = value

    def fit(self, **_: Any) -> None:
        """Takes the place of the Trainer's, which LightningCLI would call now."""


def _use_one_device(trainer: Namespace) -> None:
    """The first of those that the job names. More would need a launcher."""
    devices = trainer.devices
    if isinstance(devices, str) and "," in devices:
        devices = [int(index) for index in devices.split(",") if index.strip()]
    trainer.devices = devices[:1] if isinstance(devices, list) else 1
    trainer.num_nodes, trainer.strategy = 1, "auto"


@contextmanager
def _own_arguments() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "LightningCLI's args parameter is intended")
        warnings.filterwarnings("ignore", category=DeprecationWarning, module=__name__)
        yield


class _Dismissal(Callback):
    """Removes the callbacks that the module adds once the run has started."""

    def __init__(self, kinds: tuple[type, ...]) -> None:
        self._kinds = kinds

    @override
    def setup(self, trainer: Any, pl_module: LightningModule, stage: str) -> None:
        # In place, because Lightning is going through this list.
        trainer.callbacks[:] = [c for c in trainer.callbacks if not isinstance(c, self._kinds)]


class _Unlogged(DummyLogger):
    """Keeps `self.logger.experiment` and `trainer.log_dir` working in the user's code."""

    def __init__(self, scratch: str) -> None:
        super().__init__()
        self._scratch = scratch

    @property
    @override
    def save_dir(self) -> str:
        return self._scratch

    log_dir = save_dir


class _ScratchOnly(TorchCheckpointIO):
    """A module's own `trainer.save_checkpoint(path)` must not replace a real run's file."""

    def __init__(self, scratch: str) -> None:
        self._scratch = Path(scratch).resolve()

    @override
    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, *args: Any, **kw: Any) -> None:
        if Path(path).resolve().is_relative_to(self._scratch):
            super().save_checkpoint(checkpoint, path, *args, **kw)

    @override
    def remove_checkpoint(self, path: Any) -> None:
        if Path(path).resolve().is_relative_to(self._scratch):
            super().remove_checkpoint(path)
