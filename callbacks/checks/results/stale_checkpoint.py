"""The rule stale-checkpoint."""

import os
import re
from dataclasses import dataclass
from typing import Any

from typing_extensions import override

from lit_guide.callbacks._guard.check import Check
from lit_guide.callbacks._guard.run import Run
from lit_guide.callbacks._guard.short_run import is_shortened
from lit_guide.callbacks._support import internals
from lit_guide.callbacks.checkpoint import Checkpoint
from lit_guide.callbacks.checks.results.monitors import (
    as_number,
    checkpoint_callbacks,
    described,
    logged_name,
    validates_within_epochs,
)
from lit_guide.callbacks.checks.results.save_times import (
    epochs_after_last_save,
    saves_between_validations,
)

# After one epoch without improvement, last.ckpt usually catches up by itself.
_EPOCHS_TO_WAIT = 2
_UNSCORED = "Those weights were never scored, so the best checkpoint may not be the best."
_SAVE_WITH_SCORE = (
    "let it save right after the score is logged: drop every_n_train_steps, "
    "train_time_interval and save_on_train_epoch_end, and set the Trainer's "
    "val_check_interval. For periodic saves, add a ModelCheckpoint without a monitor."
)
_DROPS_TRAINING = "Resuming from it, or testing it, silently drops the training since then."
_KEEP_LAST_APART = (
    "move save_last=True to a ModelCheckpoint(save_on_train_epoch_end=True) without a monitor or "
    "an interval, or use lit_guide's Checkpoint."
)


@dataclass
class _Saver:
    """What a ModelCheckpoint had done when it was last looked at."""

    callback: Any
    chosen_score: Any
    saved_step: int
    last_step: int
    score: Any = None
    score_step: int = 0
    last_modified: int | None = None
    epochs_passed_over: int = 0


