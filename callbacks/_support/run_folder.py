"""Where a run keeps its files."""

import os
from itertools import count

from fsspec.core import url_to_fs
from lightning.pytorch import Trainer

BEST = "best.ckpt"
LAST = "last.ckpt"
CHECKPOINTS = "checkpoints"


def logger_folder(trainer: Trainer) -> str | None:
    """The first logger's folder for this run, by Lightning's own naming."""
    logger = trainer.logger
    if logger is None or logger.version is None:
        return None
    version = logger.version if isinstance(logger.version, str) else f"version_{logger.version}"
    return os.path.join(logger.save_dir or trainer.default_root_dir, str(logger.name), version)


def claim_run_folder(trainer: Trainer, marker: str) -> str:
    """Returns a folder that no other run has: the logger's, or else the next numbered one.

    Args:
        trainer: Its logger and `default_root_dir` say where runs go.
        marker: A file or folder whose presence shows that another run has the logger's folder.
    """
    folder = logger_folder(trainer)
    if folder is not None and not exists(os.path.join(folder, marker)):
        return folder
    root = os.path.join(trainer.default_root_dir, "lightning_logs")
    return new_numbered_folder(root if folder is None else os.path.dirname(folder))


def claim_checkpoint_folder(trainer: Trainer) -> str:
    """Creates and returns an empty checkpoint folder in a run folder of its own."""
    while True:
        folder = os.path.join(claim_run_folder(trainer, CHECKPOINTS), CHECKPOINTS)
        if _create(folder):
            return folder


def new_numbered_folder(root: str) -> str:
    filesystem, location = url_to_fs(root)
    names = filesystem.ls(location, detail=False) if filesystem.exists(location) else []
    suffixes = [os.path.basename(name).removeprefix("version_") for name in names]
    first = max((int(suffix) + 1 for suffix in suffixes if suffix.isdecimal()), default=0)
    folders = (os.path.join(root, f"version_{number}") for number in count(first))
    return next(filter(_create, folders))


def checkpoints_in(folder: str) -> list[str]:
    filesystem, location = url_to_fs(folder)
    if not filesystem.isdir(location):
        return []
    names = (os.path.basename(name) for name in filesystem.ls(location, detail=False))
    return sorted(os.path.join(folder, name) for name in names if name.endswith(".ckpt"))


def exists(path: str) -> bool:
    filesystem, location = url_to_fs(path)
    return bool(filesystem.exists(location))


def _create(folder: str) -> bool:
    """Creating is the claim: of two jobs that start at once, only one succeeds."""
    filesystem, location = url_to_fs(folder)
    filesystem.makedirs(os.path.dirname(location), exist_ok=True)
    try:
        filesystem.makedirs(location, exist_ok=False)
    except FileExistsError:
        return False
    return True
