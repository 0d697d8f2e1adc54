"""The rule missing-from-optimizer."""

from typing_extensions import override

from lit_guide.callbacks._support.output import shortlist
from lit_guide.callbacks.checks.gradients.ledger import Entry
from lit_guide.callbacks.checks.gradients.ledger_check import LedgerCheck, layers_of


class MissingFromOptimizer(LedgerCheck):
    """A parameter got gradients but is in no optimizer.

    It is named when the run ends. A long run hears after three epochs and 300 steps, or after
    2000 steps.

    Why it matters:
        The parameter never learns, although each backward pass pays for its gradient. Nothing
        clears that gradient either, so it grows, and distorts any norm that includes it.

    Failing:
        class Model(Base):
            def configure_optimizers(self):
                return torch.optim.Adam(self.net[0].parameters(), lr=0.01)

        fit(Model())

    Fixed:
        class Model(Base):
            def configure_optimizers(self):
                return torch.optim.Adam(self.parameters(), lr=0.01)

        fit(Model())

    Stays quiet on:
        Weights that are updated by hand or by an optimizer that Lightning doesn't know, frozen
        parts, and groups that join the optimizer later.

    Known false alarms and misses:
        It warns of a part that was left out in order to freeze it, or that would join much later.
        It misses tensors that the module doesn't register, and runs of fewer than six steps.
    """

    rule = "missing-from-optimizer"

    @override
    def judge(self, entries: list[Entry], is_final: bool) -> None:
        groups = self.ledger.groups()
        missing = [
            entry
            for entry in entries
            if entry.has_gradient
            and not (entry.has_changed or entry.has_optimizer or entry.parameter in groups)
        ]
        if not missing:
            return
        layers = layers_of(missing)
        self.report(
            layers[0],
            f"No optimizer holds {shortlist([entry.name for entry in missing])}, after "
            f"{self.ledger.steps - missing[0].since} steps with gradients.\n"
            "These weights stay as they began, while the rest of the model learns around them.",
            "pass them to the optimizer, with add_param_group() if they are made or unfrozen "
            "later. To freeze them, call requires_grad_(False).",
            modules=layers,
        )
        self.retire()
