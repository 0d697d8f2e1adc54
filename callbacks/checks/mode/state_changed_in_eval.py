"""The rule state-changed-in-eval."""

from collections import Counter
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from typing_extensions import override

from lit_guide.callbacks._guard.call_site import find_call_site
from lit_guide.callbacks._guard.evaluation import Evaluation
from lit_guide.callbacks._guard.evaluation_observer import EvaluationObserver
from lit_guide.callbacks._guard.run import Run
from lit_guide.callbacks._guard.stand_ins import Tap
from lit_guide.callbacks._support.output import shortlist
from lit_guide.callbacks.checks.mode.buffer_use import BufferUse
from lit_guide.callbacks.checks.mode.constraints import Constraints
from lit_guide.callbacks.checks.mode.evaluating import (
    EvaluationCheck,
    called_at,
    is_recalibration,
)
from lit_guide.callbacks.checks.mode.fingerprints import changed, saved_state
from lit_guide.callbacks.checks.mode.lasting_swap import LastingSwap, Swap
from lit_guide.callbacks.checks.mode.parts import keeps_running_statistics
from lit_guide.callbacks.checks.mode.state_changes import (
    Changes,
    State,
    buffer_state_of,
    may_be_last_batch,
    state_of,
)

# The first evaluations are all inspected, and later ones if they are this many steps apart.
_OPENING_EVALUATIONS = 12
_SHORTEST_GAP = 64
# Of a hand-written loop: each module's first calls, and no more than this in all.
_INSPECTED_CALLS = 2
_MOST_CALLS = 6


