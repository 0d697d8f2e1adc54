"""Which parameters and buffers differ after an evaluation, and stay that way."""

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from lit_guide.callbacks._guard.call_site import CallSite
from lit_guide.callbacks._guard.evaluation import Evaluation
from lit_guide.callbacks._guard.run import Run
from lit_guide.callbacks.checks.mode.fingerprints import (
    Fingerprint,
    changed,
    fingerprints,
    saved_state,
)

State = dict[str, Fingerprint]


@dataclass
class Changes:
    """What one evaluation did to the state.

    Attributes:
        originals: States from before its passes. To come back to any of them is no change.
        names: What changed during its passes.
        ongoing: What changed again after the first pass, which filling a cache doesn't.
    """

    evaluation: Evaluation
    originals: list[State]
    is_first: bool
    names: list[str] = field(default_factory=list)
    ongoing: set[str] = field(default_factory=set)
    site: CallSite | None = None
    calls: Counter[int] = field(default_factory=Counter)

    def forget_what_was_restored(self, root: nn.Module) -> None:
        if self.names:
            now = state_of(root, set(self.names))
            for original in self.originals:
                still = set(changed(original, now))
                self.names = [name for name in self.names if name in still or name not in original]


def state_of(root: nn.Module, names: set[str] | None = None) -> State:
    return fingerprints({n: t for n, _, t in saved_state(root) if names is None or n in names})


def buffer_state_of(root: nn.Module, also: set[int]) -> State:
    tensors = {name: tensor for name, _, tensor in saved_state(root, with_parameters=bool(also))}
    return fingerprints(
        {n: t for n, t in tensors.items() if not isinstance(t, nn.Parameter) or id(t) in also}
    )


def may_be_last_batch(run: Run, batch_idx: int, loader: int) -> bool:
    """A stream doesn't tell, so there it is true ever more rarely."""
    counts: Any = getattr(run.trainer, f"num_{run.eval_split}_batches")
    count = counts[min(loader, len(counts) - 1)] if isinstance(counts, list) else counts
    return batch_idx + 1 == count or (math.isinf(count) and (batch_idx + 1).bit_count() == 1)
