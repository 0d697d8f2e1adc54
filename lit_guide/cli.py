"""Lightning's command line, with safe defaults."""

import os
import sys
from collections.abc import Sequence
from functools import partial
from typing import Any

import yaml
from jsonargparse import Namespace
from lightning.pytorch import Trainer
from lightning.pytorch.cli import ArgsType, LightningArgumentParser, LightningCLI
from typing_extensions import override

from lit_guide._command import messages
from lit_guide._command.exiting import spare_gloo_at_exit
from lit_guide._command.parser import GuideParser
from lit_guide._command.predictions import PredictionFile
from lit_guide._command.record import RunRecord
from lit_guide._command.resolving import log_beside_checkpoint, resolve_checkpoint
from lit_guide._practices.default_callbacks import supply_checkpoint
from lit_guide.callbacks._support import internals
from lit_guide.callbacks._support.checkpoint_file import check_reads, read_training_checkpoint
from lit_guide.callbacks._support.errors import InputError, check_integer
from lit_guide.callbacks._support.output import say
from lit_guide.module import GuideModule
from lit_guide.seeding import check_seed, seed_generators

__all__ = ["GuideCLI"]

# Their defaults can't be told from a choice once they reach the Trainer, so the parser's is None.
_SHADOWED_BY_DEFAULTS = ("precision", "deterministic", "benchmark", "accumulate_grad_batches")


class GuideCLI(LightningCLI):
    """A `LightningCLI` that records each run, finds checkpoints and keeps errors short.

    It takes LightningCLI's arguments. It exits with 2 on bad usage or a bad config, and with 1
    when the guard stops a run.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        defaults = {
            # The module takes its optimizer and scheduler as arguments.
            "auto_configure_optimizers": False,
            "parser_class": GuideParser,
            # RunRecord saves the config, beside the run's checkpoints.
            "save_config_callback": None,
        }
        self._ckpt_path: str | None = None
        spare_gloo_at_exit()
        with messages.calm_output(), messages.short_errors():
            super().__init__(*args, **{**defaults, **kwargs})

    @override
    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        super().add_core_arguments_to_parser(parser)
        if "accumulate_grad_batches" not in self.trainer_defaults:
            parser.set_defaults({"trainer.accumulate_grad_batches": None})

    @override
    def setup_parser(self, add_subcommands: bool, *args: Any, **kwargs: Any) -> None:
        super().setup_parser(add_subcommands, *args, **kwargs)
        if add_subcommands and "predict" in self.subcommands():
            internals.subcommand_parser(self, "predict").add_argument(
                "--out",
                type=str | None,
                help="The file for torch.save. Default: predictions.pt in the run's folder.",
            )

    @override
    def parse_arguments(self, parser: LightningArgumentParser, args: ArgsType) -> None:
        is_parsed = isinstance(args, dict | Namespace)
        self.config = parser.parse_object(args) if is_parsed else parser.parse_args(args)  # type: ignore[arg-type]
        job = self._job()
        check_seed("seed", self._modules_seed())
        if job.seed_everything is True:
            fallback = True if "PL_GLOBAL_SEED" in os.environ else 0
            job.seed_everything = fallback if self._modules_seed() is None else self._modules_seed()
        if not isinstance(job.seed_everything, bool):
            check_seed("seed_everything", job.seed_everything)
        _check_trainer(job.trainer)
        # Hidden for now, or Lightning would let the file's hyperparameters override the config.
        if job.get("ckpt_path") is not None:
            self._ckpt_path, job.ckpt_path = str(job.ckpt_path), None
        is_file = self._ckpt_path not in (None, "best", "last", "hpc", "registry")
        if is_file and job.get("weights_only") is not False:
            read_training_checkpoint(self._ckpt_path, verify=False)

    @override
    def instantiate_classes(self) -> None:
        # The network is built before its module, whose seed must govern it too.
        if (seed := self._modules_seed()) is not None:
            seed_generators(seed)
        with messages.building_from_config():
            super().instantiate_classes()
        check_reads(self.trainer)
        job, command = self._job(), self.subcommand
        callbacks = self.trainer.callbacks  # type: ignore[attr-defined]
        if isinstance(self.model, GuideModule):
            named = (key for key in _SHADOWED_BY_DEFAULTS if job.trainer.get(key) is not None)
            self.model._guide.named_trainer_arguments = frozenset(named)
        elif checkpoint := supply_checkpoint(callbacks):
            checkpoint._insists_on_monitor = False

        if "ckpt_path" in job:
            path = self._choose_checkpoint()
            self.config_init[command].ckpt_path = path
            # A training run is repeated from its start, however often it was resumed.
            job.ckpt_path = None if command == "fit" else path
            if command == "fit" and path and job.trainer.get("logger") in (None, True):
                log_beside_checkpoint(self, path, job)
        parser = internals.subcommand_parser(self, command)
        dump = partial(parser.dump, job, skip_none=False, format="yaml")
        # A module that takes no arguments has no section.
        record = RunRecord(dump(), yaml.safe_load(dump(skip_link_targets=False)).get("model") or {})
        callbacks.insert(0, record)
        if command == "predict":
            callbacks.insert(1, PredictionFile(job.out, record))

    @override
    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        if self._job().trainer.get("accumulate_grad_batches", 1) is None:
            kwargs.setdefault("accumulate_grad_batches", 1)
        return super().instantiate_trainer(**kwargs)

    def _job(self) -> Namespace:
        """The settings of the chosen subcommand."""
        command = self.config.get("subcommand")
        return self.config[command] if command else self.config

    def _modules_seed(self) -> int | None:
        seeds = (self._job().get(key) for key in ("model.init_args.seed", "model.seed"))
        return next((seed for seed in seeds if type(seed) is int and seed >= 0), None)

    def _choose_checkpoint(self) -> str | None:
        if self._ckpt_path in ("best", "last"):
            path = resolve_checkpoint(self, self._ckpt_path, self._job())
            found = (
                f"Using {path}" if path else "There is nothing to resume, so this run starts fresh."
            )
            say(self.trainer, found)
            return path
        if self._ckpt_path is None and self.subcommand != "fit" and self.trainer.is_global_zero:
            print(
                "warning: there is no --ckpt_path, so the weights are untrained, or as the config "
                "builds them. Pass --ckpt_path best, or a checkpoint's path.",
                file=sys.stderr,
            )
        return self._ckpt_path


def _check_trainer(settings: Namespace) -> None:
    """Refuses values that the Trainer takes unchecked, and trips over later."""
    for key in ("accumulate_grad_batches", "check_val_every_n_epoch"):
        if settings.get(key) is not None:
            check_integer(f"trainer.{key}", settings[key], minimum=1)
    if (limit := settings.get("gradient_clip_val") or 0) < 0:
        raise InputError(
            f"trainer.gradient_clip_val={limit} is not valid. Use a number above 0, or 0 for no "
            "clipping."
        )
    if os.path.isfile(root := settings.get("default_root_dir") or ""):
        raise InputError(f"trainer.default_root_dir={root} is a file. Name a folder.")


def _run_command(args: Sequence[str], cli: type[GuideCLI] = GuideCLI) -> None:
    """Runs `lit-guide ARGS`, without building the parsers of the other subcommands."""
    chosen = {args[0]: cli.subcommands()[args[0]]}
    narrowed = type(cli.__name__, (cli,), {"subcommands": staticmethod(lambda: chosen)})
    narrowed(args=list(args), parser_kwargs={"prog": "lit-guide"})