class StaleCheckpoint(Check):
    """A checkpoint was chosen on an old score, or last.ckpt is not the latest state.

    Why it matters:
        A save that is triggered by steps or time is ranked by the previous validation, so the
        "best" file holds weights that were never scored. And with a monitor, Lightning rewrites
        last.ckpt only when it also writes a best one, so resuming from it silently drops every
        epoch since the last improvement.

    Failing:
        best = pl.callbacks.ModelCheckpoint(monitor="val_loss", every_n_train_steps=5)
        fit(Base(), callbacks=[best])

    Fixed:
        best = pl.callbacks.ModelCheckpoint(monitor="val_loss")
        latest = pl.callbacks.ModelCheckpoint(every_n_train_steps=4, save_last=True)
        fit(Base(), callbacks=[best, latest])

    Stays quiet on:
        Periodic saves without a monitor, scores that are logged on every step, and lit-guide's
        `Checkpoint`. A monitor with `save_last=True` draws a warning only once last.ckpt has
        missed two epochs in a row, or the end of the run. A periodic last.ckpt that misses the
        run's last few steps is a hint. Under `lit-guide check` the settings are judged, and
        `save_last=True` with a monitor is a hint.

    Known false alarms and misses:
        It misses an old score that is logged again as if it were new, and files that are written
        by anything but a ModelCheckpoint.
    """

    rule = "stale-checkpoint"
    every_step = frozenset({"on_train_batch_start"})

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._savers: list[_Saver] = []
        self._run_start = self._epoch_start = self._longest_epoch = 0
        self._logged_by_validation: set[str] = set()

    @override
    def on_train_start(self) -> None:
        self._run_start = self._epoch_start = self.run.step
        self._savers = [
            _Saver(each, each.current_score, internals.last_saved_step(each), self.run.step)
            for each in checkpoint_callbacks(self.run.trainer)
            if (each.monitor or each.save_last) and not isinstance(each, Checkpoint)
        ]
        for saver in self._savers:
            saver.last_modified = _modified(saver.callback)
        if not self._savers or self.run.trainer.fast_dev_run:
            self.retire()
        saves_by_epoch = all(saver.callback.every_n_epochs for saver in self._savers)
        if saves_by_epoch and not validates_within_epochs(self.run.trainer):
            self.listen_on_every_step()

    @override
    def on_train_epoch_start(self) -> None:
        self._look()
        for saver in self._keepers_of_last():
            is_passed_over = _was_passed_over(saver) and saver.score_step > self._epoch_start
            saver.epochs_passed_over += is_passed_over
            if saver.epochs_passed_over >= _EPOCHS_TO_WAIT:
                self._report_behind(saver)
        self._epoch_start = self.run.step

    @override
    def on_train_batch_start(self, batch: Any) -> None:
        self._look()

    @override
    def on_eval_start(self) -> None:
        self._look()

    @override
    def on_eval_end(self) -> None:
        self._logged_by_validation |= internals.names_in_running_loop(self.run.trainer)

    @override
    def on_train_epoch_end(self) -> None:
        self._look()
        self._longest_epoch = max(self._longest_epoch, self.run.step - self._epoch_start)

    @override
    def on_end(self) -> None:
        if is_shortened(self.run.trainer):
            self._judge_settings()
        self._look(is_end=True)
        for saver in self._keepers_of_last():
            if lag := self.run.step - saver.last_step:
                misses_an_epoch = saver.callback.every_n_epochs and lag >= self._longest_epoch
                self._report_behind(saver, is_hint=not (misses_an_epoch or _was_passed_over(saver)))

    def _judge_settings(self) -> None:
        """In a shortened run, saves and validations don't fall where they would in the whole."""
        validated = {logged_name(name) for name in self._logged_by_validation}
        for callback in (saver.callback for saver in self._savers):
            name, epochs = described(callback), callback.every_n_epochs
            if callback.save_last and (lost := epochs_after_last_save(callback, self.run.trainer)):
                seen = f"{name} saves every {epochs} epochs, so last.ckpt misses the last {lost}."
                self.report(
                    "last.ckpt", f"{seen}\n{_DROPS_TRAINING}", _KEEP_LAST_APART, cause="last"
                )
            if not callback.monitor or callback.save_top_k in (0, -1):
                continue
            occasion = saves_between_validations(callback, self.run.trainer)
            if occasion and logged_name(callback.monitor) in validated:
                seen = f"{name} saves {occasion}, and ranks by the validation before."
                self.report(name, f"{seen}\n{_UNSCORED}", _SAVE_WITH_SCORE, cause="score")
            elif callback.save_last and epochs == 1:
                seen = f"{name} rewrites last.ckpt only when {callback.monitor} improves."
                message = f"{seen}\n{_DROPS_TRAINING}"
                self.report("last.ckpt", message, _KEEP_LAST_APART, cause="last", severity="hint")

    def _look(self, is_end: bool = False) -> None:
        """Checkpoint callbacks run after the guard, so a save shows in the next hook."""
        step, scores = self.run.step, internals.latest_scores(self.run.trainer)
        for saver in self._savers:
            callback = saver.callback
            # Lightning keeps showing the same tensor until the score is logged again.
            if (score := scores.get(callback.monitor)) is not saver.score:
                # The end of a run moves all scores to the CPU, which makes none of them new.
                if not (is_end and as_number(score) == as_number(saver.score)):
                    saver.score_step = step
                saver.score = score
            if (saved := internals.last_saved_step(callback)) != saver.saved_step:
                saver.saved_step = saver.last_step = saved
                saver.last_modified, saver.epochs_passed_over = _modified(callback), 0
                self._check_name_of_last(callback)
            if callback.current_score is not saver.chosen_score:
                saver.chosen_score = callback.current_score
                if score is not None and saver.score_step < saved and self._is_faithful(callback):
                    self._report_old_score(saver, is_end)

    def _is_faithful(self, callback: Any) -> bool:
        """Whether its saves fall among the validations as they would in the whole run."""
        trainer = self.run.trainer
        once_an_epoch = trainer.check_val_every_n_epoch == 1 and not validates_within_epochs(
            trainer
        )
        return not is_shortened(trainer) or bool(callback.every_n_epochs and once_an_epoch)

    def _keepers_of_last(self) -> list[_Saver]:
        """Those with a last.ckpt, brought up to date with writes that went round the callback."""
        keepers = [saver for saver in self._savers if saver.callback.last_model_path]
        for saver in keepers:
            if (modified := _modified(saver.callback)) != saver.last_modified:
                saver.last_step, saver.last_modified = self.run.step, modified
                saver.epochs_passed_over = 0
        trainer = self.run.trainer
        return keepers if trainer.is_global_zero and not is_shortened(trainer) else []

    def _report_old_score(self, saver: _Saver, is_end: bool) -> None:
        callback = saver.callback
        if ("score", "warning") in self._reported:
            return
        # A run that is cut short saves once more, which is harmless unless that file wins.
        is_runner_up = list(callback.best_k_models)[-1:] != [callback.best_model_path]
        self.report(
            described(callback),
            f"{described(callback)} chose the weights of step {saver.saved_step} on a score from "
            f"step {saver.score_step}.\n{_UNSCORED}",
            _SAVE_WITH_SCORE,
            cause="score",
            severity="hint" if is_end and is_runner_up else None,
        )

    def _report_behind(self, saver: _Saver, is_hint: bool = False) -> None:
        callback = saver.callback
        occasion = f"{callback.monitor} improves" if _was_passed_over(saver) else "a save is due"
        content = f"holds step {saver.last_step}"
        if saver.last_step == self._run_start:
            content = "is still the file from before this run"
        self.report(
            os.path.basename(callback.last_model_path),
            f"last.ckpt {content}, while the run is at step {self.run.step}: "
            f"{described(callback)} rewrites it only when {occasion}.\n{_DROPS_TRAINING}",
            _KEEP_LAST_APART,
            cause="last",
            severity="hint" if is_hint else None,
        )

    def _check_name_of_last(self, callback: Any) -> None:
        folder, name = os.path.split(callback.last_model_path)
        if name != (plain := re.sub(r"-v\d+(?=\.\w+$)", "", name)):
            self.report(
                plain,
                f"{os.path.join(folder, plain)} was there already, so this run's latest state "
                f"goes to {name}.\nResuming from {plain} would load the older file.",
                "give each run a dirpath of its own, or pass enable_version_counter=False.",
                cause="last",
            )


def _was_passed_over(saver: _Saver) -> bool:
    """Whether a score came in, at which the callback would have saved had it been good enough."""
    callback = saver.callback
    is_judged_at_once = callback.every_n_epochs == 1 and callback.save_top_k > 0
    return is_judged_at_once and saver.score is not None and saver.score_step > saver.last_step


def _modified(callback: Any) -> int | None:
    try:
        return os.stat(callback.last_model_path).st_mtime_ns
    except OSError:
        return None
