"""The rule no-gradient."""

from torch import Tensor
from torch.optim import LBFGS
from typing_extensions import override

from lit_guide.callbacks._guard.run import Run
from lit_guide.callbacks._guard.short_run import is_shortened
from lit_guide.callbacks._support.output import shortlist
from lit_guide.callbacks.checks.gradients.influence import Influence
from lit_guide.callbacks.checks.gradients.ledger import Entry
from lit_guide.callbacks.checks.gradients.ledger_check import LedgerCheck, layers_of
from lit_guide.callbacks.checks.gradients.reading import is_nonzero, layer_of
from lit_guide.callbacks.finding import Severity

# A zero-initialized branch wakes one layer a step, and later still under a warm-up.
_FEWEST_STEPS_OF_ZEROS = 12


class NoGradient(LedgerCheck):
    """A trainable parameter never got a gradient.

    It is named when the run ends. A long run hears after three epochs and 300 steps, or after
    2000 steps.

    Why it matters:
        The layer keeps its initial weights while the rest of the model learns around it, so the
        loss falls and nothing looks wrong.

    Failing:
        class Model(Base):
            def forward(self, x):
                return self.net[1:](self.net[0](x).detach())

        fit(Model())

    Fixed:
        class Model(Base):
            def forward(self, x):
                return self.net[1:](self.net[0](x))

        fit(Model())

    Stays quiet on:
        Parts that are used only now and then, zero-initialized branches, and teachers that are
        frozen, averaged or in no optimizer. A layer that never runs, whose output is dropped, or
        that runs in eval mode gets a hint. So does a bias that drops out of a loss on derivatives.

    Known false alarms and misses:
        It warns of a part that is cut off on purpose but left trainable, also if it would join the
        loss much later. After a resume, only the optimizer's state shows that a part had gradients
        before, and plain SGD and LBFGS keep none for each part. Weight decay, Adamax, Rprop, ASGD
        and Adagrad with an initial sum fill it even from gradients of zero, so where there is such
        state, zeros get only a hint. It misses gradients that stop in mid-run. Inside compiled code
        it can't see whether a layer is used, and gives a hint.
    """

    rule = "no-gradient"

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._influence = self.observer(Influence)
        self._updated_before_resume: set[Tensor] = set()

    @override
    def on_train_start(self) -> None:
        self._updated_before_resume = {
            parameter
            for optimizer in (self.run.trainer.optimizers if self.run.step else ())
            for parameter, state in optimizer.state.items()
            # LBFGS keeps the state of all parameters with the first.
            if _shows_an_update(state) and not isinstance(optimizer, LBFGS)
        }

    @override
    def judge(self, entries: list[Entry], is_final: bool) -> None:
        groups, influence = self.ledger.groups(), self._influence
        without = [e for e in entries if not e.has_gradient and e.parameter in groups]
        # What changes without a backward pass is updated by hand, like an averaged teacher.
        unreached = [e for e in without if not e.was_reached and not e.has_changed]
        unreached = [e for e in unreached if e.parameter not in self._updated_before_resume]
        held_in_eval = influence.ran - influence.ran_in_train_mode
        used = influence.mattered - held_in_eval
        if cut_off := [e for e in unreached if e.parameter in used]:
            self._report(
                cut_off,
                "took part in training but got no gradient",
                "Something cuts the graph before the loss, so these weights stay as they began.",
                "remove the detach(), .data, item(), no_grad() or argmax on the way, or add the "
                "missing term to the loss; behind frozen layers, checkpoint() needs "
                "use_reentrant=False. To freeze a part, call requires_grad_(False).",
            )
        elif is_final and (dead := self._only_zeros(without)):
            # A term of the loss may be held at zero for longer than a shortened run lasts.
            is_unsure = is_shortened(self.run.trainer) or all(
                entry.parameter in self._updated_before_resume for entry in dead
            )
            self._report(
                dead,
                "got only gradients of zero",
                "The loss doesn't respond to these weights, so they learn nothing.",
                "look for round() or sign(), a factor of 0, dead ReLUs, or layers in a row that "
                "all start at zero.",
                severity="hint" if is_unsure else None,
            )
        if is_final and (idle := [e for e in unreached if e.parameter not in used]):
            layers = layers_of(idle)
            self.report(
                layers[0],
                f"{self._listed(idle)} got no gradient in {self.ledger.steps} steps.\n"
                "Unused parameters take memory, and DDP needs find_unused_parameters for them.",
                "remove or freeze them, unless they were meant to be trained.",
                modules=layers,
                severity="hint",
            )

    def _only_zeros(self, without: list[Entry]) -> list[Entry]:
        """Whole layers only: a bias before a norm, say, has no gradient in a sound model."""
        everything = self.ledger.entries.values()
        alive = [entry for entry in everything if entry.has_gradient]
        # A gate that is stuck at zero starves its branch, and another rule names the gate.
        if any(not e.has_changed and not e.parameter.any() for e in alive):
            return []
        living_layers = set(layers_of(alive))
        return [
            entry
            for entry in without
            if entry.was_reached
            and entry.parameter in self._influence.ran
            and entry.parameter.dim() > 1
            and self.ledger.steps - entry.since >= _FEWEST_STEPS_OF_ZEROS
            and layer_of(entry.name) not in living_layers
        ]

    def _listed(self, entries: list[Entry]) -> str:
        """By layer, or by parameter where the rest of its layer learns."""
        living = set(layers_of([e for e in self.ledger.entries.values() if e.has_gradient]))
        names = (e.name if layer_of(e.name) in living else layer_of(e.name) for e in entries)
        return shortlist(list(dict.fromkeys(names)))

    def _report(
        self,
        entries: list[Entry],
        seen: str,
        consequence: str,
        fix: str,
        severity: Severity | None = None,
    ) -> None:
        layers = layers_of(entries)
        message = f"{self._listed(entries)} {seen} in {self.ledger.steps} steps.\n{consequence}"
        self.report(layers[0], message, fix, modules=layers, severity=severity)


def _shows_an_update(state: object) -> bool:
    """Whether an optimizer's state for a parameter holds a momentum, or the like, above zero."""
    # Some optimizers also keep settings of their own there.
    fields = state if isinstance(state, dict) else {}
    is_set = {name: is_nonzero(each) for name, each in fields.items() if isinstance(each, Tensor)}
    # Adagrad fills its sums before any step.
    has_stepped = is_set.pop("step", True)
    # NAdam also keeps single numbers, which go by the step and not by the gradients.
    moments = [name for name in is_set if fields[name].dim()] or list(is_set)
    return has_stepped and any(is_set[name] for name in moments)