class StateChangedInEval(EvaluationCheck):
    """Evaluation changed parameters or buffers.

    A buffer counts if it holds running statistics, or if the model computes with it. Weights that
    were swapped in for validation count if training goes on with them.

    Why it matters:
        The model learns from the data that should judge it, and its weights depend on how often
        it was evaluated.

    Failing:
        class Model(Base):
            def __init__(self):
                super().__init__()
                self.register_buffer("center", torch.zeros(4))

            def forward(self, x):
                self.center.lerp_(x.mean(0), 0.1)
                return self.net(x - self.center)

        fit(Model())

    Fixed:
        class Model(Base):
            def __init__(self):
                super().__init__()
                self.register_buffer("center", torch.zeros(4))

            def forward(self, x):
                if self.training:
                    self.center.lerp_(x.mean(0), 0.1)
                return self.net(x - self.center)

        fit(Model())

    Stays quiet on:
        Metric state, caches, buffers that aren't persistent, averaged weights that are swapped in
        and back, weights that every step masks, clamps or normalizes, test-time adaptation
        that is undone, and BatchNorm recalibration in a hook. Where a validation follows every
        update, a swap can't be told from a mask or a clamp, and either gets a hint.

    Known false alarms and misses:
        It warns of test-time adaptation that is meant to last, of a clamp that moves a weight as
        validation begins but not in the next steps, and of quantization observers, which ignore
        eval mode until `disable_observer` stops them. It misses a change to a few elements of a
        large tensor, a buffer that only compiled code reads, changes at an evaluation's end or
        between the passes of a hand-written loop, a swap of weights that are also edited as each
        step begins, and, in an evaluation of one batch, weights that the training pass writes to
        as well.
    """

    rule = "state-changed-in-eval"
    needs_whole_model = True

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.observer(EvaluationObserver).follow_calls_by_hand(self, self._before, self._after)
        self._use = self.observer(BufferUse)
        self._constrained = self.observer(Constraints).weights
        self._evaluations: Counter[str] = Counter()
        self._inspected_at: dict[str, int] = {}
        self._current: Changes | None = None
        self._after_first_batch: State | None = None
        self._pending: list[Changes] = []
        self._by_hand: dict[str, tuple[Evaluation, Changes | None]] = {}
        self._before_call: tuple[Changes, State] | None = None
        self._swap = LastingSwap(self, self._is_excused)
        self._unproven: dict[str, Changes] = {}
        self._tap: Tap | None = None

    @override
    def on_train_start(self) -> None:
        # By on_eval_start, a callback ahead of the guard may have swapped other weights in.
        if self._tap is None:
            loop = self.run.trainer.fit_loop.epoch_loop.val_loop
            self._tap = Tap(loop, "on_run_start", self._before_validation_hooks)

    @override
    def on_train_batch_start(self, batch: Any) -> None:
        self._settle()
        if not self._swap.is_open:
            self.listen_on_every_step()

    @override
    def on_before_update(self, optimizer: Optimizer) -> None:
        self._report_swap(self._swap.before_update(optimizer))

    @override
    def on_eval_start(self) -> None:
        self._settle()
        # The sanity check is where lazy layers and caches are filled.
        if self._tap is None and not self.run.trainer.sanity_checking:
            self._begin(self.run.activity)

    @override
    def on_eval_batch_start(self, batch: Any, batch_idx: int, loader: int) -> None:
        if self._current is not None and len(originals := self._current.originals) == 1:
            originals.append(state_of(self.run.module))
            self._swap.swapped_in = {name: originals[1][name] for name in changed(*originals)}
            if self._swap.is_open:
                self._wait_for_training()

    @override
    def on_eval_batch_end(self, outputs: Any, batch: Any, batch_idx: int, loader: int) -> None:
        if (changes := self._current) is None:
            return
        if self._after_first_batch is None:
            self._after_first_batch = buffer_state_of(self.run.module, self._constrained)
        # By the epoch's end, another callback may have swapped its weights out again.
        if may_be_last_batch(self.run, batch_idx, loader):
            now = state_of(self.run.module)
            changes.names = changed(changes.originals[-1], now)
            changes.ongoing = set(changed(self._after_first_batch, now))
            if self.run.trainer.global_rank:
                # DDP copies rank 0's buffers to the others as the first batch begins.
                copied = self._after_first_batch.keys() - changes.ongoing
                changes.names = [name for name in changes.names if name not in copied]

    @override
    def on_eval_end(self) -> None:
        changes, self._current = self._current, None
        if changes is not None and changes.names:
            changes.forget_what_was_restored(self.run.module)
            self._pending.append(changes)
            self._wait_for_training()

    @override
    def on_end(self) -> None:
        self._report_swap(self._swap.close())
        self._settle()
        for name, changes in self._unproven.items():
            # With no second evaluation to tell a cache by, the first must do.
            if self._evaluations[changes.evaluation.activity] == 1 and self._feeds(name, changes):
                self._report([name], changes)

    @override
    def close(self) -> None:
        self._swap.close()
        if self._tap is not None:
            self._tap.remove()

    def _before_validation_hooks(self) -> None:
        if self in self.run.checks and not self.run.trainer.sanity_checking:
            self.run.call(self, self._begin, "validation")

    def _begin(self, activity: str) -> None:
        self._report_swap(self._swap.close())
        self._settle()
        self._current = self._inspect(Evaluation(activity, self.run.step, by_hand=False))
        self._after_first_batch = None

    def _inspect(self, evaluation: Evaluation) -> Changes | None:
        activity, step = evaluation.activity, self.run.step
        self._evaluations[activity] += 1
        count = self._evaluations[activity]
        is_last = self.run.trainer.is_last_batch and (
            self.run.trainer.current_epoch + 1 == self.run.trainer.max_epochs
        )
        is_due = count <= _OPENING_EVALUATIONS or is_last
        if not is_due and step - self._inspected_at[activity] < _SHORTEST_GAP:
            return None
        self._inspected_at[activity] = step
        return Changes(evaluation, [state_of(self.run.module)], is_first=count == 1)

    def _before(self, evaluation: Evaluation, running: list[nn.Module], args: Any) -> None:
        module = running[0]
        is_model = len(running) == 1 and (module._modules or module._parameters or module._buffers)
        if not is_model or evaluation.precedes_training or self.run.path(module) is None:
            return
        known, changes = self._by_hand.get(evaluation.activity, (None, None))
        if known is not evaluation:
            changes = self._inspect(evaluation)
            self._by_hand[evaluation.activity] = (evaluation, changes)
        if changes is None or changes.calls.total() >= _MOST_CALLS:
            return
        if changes.calls[id(module)] < _INSPECTED_CALLS:
            before = state_of(self.run.module) if changes.calls else changes.originals[0]
            changes.calls[id(module)] += 1
            self._before_call = (changes, before)

    def _after(self, evaluation: Evaluation, running: list[nn.Module], args: Any) -> None:
        # Between the passes a hook may do anything on purpose, such as fill a bank of features.
        if len(running) > 1 or self._before_call is None:
            return
        (changes, before), self._before_call = self._before_call, None
        if names := changed(before, state_of(self.run.module)):
            if not changes.names:
                self._pending.append(changes)
                self._wait_for_training()
                changes.site = find_call_site()
            changes.ongoing |= set(names) & set(changes.names)
            changes.names = list(dict.fromkeys([*changes.names, *names]))

    def _wait_for_training(self) -> None:
        self.listen_on_every_step("on_train_batch_start", "on_before_update")

    def _settle(self) -> None:
        """Judges evaluations once every hook has had its chance to undo their changes."""
        pending, self._pending = self._pending, []
        for changes in pending:
            unscored = changes.site is not None and changes.site.discards_result
            if unscored or changes.evaluation.used_graph or is_recalibration(changes.evaluation):
                continue
            changes.forget_what_was_restored(self.run.module)
            culprits, names = [], set(changes.names)
            for name, owner, tensor in saved_state(self.run.module):
                if name not in names or self.is_ignored(name) or "cache" in name.lower():
                    continue
                if id(tensor) in self._constrained and name not in changes.ongoing:
                    continue
                is_learned = isinstance(tensor, nn.Parameter) or keeps_running_statistics(owner)
                if is_learned or (not changes.is_first and self._feeds(name, changes)):
                    culprits.append(name)
                elif name in changes.ongoing:
                    self._unproven[name] = changes
            if culprits:
                self._report(culprits, changes)

    def _feeds(self, name: str, changes: Changes) -> bool:
        is_ongoing = name in changes.ongoing
        return name in self._use.in_training or (is_ongoing and name in self._use.anywhere)

    def _is_excused(self, name: str, weight: Tensor) -> bool:
        return self.is_ignored(name) or id(weight) in self._constrained

    def _report_swap(self, swap: Swap | None) -> None:
        if swap is not None:
            doubt = "" if swap.is_proven else ", unless this is a mask or a clamp"
            self.report(
                swap.names[0],
                f"{shortlist(swap.names)} changed as validation began, and training went on with "
                f"the new values at step {swap.step}.\n"
                f"Each validation undoes the training{doubt}.",
                "put the training weights back in on_validation_end, from clones: a state_dict() "
                "shares its memory with the model.",
                modules=swap.names,
                step=swap.step,
                severity=None if swap.is_proven else "hint",
            )

    def _report(self, names: list[str], changes: Changes) -> None:
        evaluation = changes.evaluation
        self.report(
            names[0],
            f"{shortlist(names)} changed during {evaluation.activity}, at step {evaluation.step}."
            f"\nThe model learns from the data that should judge it.{called_at(changes.site)}",
            "evaluate in eval mode and update state only `if self.training:`, or restore it after.",
            step=evaluation.step,
            modules=names,
        )
        self.retire()
