"""What each rank holds outside Lightning's checkpoint, and needs to go on exactly."""

from contextlib import suppress
from typing import TYPE_CHECKING, Any

import torch
from lightning.pytorch import Trainer

from lit_guide import seeding
from lit_guide._practices import metric_states
from lit_guide._practices.accumulation import holds_whole_gradients
from lit_guide.callbacks._support import internals, position
from lit_guide.callbacks._support.plain import NotPlainError, from_plain, to_plain

if TYPE_CHECKING:
    from lit_guide.module import GuideModule


def collect(trainer: Trainer, module: "GuideModule", has_stepped: bool) -> dict[str, Any]:
    """This rank's share, as plain data."""
    state, now = module._guide, position.current(trainer)
    share: dict[str, Any] = {"judged": state.schedule.judged_name(trainer), "metrics": {}}
    resetting = internals.logged_metric_objects(trainer, training=False)
    if now.batches is None:
        resetting += internals.logged_metric_objects(trainer, training=True)
    for name, metric in metric_states.within(module).items():
        if metric.update_called and not any(metric is other for other in resetting):
            with suppress(NotPlainError):
                share["metrics"][name] = to_plain(metric_states.of(metric))
    if now.batches is None:
        return share
    share["generators"] = generators(trainer)
    sums = internals.epoch_sums(trainer).items()
    share["sums"] = {key: to_plain(total.metric_state) for key, total in sums}
    share["log_calls"] = internals.epoch_log_calls(trainer)
    with suppress(NotPlainError):
        share["scores"] = to_plain(state.scores.training_totals())
    if now.batches and not has_stepped and holds_whole_gradients(trainer):
        named = module.named_parameters()
        share["gradients"] = {name: to_plain(p.grad) for name, p in named if p.grad is not None}
        share["window"] = state.accumulation.window
    return share


def generators(trainer: Trainer) -> Any:
    return to_plain(seeding.generator_states(trainer.strategy.root_device))


class CarryOver:
    """Puts a rank's share back, each part at the moment when nothing will undo it."""

    def __init__(self, share: dict[str, Any]) -> None:
        self._share = share
        self._sums: dict[str, Any] = dict(share.get("sums", {}))
        self._log_calls: dict[str, Any] = share.get("log_calls", {})

    def start(self, trainer: Trainer, module: "GuideModule") -> None:
        share, state, device = self._share, module._guide, trainer.strategy.root_device
        state.schedule.mark_judged(trainer, share.get("judged"))
        for name, metric in metric_states.within(module).items():
            if name in share.get("metrics", {}):
                metric_states.restore(metric, from_plain(share["metrics"][name], device))
        if share.get("scores"):
            state.scores.restore_training_totals(module, from_plain(share["scores"], device))
        if "gradients" in share:
            state.accumulation.window = share["window"]
            for name, parameter in module.named_parameters():
                parameter.grad = from_plain(share["gradients"].get(name), parameter.device)

    def restore_generators(self, trainer: Trainer) -> None:
        # Batch transfer hooks and validation draw before the next batch is seeded.
        if "generators" in self._share:
            states = from_plain(self._share["generators"])
            seeding.set_generator_states(states, trainer.strategy.root_device)

    def merge_sums(self, trainer: Trainer) -> None:
        """Adds the earlier part of the epoch to the user's logged scores, once they exist again."""
        for key, total in internals.epoch_sums(trainer).items() if self._sums else ():
            if key in self._sums:
                internals.add_to_epoch_sum(total, self._sums.pop(key))

    def hand_on(self, share: dict[str, Any]) -> None:
        """Adds what hasn't been logged again since the resume, for a run that stops once more."""
        if "sums" in share:
            share["sums"] = self._sums | share["sums"]
            share["log_calls"] = self._log_calls | share["log_calls"]

    def log_the_rest(self, trainer: Trainer) -> None:
        """At the epoch's end, logs the scores that only batches before the stop have logged."""
        logged = internals.epoch_log_calls(trainer)
        metrics = metric_states.within(trainer.lightning_module)
        for key, call in self._log_calls.items():
            if key in self._sums:
                zero = torch.zeros((), device=trainer.strategy.root_device)
                state = from_plain(self._sums[key], zero.device)
                internals.set_metric_state(internals.log_again(trainer, call, zero), state, 1)
            elif key not in logged and call["metric_attribute"] in metrics:
                internals.log_again(trainer, call, metrics[call["metric_attribute"]])
