"""Saves what it takes to repeat a run, and what came of it."""

import json
import math
import os
import subprocess
from typing import Any

import fsspec
import yaml
from lightning.pytorch import Callback, LightningModule, Trainer
from typing_extensions import override

from lit_guide._practices.rebuilding import store_arguments
from lit_guide.callbacks import Checkpoint
from lit_guide.callbacks._support import run_folder
from lit_guide.callbacks._support.checkpoint_file import stamp, versions
from lit_guide.callbacks._support.output import say
from lit_guide.module import GuideModule

CONFIG = "config.yaml"
RESULT = "result.json"
# The one builder that Lightning's load_from_checkpoint trusts.
_INSTANTIATOR = "lightning.pytorch.cli.instantiate_module"


class RunRecord(Callback):
    """Writes config.yaml and result.json to the run's folder, and the config into checkpoints.

    Args:
        config_text: The config as the parser takes it back.
        model: Its model section, with the values that argument links fill in.
    """

    def __init__(self, config_text: str, model: dict[str, Any]) -> None:
        self._model = model
        self._config_text = config_text
        self._config = yaml.safe_load(config_text)
        self._commit = _git_commit()
        self._folder: str | None = None
        self._has_trained = False
        self._result: dict[str, Any] = {}

    def folder(self, trainer: Trainer) -> str:
        """Returns the run's folder, with the config in it. Only rank 0 may ask."""
        if self._folder is None:
            self._folder = _folder_of_checkpoints(trainer) or run_folder.claim_run_folder(
                trainer, marker=CONFIG
            )
            _write(os.path.join(self._folder, CONFIG), self._config_text)
        return self._folder

    @override
    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # As early as the folder is known, so that a run that crashes has its config too.
        if _keeps_records(trainer):
            self.folder(trainer)

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._has_trained = True
        self.on_validation_start(trainer, pl_module)

    on_test_start = on_predict_start = on_validation_start

    @override
    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        stamp(checkpoint, config=self._config)
        model = self._model
        if "class_path" in model:
            arguments = {**model.get("init_args", {}), **model.get("dict_kwargs", {})}
            model = {"_class_path": model["class_path"], **arguments}
        if isinstance(pl_module, GuideModule):
            # Links that apply once the data is built leave no value in the config.
            given = _plain_arguments(pl_module)
            model = model | {name: given[name] for name in given if model.get(name) is None}
        # `save_hyperparameters` knows those too, but may have been told to ignore the network.
        saved = checkpoint.get("hyper_parameters", {})
        saved = saved if "_instantiator" in saved else {}
        checkpoint["hyper_parameters"] = {**model, **saved, "_instantiator": _INSTANTIATOR}
        checkpoint["hparams_name"] = "kwargs"

    @override
    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if not _keeps_records(trainer):
            return
        path = os.path.join(self.folder(trainer), RESULT)
        logged = trainer.callback_metrics.items()
        scores = {name: _number(value) for name, value in logged if not name.endswith("_step")}
        # Resuming a finished run trains nothing, and must not replace its result.
        if stage == "fit" and not self._has_trained and run_folder.exists(path):
            return
        seed = self._config.get("seed_everything")
        if stage == "fit" and isinstance(pl_module, GuideModule):
            seed = pl_module._guide.seed.value
        is_first = not self._result
        if is_first:
            self._result = {
                "command": stage,
                "scores": {},
                "best": _best(trainer) if stage == "fit" else None,
                "loaded_checkpoint": trainer.ckpt_path and str(trainer.ckpt_path),
                "seed": None if isinstance(seed, bool) else seed,
                "versions": versions(),
                **self._commit,
            }
        # A test that follows the fit in the same process adds to its scores.
        self._result["scores"].update(scores)
        _write(path, json.dumps(self._result, indent=2, ensure_ascii=False) + "\n")
        if is_first and stage != "predict":
            say(trainer, f"Saved {path}")


def _plain_arguments(module: GuideModule) -> dict[str, Any]:
    scratch: dict[str, Any] = {}
    store_arguments(module._guide.arguments, scratch)
    return scratch["hyper_parameters"]


def _keeps_records(trainer: Trainer) -> bool:
    return trainer.is_global_zero and not trainer.fast_dev_run  # type: ignore[attr-defined]


def _folder_of_checkpoints(trainer: Trainer) -> str | None:
    """A fit keeps its files with its checkpoints, which a resumed run finds in its old folder."""
    checkpoint = trainer.checkpoint_callback
    if trainer.state.fn != "fit" or not isinstance(checkpoint, Checkpoint):
        return None
    if checkpoint._given_dirpath is not None or checkpoint.dirpath is None:
        return None
    parent, name = os.path.split(str(checkpoint.dirpath))
    return parent if name == run_folder.CHECKPOINTS else None


def _best(trainer: Trainer) -> dict[str, Any] | None:
    checkpoint: Any = trainer.checkpoint_callback
    if getattr(checkpoint, "best_model_score", None) is None:
        return None
    score = _number(checkpoint.best_model_score)
    return {"monitor": checkpoint.monitor, "score": score, "path": checkpoint.best_model_path}


def _number(value: Any) -> float | None:
    """JSON has no NaN or infinity."""
    return float(value) if math.isfinite(value) else None


def _git_commit() -> dict[str, Any]:
    def git(*arguments: str) -> str:
        command = ["git", "--no-optional-locks", *arguments]
        done = subprocess.run(command, capture_output=True, check=True, timeout=10)
        return done.stdout.decode(errors="replace").strip()

    try:
        commit = git("rev-parse", "HEAD")
        return {"git_commit": commit, "git_dirty": bool(git("status", "--porcelain", "-uno"))}
    except (OSError, subprocess.SubprocessError):
        return {"git_commit": None, "git_dirty": None}


def _write(path: str, text: str) -> None:
    with fsspec.open(path, "w", encoding="utf-8", auto_mkdir=True) as file:
        file.write(text)
