"""Lightning's command line, with safe defaults."""

import os
import sys
from typing import Any

from jsonargparse import Namespace
from lightning.pytorch import Trainer
from lightning.pytorch.cli import ArgsType, LightningArgumentParser, LightningCLI
from typing_extensions import override

from lit_guide._command import messages
from lit_guide._command.parser import GuideParser
from lit_guide._command.predictions import PredictionFile
from lit_guide._command.record import RunRecord
from lit_guide._command.resolving import resolve_checkpoint
from lit_guide._practices.default_callbacks import supply_checkpoint
from lit_guide.callbacks._support import internals
from lit_guide.callbacks._support.checkpoint_file import read_training_checkpoint
from lit_guide.callbacks._support.output import say
from lit_guide.module import GuideModule
from lit_guide.seeding import check_seed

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
        if job.seed_everything is True:
            # The module's seed, so that it also governs the network, which is built first.
            seeds = (job.get("model.init_args.seed"), job.get("model.seed"))
            fallback = None if "PL_GLOBAL_SEED" in os.environ else 0
            seed = next((seed for seed in seeds if isinstance(seed, int)), fallback)
            job.seed_everything = True if seed is None else seed
        if not isinstance(job.seed_everything, bool):
            check_seed("seed", job.seed_everything)
        # Hidden for now, or Lightning would let the file's hyperparameters override the config.
        if job.get("ckpt_path") is not None:
            self._ckpt_path, job.ckpt_path = str(job.ckpt_path), None
        is_file = self._ckpt_path not in (None, "best", "last", "hpc", "registry")
        if is_file and job.get("weights_only") is not False:
            read_training_checkpoint(self._ckpt_path, verify=False)

    @override
    def instantiate_classes(self) -> None:
        with messages.building_from_config():
            super().instantiate_classes()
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
        parser = internals.subcommand_parser(self, command)
        record = RunRecord(parser.dump(job, skip_none=False, format="yaml"))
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
