"""What `--ckpt_path best` and `last` mean in a new process, and where a resumed run logs."""

import os
from collections.abc import Mapping
from itertools import count
from pathlib import Path
from typing import Any

from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.plugins import TorchCheckpointIO

from lit_guide.callbacks import Checkpoint
from lit_guide.callbacks._support import run_folder
from lit_guide.callbacks._support.checkpoint_file import read_training_checkpoint, stamped
from lit_guide.callbacks._support.errors import InputError
from lit_guide.callbacks._support.lineage import run_classes

# No deeper than a logger's NAME/version_N/resume_N, so that a dataset isn't walked.
_RUN_PATTERNS = ("", "*/", "*/*/", "*/*/resume_*/")


def resolve_checkpoint(cli: LightningCLI, which: str, job: Any) -> str | None:
    """Returns the newest run's best or last file, or None if `fit` has nothing to resume."""
    folder, searched = _newest_folder(cli.trainer)
    if folder is None:
        if which == "last" and cli.subcommand == "fit":
            return None
        raise InputError(
            f"--ckpt_path {which} found no checkpoint under {searched}. Run fit first, set "
            "trainer.default_root_dir to where it ran, or give a file's path."
        )
    path = os.path.join(folder, f"{which}.ckpt")
    if not run_folder.exists(path) and which == "last" and cli.subcommand == "fit":
        # The run was killed between its first two saves, and goes on as well from the other.
        path = os.path.join(folder, run_folder.BEST)
    if not run_folder.exists(path):
        other = "last" if which == "best" else "best"
        raise InputError(
            f"The newest run, {folder}, has no {which}.ckpt. Use --ckpt_path {other}, or give a "
            "file's path."
        )
    ours = _our_part(path, job)
    saved = {**ours.get("classes", {}), **_dataset_class(ours.get("config", {}))}
    now = {**run_classes(cli.model, cli.datamodule), **_dataset_class(job.as_dict())}
    for part in (part for part in now if part in saved and saved[part] != now[part]):
        raise InputError(
            f"The newest run, {folder}, is of another {part} class: {saved[part]}, not "
            f"{now[part]}. Give each job its own trainer.default_root_dir, or give a file's path."
        )
    return path


def log_beside_checkpoint(cli: LightningCLI, path: str, job: Any) -> None:
    """Moves the Trainer's own logger into the folder of the run that is being resumed.

    It gets a subfolder, because CSVLogger deletes the metrics.csv that it finds.
    """
    logger: Any = cli.trainer.logger
    # A GuideModule adds its own only when the run starts.
    given = (c for c in cli.trainer.checkpoint_callbacks if isinstance(c, Checkpoint))
    checkpoint = next(given, Checkpoint())
    if logger is None or checkpoint.dirpath is not None:
        return
    run = Path(path).absolute().parent.parent
    if not os.path.isfile(path) or run.parent != Path(logger.root_dir).absolute():
        return
    # With another monitor, or files that it can't read safely, the Checkpoint takes a new folder.
    monitor = checkpoint._given_monitor or getattr(cli.model, "monitor", "val_loss")
    saved = {} if job.get("weights_only") is False else _our_part(path, job).get("run", {})
    if saved.get("monitor") == monitor:
        name = next(name for n in count(1) if not (run / (name := f"resume_{n}")).exists())
        version = os.path.join(run.name, name)
        cli.trainer.logger = type(logger)(logger.save_dir, name=logger.name, version=version)


def _our_part(path: str, job: Any) -> dict[str, Any]:
    if job.get("weights_only") is False:
        return stamped(TorchCheckpointIO().load_checkpoint(path, weights_only=False))
    return stamped(read_training_checkpoint(path, verify=False))


def _newest_folder(trainer: Any) -> tuple[str | None, str]:
    """Returns the folder, if any holds a checkpoint, and the place that was searched."""
    names = (run_folder.BEST, run_folder.LAST)
    for callback in trainer.checkpoint_callbacks:
        if isinstance(callback, Checkpoint) and callback.dirpath is not None:
            folder = str(callback.dirpath)
            found = any(run_folder.exists(os.path.join(folder, name)) for name in names)
            return folder if found else None, folder
    logger = trainer.logger
    root = Path(getattr(logger, "save_dir", None) or trainer.default_root_dir).absolute()
    folders = [f for pattern in _RUN_PATTERNS for f in root.glob(pattern + run_folder.CHECKPOINTS)]
    if logger is not None:
        folders += (root / str(logger.name)).glob(f"*/{run_folder.CHECKPOINTS}")
    files = [folder / name for folder in folders for name in names if (folder / name).is_file()]
    newest = max(files, key=lambda file: file.stat().st_mtime_ns, default=None)
    return None if newest is None else str(newest.parent), str(root)


def _dataset_class(config: Mapping[str, Any]) -> dict[str, str]:
    """GuideDataModule serves any data, so the dataset that a config gives it counts as well."""
    data = config.get("data") or {}
    train = data.get("init_args", data).get("train")
    if isinstance(train, Mapping) and "class_path" in train:
        return {"dataset": train["class_path"].rpartition(".")[2]}
    return {}
