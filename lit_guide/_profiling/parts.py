"""Which part of a training step each of Lightning's profiled actions belongs to."""

from functools import cache
from typing import NamedTuple

DATA = "waiting for data"
FORWARD = "forward"
BACKWARD = "backward"
OPTIMIZER = "optimizer"
CALLBACKS = "callbacks"
LOOP = "Lightning's loop"
PHASES = (DATA, FORWARD, BACKWARD, OPTIMIZER, CALLBACKS, LOOP)


class Part(NamedTuple):
    """A phase of the step, and what within it is running, if that can be told apart."""

    phase: str
    detail: str = ""

    def __str__(self) -> str:
        return f"{self.phase}: {self.detail}" if self.detail else self.phase


NEXT_BATCH = Part(DATA, "the next batch")
LOADER_START = Part(DATA, "starting the loader")
TRANSFER = Part(DATA, "the move to the device")
UPDATE = Part(OPTIMIZER, "step")
# Between the steps, where callbacks run too.
VALIDATION = Part("validation")
EPOCH_END = Part("the ends of epochs")

_BY_HOOK = {
    "train_dataloader_next": NEXT_BATCH,
    "batch_to_device": TRANSFER,
    "transfer_batch_to_device": TRANSFER,
    "on_before_batch_transfer": Part(DATA, "on_before_batch_transfer"),
    "on_after_batch_transfer": Part(DATA, "on_after_batch_transfer"),
    "training_step": Part(FORWARD),
    "backward": Part(BACKWARD),
    "optimizer_step": UPDATE,
    "optimizer_zero_grad": Part(OPTIMIZER, "zero_grad"),
    "configure_gradient_clipping": Part(OPTIMIZER, "gradient clipping"),
    "lr_scheduler_step": Part(OPTIMIZER, "the scheduler"),
}


@cache
def part_of(action: str) -> Part | None:
    """Reads a name such as "[Callback]Timer.on_train_batch_end". None is no part of its own."""
    owner, _, hook = action.rpartition(".")
    kind, _, name = owner.partition("]")
    if kind == "[Callback" or (kind == "[LightningModule" and _is_a_plain_hook(hook)):
        # A callback's key may go on with its settings, in braces.
        return Part(CALLBACKS, f"{name.partition('{')[0].rpartition('<locals>.')[2]}.{hook}")
    return _BY_HOOK.get(hook)


def nested(outer: Part, inner: Part | None) -> Part:
    """A callback or a loader answers for all that it runs, even a backward pass of its own."""
    owns_all = outer.phase in (CALLBACKS, DATA) and (inner is None or inner.phase != DATA)
    return outer if inner is None or owns_all else inner


def _is_a_plain_hook(hook: str) -> bool:
    return hook.startswith("on_") and hook not in _BY_HOOK
