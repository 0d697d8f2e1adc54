"""Our part of a checkpoint file, and reading such files safely."""

import pickle
import re
import zipfile
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from platform import python_version
from typing import Any

import torch
from fsspec.core import url_to_fs
from lightning.pytorch import Trainer
from lightning.pytorch.plugins import TorchCheckpointIO
from typing_extensions import override

from lit_guide.callbacks._support.errors import InputError, MissingFileError
from lit_guide.callbacks._support.writing import write_whole

FORMAT_VERSION = 1
_KEY = "lit_guide"
_PACKAGES = ("lit-guide", "torch", "lightning", "torchmetrics", "numpy")


def versions() -> dict[str, str]:
    """The versions that a run's numbers depend on."""
    # torch's own string also names the build, such as +cpu.
    return {**_installed_versions(), "torch": str(torch.__version__)}


@cache
def _installed_versions() -> dict[str, str]:
    found = {"python": python_version()}
    for package in _PACKAGES:
        try:
            found[package] = version(package)
        except PackageNotFoundError:
            found[package] = "unknown"
    return found


def stamp(checkpoint: dict[str, Any], **entries: Any) -> None:
    """Adds plain data to our part of a checkpoint that is about to be saved."""
    ours = checkpoint.setdefault(_KEY, {})
    ours.update(format_version=FORMAT_VERSION, versions=versions(), **entries)


def stamped(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Our part of a loaded checkpoint. It is empty for a file that plain Lightning wrote."""
    return checkpoint.get(_KEY, {})


def read_checkpoint(path: Any, *, verify: bool = True) -> dict[str, Any]:
    """Loads a checkpoint onto the CPU without running code from it, or says why it can't.

    Args:
        path: A local path, or a URL that fsspec opens.
        verify: Whether to check the tensors against their checksums. Without it, a local file's
            tensors aren't read at all, which suits a look at the metadata.
    """
    filesystem, location = url_to_fs(str(path))
    if not filesystem.isfile(location):
        problem = "is a folder" if filesystem.exists(location) else "does not exist"
        raise MissingFileError(
            f"The checkpoint {path} {problem}. Give the path of a .ckpt file, "
            "such as lightning_logs/version_0/checkpoints/best.ckpt."
        )
    with filesystem.open(location, "rb") as file:
        try:
            archived = zipfile.is_zipfile(file)
            if archived and verify:
                _verify_checksums(file)
            file.seek(0)
            lazily = archived and not verify and "file" in filesystem.protocol
            source = location if lazily else file
            checkpoint = torch.load(source, map_location="cpu", weights_only=True, mmap=lazily)
        except MemoryError:
            raise
        except Exception as error:
            raise InputError(_why_unreadable(path, error)) from None
    if not isinstance(checkpoint, dict):
        raise InputError(f"{path} holds no checkpoint. Give a .ckpt file that a Trainer saved.")
    found = stamped(checkpoint).get("format_version", FORMAT_VERSION)
    if found > FORMAT_VERSION:
        raise InputError(
            f"The checkpoint {path} has format version {found}, and this lit-guide reads up to "
            f"{FORMAT_VERSION}. Upgrade lit-guide to open it."
        )
    return checkpoint


def read_training_checkpoint(path: Any, *, verify: bool = True) -> dict[str, Any]:
    """Like `read_checkpoint`, for callers that need a file that a Trainer wrote."""
    checkpoint = read_checkpoint(path, verify=verify)
    if "state_dict" not in checkpoint or "pytorch-lightning_version" not in checkpoint:
        raise InputError(
            f"{path} is not a Lightning checkpoint. Give a .ckpt file that a Trainer saved; "
            "a bare state dict loads with network.load_state_dict()."
        )
    return checkpoint


def _verify_checksums(file: Any) -> None:
    # torch.load skips this, so changed bytes inside a tensor would load as wrong weights.
    with zipfile.ZipFile(file) as archive:
        has_checksums = any(entry.CRC for entry in archive.infolist())
        if has_checksums and archive.testzip() is not None:
            raise zipfile.BadZipFile


def _why_unreadable(path: Any, error: Exception) -> str:
    refused = re.search(r"GLOBAL (\S+)", str(error))
    if isinstance(error, pickle.UnpicklingError) and refused:
        return (
            f"The checkpoint {path} holds a {refused[1]}, which can't be loaded safely. Save only "
            "plain values, or pass weights_only=False if you trust the file."
        )
    return (
        f"The checkpoint {path} is damaged, or is not a checkpoint. Copy it again, or use "
        "the run's other file (best.ckpt or last.ckpt)."
    )


class CheckedIO(TorchCheckpointIO):
    """Never leaves half a file, and gives `ckpt_path=` the checks of `read_checkpoint`."""

    @override
    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None
    ) -> None:
        if storage_options is not None:
            super().save_checkpoint(checkpoint, path, storage_options)
        else:
            write_whole(str(path), lambda file: torch.save(checkpoint, file))

    @override
    def load_checkpoint(
        self, path: Any, map_location: Any = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        if weights_only is False:
            return super().load_checkpoint(path, weights_only=False)
        return read_training_checkpoint(path)


def check_reads(trainer: Trainer) -> None:
    """Makes the Trainer go through `CheckedIO`, unless the user brought an IO plugin."""
    # By name, because each of Lightning's namespaces has its own class.
    if type(trainer.strategy.checkpoint_io).__name__ == "TorchCheckpointIO":
        trainer.strategy.checkpoint_io = CheckedIO()
