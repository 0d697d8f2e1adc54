"""Reading batches, and checking what `step` returned for them."""

import dataclasses
import inspect
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from lit_guide.callbacks._support.errors import InputError, is_number, suggestion
from lit_guide.step_output import StepOutput

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def batch_size(batch: Any) -> int | None:
    """The length of the outermost tensors, or else of a list with an item per sample."""
    level, listed = [batch], None
    while level:
        for item in level:
            if hasattr(item, "num_graphs"):
                return int(item.num_graphs)
        if lengths := [_length(item) for item in level if getattr(item, "ndim", 0) > 0]:
            if len(set(lengths)) > 1:
                warnings.warn(
                    "The batch's tensors differ in length, so the first is taken for the number "
                    "of samples. To be sure, return StepOutput(loss, count=...) from `step`.",
                    stacklevel=1,
                )
            return lengths[0]
        for items in (item for item in level if isinstance(item, tuple | list) and item):
            # A dict per sample is how detection batches hold their targets.
            if items is not batch and isinstance(items[0], Mapping):
                return len(items)
            listed = listed or (len(items) if _holds_samples(items) else None)
        level = [part for item in level for part in _parts(item)]
    return listed


def _length(array: Any) -> int:
    return int(array.size(0) if isinstance(array, Tensor) else array.shape[0])


def _parts(item: Any) -> Iterable[Any]:
    if isinstance(item, Mapping):
        return item.values()
    if dataclasses.is_dataclass(item):
        return (getattr(item, field.name) for field in dataclasses.fields(item))
    return item if isinstance(item, tuple | list) else ()


def _holds_samples(items: Any) -> bool:
    """Whether a list is a batch of texts or numbers, rather than of a sample's fields."""
    return bool(items) and isinstance(items[0], str | bytes | int | float)


def complete_output(returned: Any, batch: Any, module: Any, stage: str) -> StepOutput:
    """Returns `step`'s result with a scalar loss and a plain count, or says what is wrong."""
    output = returned if isinstance(returned, StepOutput) else StepOutput(returned)
    loss, step = output.loss, f"{type(module).__name__}.step"
    if not isinstance(loss, Tensor):
        got = "None" if loss is None else f"a {type(loss).__name__}"
        raise InputError(
            f"{step} returned {got}. Return the batch's mean loss as a scalar tensor, without "
            ".item(), or StepOutput(loss, preds, target)."
        )
    if loss.numel() != 1:
        raise InputError(
            f"{step} returned a loss of shape {list(loss.shape)}, not a scalar. Return the batch's "
            "mean, such as loss.mean()."
        )
    if stage == "train" and module.automatic_optimization and not loss.requires_grad:
        raise InputError(
            f"{step} returned a loss that depends on no trainable parameter. Compute it from the "
            "model's output without .detach(), .item() or no_grad, and unfreeze what should train."
        )
    count = batch_size(batch) if output.count is None else output.count
    if count is None:
        raise InputError(
            f"Can't tell how many samples this {type(batch).__name__} holds. "
            "Return StepOutput(loss, count=...) from `step`."
        )
    if isinstance(count, Tensor):
        if count.numel() != 1:
            raise InputError(
                f"{step} returned a count of shape {list(count.shape)}. Give one number, such as "
                "mask.sum()."
            )
        count = count.item()
    if not is_number(count) or not count >= 0:
        raise InputError(f"{step} returned count={count!r}. Give one number, of at least 0.")
    loss = loss if count else _zero_loss(module, loss)
    return StepOutput(loss.squeeze() if loss.ndim else loss, output.preds, output.target, count)


def _zero_loss(module: nn.Module, like: Tensor) -> Tensor:
    """Stands in for a mean over nothing, whose value and gradient are NaN.

    It reaches every weight, because DDP waits for all their gradients.
    """
    sparse = {
        id(w)
        for m in module.modules()
        if getattr(m, "sparse", None) is True
        for w in m.parameters()
    }
    trainable = (w for w in module.parameters() if w.requires_grad and id(w) not in sparse)
    zero = like.new_zeros((), requires_grad=like.requires_grad)
    return sum(
        (w.reshape(-1)[:0].real.sum() for w in trainable if not nn.parameter.is_lazy(w)), zero + 0
    )


def missing_step(module: nn.Module) -> InputError:
    return InputError(
        f"{type(module).__name__} has no `step`. Define step(self, batch) and return the batch's "
        "mean loss."
    )


def find_target(batch: Any, target_key: str) -> Any:
    """A task batch's target, or None where `task_target` would explain what is wrong."""
    if isinstance(batch, Mapping):
        return batch.get(target_key)
    return batch[1] if isinstance(batch, tuple | list) and len(batch) == 2 else None


def task_target(batch: Any, target_key: str) -> Tensor:
    target = find_target(batch, target_key)
    if isinstance(batch, Mapping):
        if target_key not in batch:
            raise InputError(
                f"The batch has no {target_key!r}, only {', '.join(map(str, batch))}."
                f"{suggestion(target_key, map(str, batch))} Name the target with target_key=."
            )
    elif not isinstance(batch, tuple | list) or len(batch) != 2:
        size = f" of {len(batch)}" if isinstance(batch, tuple | list) else ""
        raise InputError(
            f"The batch is a {type(batch).__name__}{size}. Make each sample an (input, target) "
            "pair or a mapping, or subclass GuideModule and write `step`."
        )
    if not isinstance(target, Tensor):
        raise InputError(
            f"The batch's target is a {type(target).__name__}, not a tensor. Have the dataset "
            "return numbers, with each class name mapped to an index."
        )
    return target


def task_arguments(batch: Any, target_key: str) -> Arguments:
    has_fields = isinstance(batch, tuple | list) and not _holds_samples(batch)
    inputs = batch[0] if has_fields else batch
    if isinstance(inputs, Mapping):
        return (), {key: value for key, value in inputs.items() if key != target_key}
    return (inputs,), {}


def forward_arguments(module: nn.Module, batch: Any) -> Arguments:
    """The parts of a batch that the user's own `forward` asks for."""
    parameters = inspect.signature(module.forward).parameters.values()
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    required = [p.name for p in named if p.default is p.empty]
    if required == ["batch"]:
        return (batch,), {}
    if isinstance(batch, tuple | list) and not _holds_samples(batch):
        return tuple(batch[: max(len(required), 1)]), {}
    if isinstance(batch, Mapping) and all(name in batch for name in required):
        if any(p.kind is p.VAR_KEYWORD for p in parameters):
            return task_arguments(batch, "labels")
        if wanted := {p.name: batch[p.name] for p in named if p.name in batch}:
            return (), wanted
    return (batch,), {}
