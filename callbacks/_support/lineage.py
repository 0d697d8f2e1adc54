"""Which run a checkpoint belongs to, so that no run writes over another's files."""

import os
import shutil
from dataclasses import dataclass
from functools import partial
from typing import Any

import fsspec
from lightning.pytorch import LightningModule, Trainer

from lit_guide.callbacks._support import run_folder
from lit_guide.callbacks._support.checkpoint_file import read_checkpoint, stamped
from lit_guide.callbacks._support.errors import InputError
from lit_guide.callbacks._support.writing import write_whole


@dataclass(frozen=True)
class Home:
    """The folder that a run writes to, the best score in it, and the score that replaces that."""

    run_id: str
    folder: str
    best_score: float | None = None
    best_mode: str | None = None
    score_to_beat: float | None = None


def run_classes(module: LightningModule, datamodule: object) -> dict[str, str]:
    """What a run trains and on what, by bare names, since a script's module is `__main__`."""
    network = dict(module.named_children()).get("model")
    parts = {"model": module, "network": getattr(network, "_orig_mod", network), "data": datamodule}
    return {name: type(part).__name__ for name, part in parts.items() if part is not None}


def fresh_home(trainer: Trainer, run_id: str, dirpath: str | None) -> Home:
    if dirpath is None:
        return Home(run_id, run_folder.claim_checkpoint_folder(trainer))
    if found := run_folder.checkpoints_in(dirpath):
        raise InputError(
            f"{dirpath} already holds checkpoints ({os.path.basename(found[0])}), which this run "
            "would overwrite. Resume with ckpt_path='last', choose another dirpath, or leave "
            "dirpath out to get a new numbered folder."
        )
    return Home(run_id, dirpath)


def resumed_home(
    trainer: Trainer, run_id: str, monitor: str, dirpath: str | None, origin: str
) -> Home:
    """Goes on in the folder of the resumed file, or moves to a new one and takes the best along.

    The folder is judged by what it holds rather than by a stored path, so runs can be moved.
    """
    folder = dirpath or origin
    records = {name: _record(folder, name) for name in (run_folder.BEST, run_folder.LAST)}
    readable = [record for record in records.values() if record is not None]
    if readable and all(_is_same_run(record, run_id, monitor) for record in readable):
        best = records[run_folder.BEST]
        return _home_with(best, run_id, folder)

    if dirpath is not None and any(record.get("id") == run_id for record in readable):
        raise InputError(
            f"The checkpoints in {dirpath} were not chosen by {monitor!r}, so this run would "
            "replace their best. Keep the earlier monitor, or choose another dirpath."
        )
    folder = fresh_home(trainer, run_id, dirpath).folder
    best = _record(origin, run_folder.BEST)
    if best is None or not _is_same_run(best, run_id, monitor):
        return Home(run_id, folder)
    with fsspec.open(os.path.join(origin, run_folder.BEST), "rb") as source:
        write_whole(os.path.join(folder, run_folder.BEST), partial(shutil.copyfileobj, source))
    return _home_with(best, run_id, folder)


def _home_with(best: dict[str, Any] | None, run_id: str, folder: str) -> Home:
    if best is None:
        return Home(run_id, folder)
    score = best["best_score"]
    return Home(run_id, folder, score, best.get("mode"), best.get("score_to_beat", score))


def _record(folder: str, name: str) -> dict[str, Any] | None:
    """What a file says of its run: nothing if it isn't ours, and None if it can't be read."""
    try:
        return stamped(read_checkpoint(os.path.join(folder, name), verify=False)).get("run", {})
    except InputError:
        return None


def _is_same_run(record: dict[str, Any], run_id: str, monitor: str) -> bool:
    return record.get("id") == run_id and record.get("monitor") == monitor
