"""The rule retained-graph."""

from dataclasses import dataclass
from typing import Any

from torch.optim import Optimizer
from typing_extensions import override

from lit_guide.callbacks._guard.check import Check
from lit_guide.callbacks._guard.run import Run
from lit_guide.callbacks._memory.out_of_memory import is_out_of_memory
from lit_guide.callbacks._support import internals
from lit_guide.callbacks.checks.memory.graph_ages import GraphAges
from lit_guide.callbacks.checks.memory.graph_holders import LONGEST_WINDOW, GraphHolders, Holding

_SMALLEST_PILE = 5


@dataclass
class _History:
    """One attribute over the run.

    Attributes:
        bound: The most steps that it held before it let go of some in the middle of an epoch.
        pile: What it held when it last grew beyond that, and at which step.
        piled_epochs: How many epochs ended in such a pile.
    """

    latest: Holding
    epoch: int
    bound: int = 0
    pile: tuple[Holding, int] | None = None
    piled_epochs: int = 0


class RetainedGraph(Check):
    """Autograd graphs from past steps pile up in a list, a dict, an object or a running total.

    Why it matters:
        A tensor that isn't detached keeps the whole graph behind it alive. Memory then grows with
        every step, and a long epoch runs out of it.

    Failing:
        class Model(Base):
            total = 0

            def training_step(self, batch):
                loss = self.loss(batch)
                self.total += loss
                return loss

        fit(Model())

    Fixed:
        class Model(Base):
            total = 0

            def training_step(self, batch):
                loss = self.loss(batch)
                self.total += loss.detach()
                return loss

        fit(Model())

    Stays quiet on:
        A bounded number of graphs: the last output, a window over up to 100 steps, or losses that
        wait for one backward call. A list that is cleared only when the epoch ends is not bounded.
        Predictions kept by one of torchmetrics' own classes draw a hint.

    Known false alarms and misses:
        It warns of a hand-trimmed window that the run was too short to fill. It searches the
        modules, the callbacks, the data module, their classes, hooks and globals, and misses
        graphs that are held elsewhere, as by `self.log(..., enable_graph=True)`.
    """

    rule = "retained-graph"
    every_step = frozenset({"on_train_batch_start"})

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._ages = GraphAges()
        self._holders = GraphHolders(run, self._ages)
        self._histories: dict[str, _History] = {}
        self._has_updated = self._is_automatic = True
        self._steps_in_epoch = 0

    @override
    def on_train_start(self) -> None:
        self._progress = internals.batch_progress(self.run.trainer)
        self._is_automatic = self.run.module.automatic_optimization
        if not self._is_automatic:
            self.listen_on_every_step("on_train_batch_start", "on_after_update")

    @override
    def on_train_epoch_start(self) -> None:
        self._steps_in_epoch = 0

    @override
    def on_train_batch_start(self, batch: Any) -> None:
        # Once the epoch's last batch is over, another hook may have emptied the list.
        ends_epoch = self._progress.is_last_batch
        if self.run.is_probed or ends_epoch:
            for path, holding in self._holders.find().items():
                self._follow(path, holding, ends_epoch)
        # Under manual optimization, the graphs of several batches may wait for one backward call.
        if self._has_updated or self._is_automatic:
            self._has_updated = False
            self._steps_in_epoch += 1
            self._ages.start_step()

    @override
    def on_after_update(self, optimizer: Optimizer) -> None:
        self._has_updated = True

    @override
    def on_exception(self, exception: BaseException) -> None:
        if is_out_of_memory(exception):
            self.on_end()

    @override
    def on_end(self) -> None:
        for history in self._histories.values():
            if history.pile:
                self._report(*history.pile)

    def _follow(self, path: str, now: Holding, ends_epoch: bool) -> None:
        epoch, count = self.run.trainer.current_epoch, len(now.steps)
        history = self._histories.setdefault(path, _History(now, epoch))
        before, is_new_epoch = history.latest.steps, epoch != history.epoch
        history.latest, history.epoch = now, epoch
        was_emptied = is_new_epoch and min(now.steps) > max(before)
        # One entry for each batch index is overwritten, but is as large as a list for the epoch.
        spans_epoch = ends_epoch and now.is_dict and count - self._steps_in_epoch in (0, 1)
        has_grown = min(now.steps) <= min(before) and count > len(before)
        if now.steps == before:
            # A pile that has stopped growing for a fifth of the run is bounded after all.
            if history.pile and self.run.step > 1.25 * history.pile[1]:
                history.pile = None
        elif not (was_emptied or has_grown or spans_epoch):
            history.bound, history.pile = max(history.bound, len(before)), None
        elif count >= _SMALLEST_PILE and (spans_epoch or (has_grown and count > 2 * history.bound)):
            history.pile = (now, self.run.step)
            history.piled_epochs += ends_epoch and count <= self._steps_in_epoch + 1
        # Anything less may yet level off, and waits for the end of the run.
        if count > LONGEST_WINDOW or history.piled_epochs >= 2:
            self._report(now, self.run.step)

    def _report(self, holding: Holding, step: int) -> None:
        verb = "is computed from" if holding.is_chain else "holds"
        count = len(holding.steps)
        amount = f"over {LONGEST_WINDOW}" if count > LONGEST_WINDOW else count
        self.report(
            holding.place,
            f"{holding.place} {verb} the autograd graphs of {amount} training steps, at step "
            f"{step}.\nNone of them can be freed, so memory grows with every step.",
            "call .detach() on each tensor before it is stored or added, or .item() on a number.",
            cause=holding.cause,
            modules=[holding.place.partition("[")[0]],
            severity="hint" if holding.is_library_metric else None,
            step=step,
        )
