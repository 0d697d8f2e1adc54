"""The length that a run's Trainer asks for."""

import math
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Plan:
    """How long the run is meant to be. What isn't known is infinite.

    Attributes:
        max_epochs: The Trainer's, of which `max_steps` may leave fewer.
        has_short_epochs: Whether the Trainer limits the batches in an epoch.
    """

    epochs: float
    steps: float
    steps_per_epoch: float
    batches: float
    max_epochs: float
    has_short_epochs: bool

    @property
    def ends_early(self) -> bool:
        return self.max_epochs < math.inf and self.steps < self.max_epochs * self.steps_per_epoch

    @property
    def is_limited(self) -> bool:
        return self.ends_early or self.has_short_epochs


def planned_run(trainer: Any) -> Plan:
    accumulation = trainer.accumulate_grad_batches
    batches = trainer.num_training_batches
    per_epoch = batches if batches == math.inf else max(1, math.ceil(batches / accumulation))
    epochs = math.inf if trainer.max_epochs in (None, -1) else trainer.max_epochs
    limit = trainer.limit_train_batches
    limits = (epochs, batches == limit if isinstance(limit, int) else limit < 1)
    if 0 <= trainer.max_steps < epochs * per_epoch:
        steps = trainer.max_steps
        if per_epoch < math.inf:
            epochs = math.ceil(steps / per_epoch)
        return Plan(epochs, steps, per_epoch, steps * accumulation, *limits)
    return Plan(epochs, epochs * per_epoch, per_epoch, epochs * batches, *limits)
