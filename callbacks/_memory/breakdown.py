"""What a training step holds, by kind and by module."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from lit_guide.callbacks._memory.sizes import bytes_by_owner, tensors_of

PARTS = ("parameters", "gradients", "optimizer", "activations")
OUTSIDE = "(outside any layer)"


def labels_of(root: nn.Module) -> dict[nn.Module, str]:
    """Each module as "path (Class)", with the path that it would have had without compiling."""
    return {
        part: f"{name.replace('._orig_mod', '')} ({type(part).__name__})" if name else OUTSIDE
        for name, part in root.named_modules()
    }


def gradients_by_parameter(root: nn.Module) -> Counter[str]:
    named = root.named_parameters()
    return bytes_by_owner((name, p.grad) for name, p in named if p.grad is not None)


@dataclass
class Breakdown:
    """Bytes by module, for each part. It refers to no tensor.

    Attributes:
        parts: Gradients and activations are those of the measured batch that had most.
        batch_size: That of the batch whose activations these are.
        trainable_bytes: What the gradients would take if every trainable parameter had one.
    """

    parts: dict[str, Counter[str]] = field(default_factory=dict)
    batch_size: int | None = None
    buffer_bytes: int = 0
    trainable_bytes: int = 0

    def totals(self) -> dict[str, int]:
        return {part: self.parts[part].total() for part in PARTS if part in self.parts}

    def by_module(self) -> list[tuple[str, int]]:
        """Largest first."""
        return sum(self.parts.values(), Counter()).most_common()

    def read_state(self, root: nn.Module, optimizers: Iterable[Optimizer]) -> None:
        """Counts what lasts from step to step."""
        labels = labels_of(root)
        weights = [(label, p) for m, label in labels.items() for p in m.parameters(recurse=False)]
        owners = {id(parameter): label for label, parameter in reversed(weights)}
        state = (entry for optimizer in optimizers for entry in _state_of(optimizer, owners))
        self.parts["parameters"] = bytes_by_owner(weights)
        self.parts["optimizer"] = bytes_by_owner(state)
        self.parts.setdefault("gradients", Counter())
        self.buffer_bytes = bytes_by_owner(root.named_buffers()).total()
        self.trainable_bytes = bytes_by_owner(w for w in weights if w[1].requires_grad).total()

    def add_gradients(self, root: nn.Module, by_parameter: Counter[str]) -> None:
        if by_parameter.total() >= self.totals().get("gradients", 0):
            labels, modules = labels_of(root), dict(root.named_modules())
            sizes = self.parts["gradients"] = Counter()
            for name, size in by_parameter.items():
                sizes[labels[modules.get(name.rpartition(".")[0], root)]] += size

    def add_activations(self, by_module: Counter[str], batch_size: int | None) -> None:
        if by_module.total() >= self.totals().get("activations", 0):
            self.parts["activations"], self.batch_size = by_module, batch_size


def _state_of(optimizer: Any, owners: dict[int, str]) -> Iterator[tuple[str, Tensor]]:
    for parameter, state in getattr(optimizer, "state", {}).items():
        for _, tensor in tensors_of(state):
            yield owners.get(id(parameter), OUTSIDE), tensor
    # Wrappers, such as Lookahead and ZeroRedundancyOptimizer, keep state in an inner optimizer.
    for inner in vars(optimizer).values():
        if isinstance(inner, Optimizer) and inner is not optimizer:
            yield from _state_of(inner, owners)
