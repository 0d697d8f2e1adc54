"""Everything that a check or an observer can be told about a run."""

from typing import TYPE_CHECKING, Any

from torch import Tensor, nn
from torch.optim import Optimizer

if TYPE_CHECKING:
    from lit_guide.callbacks._guard.evaluation import Evaluation
    from lit_guide.callbacks._guard.run import Run
    from lit_guide.callbacks._guard.tracing import Operation

STEP_EVENTS = frozenset(
    {
        "on_train_batch_start",
        "on_before_backward",
        "on_after_backward",
        "on_before_optimizer_step",
        "on_before_update",
        "on_after_update",
        "on_train_batch_end",
    }
)
TRACE_EVENTS = frozenset({"on_module_start", "on_module_end", "on_operation"})


class Listener:
    """Lives for one Trainer call, and overrides the events that it needs. Others cost nothing.

    Events named like a Lightning hook come from the guard's own hook, so before the module's.

    Attributes:
        every_step: The step events that it wants on all steps. It gets the rest on probed steps
            only, which come in pairs and ever more rarely.
        operations: The names that `on_operation` is for. None is all, and costs more.
    """

    every_step: frozenset[str] = frozenset()
    operations: frozenset[str] | None = None

    def __init__(self, run: "Run") -> None:
        self.run = run

    def listen_on_every_step(self, *events: str) -> None:
        """Replaces `every_step`, for events that are needed only for a while."""
        self.run.forget_handlers(self.every_step.symmetric_difference(events))
        self.every_step = frozenset(events)

    def on_start(self) -> None:
        """The model is final, and in `fit` so are the optimizers."""

    def on_train_start(self) -> None:
        """The loaders exist, and the sanity check is over."""

    def on_train_epoch_start(self) -> None:
        """Not sent for the epoch in which a run resumes."""

    def on_train_batch_start(self, batch: Any) -> None:
        """A step event. The batch is on the device."""

    def on_module_start(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        """In a traced batch, any module is about to run. A compiled one hides those inside."""

    def on_operation(self, operation: "Operation") -> None:
        """In a traced batch, a torch function has returned."""

    def on_module_end(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any
    ) -> None:
        """In a traced batch, a module has returned."""

    def on_trace_end(self) -> None:
        """A traced batch has no more module calls or operations. Let go of its tensors."""

    def on_before_backward(self, loss: Tensor) -> None:
        """A step event. Not sent for a bare `loss.backward()` under manual optimization."""

    def on_after_backward(self) -> None:
        """A step event. With a loss scaler, gradients are still scaled."""

    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        """A step event, before the module's hook and before clipping."""

    def on_before_update(self, optimizer: Optimizer) -> None:
        """A step event. Any optimizer is about to apply its gradients, which are final.

        An error that is reported here stops the run before the weights change.
        """

    def on_after_update(self, optimizer: Optimizer) -> None:
        """A step event. The optimizer has changed the weights; schedulers haven't stepped."""

    def on_train_batch_end(self, outputs: Any, batch: Any) -> None:
        """A step event."""

    def on_eval_start(self) -> None:
        """A sanity check, validation, test or prediction begins. `run.activity` says which."""

    def on_eval_batch_start(self, batch: Any, batch_idx: int, loader: int) -> None:
        """Sent for every batch."""

    def on_eval_batch_end(self, outputs: Any, batch: Any, batch_idx: int, loader: int) -> None:
        """Sent for every batch."""

    def on_traced_eval_start(self, batch: Any) -> None:
        """Follows `on_eval_batch_start` for the few batches that are traced."""

    def on_traced_eval_end(self, outputs: Any, batch: Any) -> None:
        """Follows their `on_eval_batch_end`."""

    def on_eval_epoch_end(self) -> None:
        """The batches are done, and the module hasn't yet computed or reset its metrics."""

    def on_eval_end(self) -> None:
        """The scores are logged, and checkpoint callbacks haven't yet seen them."""

    def on_evaluation(self, evaluation: "Evaluation") -> None:
        """What ran in an evaluation batch, or in a hook that ran forward passes by hand."""

    def on_evaluation_end(self) -> None:
        """No more `on_evaluation` of the same evaluation will follow."""

    def on_train_epoch_end(self) -> None:
        """Sent after the epoch's validation."""

    def on_exception(self, exception: BaseException) -> None:
        """The run is failing. Findings are recorded, and raise nothing more."""

    def on_end(self) -> None:
        """The run has finished well. This is the last chance to report."""

    def share(self) -> Any:
        """With several processes, returns small plain data for `on_shared` on all of them.

        Ranks meet after a probe, an evaluation, an epoch and the run, as `run.meeting` says.
        Checks make no collective call of their own, which could hang once one of them fails.
        """

    def on_shared(self, shares: list[Any]) -> None:
        """What `share` returned, by rank. Sent only if no rank returned None."""

    def close(self) -> None:
        """Removes whatever was attached. Always called, also after an exception or a failure."""


class Observer(Listener):
    """Work that several checks need, done once. It gets each event before they do."""
