"""Makes the user's own `self.log` and torchmetrics count each sample once over the ranks."""

from typing import Any

from lightning.pytorch import Trainer
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor

from lit_guide._practices import metric_states
from lit_guide.callbacks._support import internals


class BeforeFiller:
    """The user's running totals from before a filler batch."""

    def __init__(self, trainer: Trainer) -> None:
        metrics = metric_states.within(trainer.lightning_module).values()
        # torchmetrics can't sync a list that is empty on one rank, so there the filler stays.
        self._metrics = [
            (metric, _copied(metric_states.of(metric)))
            for metric in metrics
            if all(state for state in metric.metric_state.values() if isinstance(state, list))
        ]
        self._sums: dict[str, Any] = {
            key: _copied(total.metric_state)
            for key, total in internals.synced_sums(trainer).items()
        }

    def restore(self, trainer: Trainer) -> None:
        for metric, states in self._metrics:
            metric_states.restore(metric, states)
        for key, total in internals.synced_sums(trainer).items():
            state = self._sums.get(key) or internals.empty_state(total)
            internals.set_metric_state(total, state, total.update_count)


def keep_counts_exact(trainer: Trainer) -> None:
    """Lightning averages the ranks' sample counts as integers, so 7 and 6 would make 6."""
    for total in internals.synced_sums(trainer).values():
        if total.meta.is_mean_reduction:
            total.cumulated_batch_size = total.cumulated_batch_size.to(total.value.dtype)


def _copied(state: Any) -> Any:
    # Not deepcopy, which refuses a listed tensor that is still part of a graph.
    return apply_to_collection(state, Tensor, lambda tensor: tensor.detach().clone())
