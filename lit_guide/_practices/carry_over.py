"""What each rank holds outside Lightning's checkpoint, and needs to go on exactly."""

from contextlib import suppress
from typing import TYPE_CHECKING, Any

from lightning.pytorch import Trainer
from torchmetrics import Metric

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
    has_batches_left = now.batches is not None and not position.is_epochs_last_batch(trainer)
    resetting = internals.logged_metric_objects(trainer, training=False)
    if not has_batches_left:
        resetting += internals.logged_metric_objects(trainer, training=True)
    for name, metric in _own_metrics(module).items():
        if metric.update_called and not any(metric is other for other in resetting):
            with suppress(NotPlainError):
                share["metrics"][name] = to_plain(metric_states.of(metric))
    if now.batches is None:
        return share
    share["generators"] = to_plain(seeding.generator_states(trainer.strategy.root_device))
    if has_batches_left:
        sums = internals.epoch_sums(trainer).items()
        share["sums"] = {key: to_plain(total.metric_state) for key, total in sums}
    else:
        # No step will log these again, so the resumed run logs their final values.
        share["final_scores"] = to_plain(internals.training_epoch_scores(trainer))
    with suppress(NotPlainError):
        share["scores"] = to_plain(state.scores.training_totals())
    if now.batches and not has_stepped and holds_whole_gradients(trainer):
        named = module.named_parameters()
        share["gradients"] = {name: to_plain(p.grad) for name, p in named if p.grad is not None}
        share["window"] = state.accumulation.window
    return share


class CarryOver:
    """Puts a rank's share back, each part at the moment when nothing will undo it."""

    def __init__(self, share: dict[str, Any]) -> None:
        self._share = share
        self._sums: dict[str, Any] = share.get("sums", {})

    def start(self, trainer: Trainer, module: "GuideModule") -> None:
        share, state, device = self._share, module._guide, trainer.strategy.root_device
        state.schedule.mark_judged(trainer, share.get("judged"))
        for name, metric in _own_metrics(module).items():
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


def _own_metrics(module: "GuideModule") -> dict[str, Metric]:
    return {name: part for name, part in module.named_modules() if isinstance(part, Metric)}
