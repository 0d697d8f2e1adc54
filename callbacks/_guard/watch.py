"""Drives one run: when to probe, when ranks meet, and when findings are announced."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.optim import LBFGS, Optimizer

from lit_guide.callbacks._guard import ranks
from lit_guide.callbacks._guard.run import Run
from lit_guide.callbacks._guard.schedule import Schedule
from lit_guide.callbacks._guard.tracing import Tracer
from lit_guide.callbacks._guard.updates import UpdateHooks
from lit_guide.callbacks._support import internals
from lit_guide.callbacks._support.module_hooks import is_capturing_on_cuda
from lit_guide.callbacks.finding import Finding


class Watch:
    """Turns Lightning's hooks into the events of `Listener`."""

    def __init__(self, run: Run, announce: Callable[[Finding, str], None], stops: bool) -> None:
        self.run = run
        self._announce = announce
        self._stops = stops
        self._schedule = Schedule()
        self._tracer = Tracer(run)
        self._updates = UpdateHooks(run, self._stop_before_update)
        run.is_distributed = ranks.has_other_ranks(run)
        self._has_started = self._traces_evaluation = self._must_vote = False
        self._last_epochs_notes: ranks.Notes | None = None
        self._max_steps = -1

    def start(self) -> None:
        if not self._has_started:
            self._has_started = True
            self.run.forget_paths()
            self.send("on_start")

    def send(self, event: str, *arguments: Any) -> None:
        self.run.send(event, *arguments)
        if self.run.unannounced:
            self._announce_if_alone()

    def send_from_step(self, event: str, *arguments: Any) -> None:
        """For hooks that the step calls, perhaps while it records a CUDA graph."""
        if not is_capturing_on_cuda():
            self.run.send(event, *arguments)

    def start_epoch(self) -> None:
        self._meet_for_the_last_epoch()
        trainer = self.run.trainer
        self._schedule.start_epoch(is_last=trainer.current_epoch + 1 == trainer.max_epochs)
        self.run.forget_paths()
        self._updates.note_weights()
        self.send("on_train_epoch_start")

    def start_train_batch(self, batch: Any) -> None:
        run = self.run
        run.activity, run.batch = "training", batch
        if run.last_update == run.batches_started:
            run.losses.clear()
        run.batches_started += 1
        if run.is_probed is not self._schedule.is_probed:
            run.set_probed(self._schedule.is_probed)
        run.is_traced = run.is_probed and self._schedule.take_trace()
        # A step that raised, in code that caught the exception, never came back up.
        self._updates.depth = 0
        run.send("on_train_batch_start", batch)
        if run.unannounced:
            self._announce_if_alone()
        if run.is_probed:
            self._must_vote = True
            self._max_steps = run.trainer.max_steps
            if run.is_traced:
                run.wants_trace = True
                self._tracer.start()

    def start_backward(self, loss: Tensor) -> None:
        run = self.run
        # A manual step may go on to other forward passes, for its other optimizers.
        if run.is_probed and run.module.automatic_optimization:
            self._tracer.stop()
        run.losses.append((run.batches_started, loss.data))
        if run.handlers["on_before_backward"]:
            self.send_from_step("on_before_backward", loss)

    def finish_train_batch(self, outputs: Any, batch: Any) -> None:
        run, trainer = self.run, self.run.trainer
        if run.is_probed:
            self._tracer.stop()
        run.send("on_train_batch_end", outputs, batch)
        if run.unannounced:
            self._announce_if_alone()
        run.batch = None
        if run.is_distributed and self._stops and not run.module.automatic_optimization:
            self._stop_at_an_error()
        if trainer.accumulate_grad_batches == 1 or not internals.is_accumulating(trainer):
            self._schedule.finish_step(self._max_steps - run.step if self._max_steps > 0 else -1)
            if run.is_probed:
                self._meet("probe")

    def finish_epoch(self) -> None:
        # The module's on_train_batch_start may have cut the epoch short.
        self._tracer.stop()
        self.send("on_train_epoch_end")
        # Rank 0's progress bar may be waiting here for the others to sync the epoch's scores,
        # which they do only after this hook. Meeting now would hang.
        if self.run.is_distributed:
            self._last_epochs_notes = ranks.take_notes(self.run, "epoch")

    def start_evaluation(self, activity: str) -> None:
        self.start()
        self.run.activity = "the sanity check" if self.run.trainer.sanity_checking else activity
        self.run.forget_paths()
        self.send("on_eval_start")

    def start_eval_batch(self, batch: Any, batch_idx: int, loader: int) -> None:
        self.send("on_eval_batch_start", batch, batch_idx, loader)
        self._traces_evaluation = self.run.wants_trace
        if self._traces_evaluation:
            self.run.wants_trace = False
            self.send("on_traced_eval_start", batch)
            self._tracer.start()

    def finish_eval_batch(self, outputs: Any, batch: Any, batch_idx: int, loader: int) -> None:
        if self._traces_evaluation:
            self._tracer.stop()
        self.send("on_eval_batch_end", outputs, batch, batch_idx, loader)
        if self._traces_evaluation:
            self.send("on_traced_eval_end", outputs, batch)

    def finish_evaluation(self) -> None:
        self.send("on_eval_end")
        self._meet("evaluation")
        if self.run.command == "fit":
            self.run.activity = "training"

    def finish(self) -> None:
        self._meet_for_the_last_epoch()
        if self._updates.has_missed_a_step:
            events = ("on_before_update", "on_after_update")
            self.run.note_unseen(events, "an optimizer steps inside a compiled graph")
        self.send("on_end")
        self._meet("end")

    def fail(self, exception: BaseException) -> None:
        self._tracer.stop()
        self.run.send("on_exception", exception)

    def close(self) -> None:
        self._tracer.remove()
        self._updates.remove()
        self.run.close()

    def announce(self) -> None:
        while self.run.unannounced:
            self._announce(*self.run.unannounced.pop(0))

    def _announce_if_alone(self) -> None:
        # With other ranks, findings wait for a meeting, so that all of them stop together.
        if not self.run.is_distributed:
            self.announce()

    def _meet(self, occasion: str) -> None:
        if self.run.is_distributed:
            ranks.meet(self.run, occasion, ranks.take_notes(self.run, occasion))
            self.announce()

    def _meet_for_the_last_epoch(self) -> None:
        notes, self._last_epochs_notes = self._last_epochs_notes, None
        if notes is not None:
            ranks.meet(self.run, "epoch", notes)
            self.announce()

    def _stop_before_update(self, optimizer: Optimizer) -> None:
        run = self.run
        if not self._stops:
            return
        # Only Lightning's own step is sure to be taken by every rank.
        is_lightnings = run.module.automatic_optimization and optimizer in run.trainer.optimizers
        if is_lightnings or not run.is_distributed:
            self._stop_at_an_error()
        elif self._has_error():
            if isinstance(optimizer, LBFGS):
                # Without gradients it would make fewer backward passes than the other ranks.
                self.announce()
            # The weights are spared, and the rank goes on to where it can tell the others.
            self._updates.withhold_gradients(optimizer)

    def _stop_at_an_error(self) -> None:
        """With other ranks, all must call it, and one's error stops them all."""
        run, has_error = self.run, self._has_error()
        if run.is_distributed:
            if not (run.is_probed or self._must_vote):
                return
            # Votes are slow on a GPU, so each also decides whether the next is needed.
            has_error, self._must_vote = ranks.any_rank(run, has_error, run.may_refuse_an_update)
            if has_error:
                ranks.pool_findings(run)
        if has_error:
            self.announce()

    def _has_error(self) -> bool:
        return any(finding.severity == "error" for finding, _ in self.run.unannounced)
