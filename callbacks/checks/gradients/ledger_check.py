"""When the rules that read the ledger give their verdicts."""

from typing import Any

from typing_extensions import override

from lit_guide.callbacks._guard.check import Check
from lit_guide.callbacks._guard.run import Run
from lit_guide.callbacks.checks.gradients.ledger import Entry, Ledger
from lit_guide.callbacks.checks.gradients.reading import layer_of

# "Never" is only sure when the run ends. A long run hears sooner, once a late start is unlikely.
_PATIENCE_EPOCHS, _PATIENCE_STEPS, _LONGEST_PATIENCE_STEPS = 3, 300, 2000
_FEWEST_STEPS = 6


class LedgerCheck(Check):
    """A rule about what never happens to a parameter. No entry fits more than one such rule."""

    needs_whole_model = True

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.ledger = self.observer(Ledger)

    def judge(self, entries: list[Entry], is_final: bool) -> None:
        """Reports on trainable parameters that have been watched for long enough."""
        raise NotImplementedError

    @override
    def on_train_batch_end(self, outputs: Any, batch: Any) -> None:
        is_late = self.ledger.epochs >= _PATIENCE_EPOCHS
        patience = _PATIENCE_STEPS if is_late else _LONGEST_PATIENCE_STEPS
        if self.ledger.steps >= patience:
            self.judge(self._watched_for(patience), is_final=False)

    @override
    def on_end(self) -> None:
        self.judge(self._watched_for(_FEWEST_STEPS), is_final=True)

    @override
    def is_undecided(self) -> bool:
        # A layer that is still may only be starting late.
        entries = [e for e in self.ledger.entries.values() if e.parameter.requires_grad]
        return len(layers_of([e for e in entries if e.has_changed])) < len(layers_of(entries))

    def _watched_for(self, steps: int) -> list[Entry]:
        latest = self.ledger.steps - steps
        return [
            entry
            for entry in self.ledger.entries.values()
            if entry.since <= latest
            and entry.parameter.requires_grad
            and entry.parameter.numel()
            and not self.is_ignored(entry.name)
        ]


def layers_of(entries: list[Entry]) -> list[str]:
    return list(dict.fromkeys(layer_of(entry.name) for entry in entries))
