"""The rule stray-tensor."""

import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset
from torchmetrics import Metric
from typing_extensions import override

from lit_guide.callbacks._guard.attributes import (
    attributes_of,
    class_constants,
    helpers_of,
    named_parts,
)
from lit_guide.callbacks._guard.check import Check
from lit_guide.callbacks._guard.run import Run
from lit_guide.callbacks._guard.tracing import Operation
from lit_guide.callbacks._support.namespaces import is_a
from lit_guide.callbacks._support.output import shortlist
from lit_guide.callbacks._support.searching import Search, is_of, is_tensor
from lit_guide.callbacks.checks.memory import assignments
from lit_guide.callbacks.checks.memory.tensor_flow import TensorFlow

# More tensors than this under one attribute are data, as in a replay buffer.
_FEW = 16
# What each model held before its first run. To a second run, the first one's caches look the same.
_BUILT_WITH: weakref.WeakKeyDictionary[nn.Module, dict[str, weakref.ref[Tensor]]] = (
    weakref.WeakKeyDictionary()
)


@dataclass(frozen=True)
class _Stray:
    owner: nn.Module
    attribute: str
    is_nested: bool
    is_learned: bool
    tensor: weakref.ref[Tensor]


class StrayTensor(Check):
    """A tensor attribute that feeds the output or the loss is neither a parameter nor a buffer.

    Why it matters:
        `.to()` leaves it behind, so the model fails on another device. Checkpoints leave it out,
        so a loaded model silently computes with whatever the constructor makes the next time.

    Failing:
        class Model(Base):
            def __init__(self):
                super().__init__()
                self.projection = torch.randn(4, 4)

            def forward(self, x):
                return self.net(x @ self.projection)

        fit(Model())

    Fixed:
        class Model(Base):
            def __init__(self):
                super().__init__()
                self.register_buffer("projection", torch.randn(4, 4))

            def forward(self, x):
                return self.net(x @ self.projection)

        fit(Model())

    Stays quiet on:
        Constants that are moved where they are used or in a hook, scratch that each step writes
        before reading, caches and state made from the batch or the weights, metric state, and
        tensors that only feed logging.

    Known false alarms and misses:
        It warns of a constant without dimensions, which works on any device but isn't saved. It
        misses a random constant that is moved at use, one in a list or a dict of the class, and
        uses inside compiled code.
    """

    rule = "stray-tensor"
    commands = ("fit", "validate", "test", "predict")

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._strays: dict[str, _Stray] = {}
        self._flow: TensorFlow | None = None
        self._feeding: set[str] = set()
        self._settled: set[str] = set()

    @property
    @override
    def operations(self) -> frozenset[str] | None:  # type: ignore[override]
        # Most models have no such tensor, and then pay nothing for each operation.
        return None if self._flow else frozenset()

    @override
    def on_start(self) -> None:
        built_with = {path: stray.tensor for path, stray in self._find().items()}
        _BUILT_WITH.setdefault(self.run.module, built_with)

    @override
    def on_train_batch_start(self, batch: Any) -> None:
        self._flow = None
        if self.run.is_traced:
            self._follow_strays()

    @override
    def on_traced_eval_start(self, batch: Any) -> None:
        self._follow_strays()

    @override
    def on_module_end(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        if self._flow:
            is_model, sources = module is self.run.module, self._flow.sources_of(output)
            self._feeding.update(p for p in sources if is_model or self._strays[p].owner is module)

    @override
    def on_operation(self, operation: Operation) -> None:
        if self._flow:
            self._flow.follow(operation)
            if operation.name.endswith(("_loss", "cross_entropy", "with_logits", "backward")):
                self._feeding |= self._flow.sources_of((operation.args, operation.kwargs))

    @override
    def on_before_backward(self, loss: Tensor) -> None:
        if self._flow:
            self._feeding |= self._flow.sources_of(loss)

    @override
    def on_train_batch_end(self, outputs: Any, batch: Any) -> None:
        flow, self._flow = self._flow, None
        if flow is None:
            return
        self._settled |= flow.overwritten
        self._settled |= {path for path in flow.moved if not self._strays[path].is_learned}
        feeding = [path for path in self._strays if path in self._feeding - self._settled]
        if guilty := [path for path in feeding if self._is_left_behind(path)]:
            self._report(guilty)

    @override
    def on_traced_eval_end(self, outputs: Any, batch: Any) -> None:
        if self._flow and self.run.command == "predict":
            self._feeding |= self._flow.sources_of(outputs)
        self.on_train_batch_end(outputs, batch)

    def _follow_strays(self) -> None:
        self._strays, self._feeding = self._find(), set()
        tensors = {path: t for path, s in self._strays.items() if (t := s.tensor()) is not None}
        self._flow = TensorFlow(tensors) if tensors else None

    def _find(self) -> dict[str, _Stray]:
        parts = [(p, m) for p, m in named_parts(self.run.module) if not _looks_after_itself(m)]
        search = Search(is_tensor, closed=(nn.Module, Dataset, DataLoader, Iterator))
        # A class's list or dict may be a cache that another model has filled.
        constants = [one for one in class_constants(parts) if not is_of(one.value, (list, dict))]
        found = [
            (attribute, attribute.path + "".join(way), way, tensor)
            for attribute in (*attributes_of(parts), *constants)
            if not attribute.name.endswith("_hooks")
            for way, tensor in search.within(attribute.value)
        ]
        if not found:
            return {}
        known = {id(t) for _, m in parts for t in (*m._parameters.values(), *m._buffers.values())}
        strays = {}
        # Under its own name, a tensor that is also a hyperparameter is easier to recognise.
        for attribute, path, way, tensor in sorted(found, key=lambda f: "hparams" in f[1]):
            if id(tensor) not in known and path not in self._settled and not self.is_ignored(path):
                strays[path] = _Stray(
                    attribute.owner,
                    attribute.name,
                    is_nested=bool(way),
                    is_learned=tensor.requires_grad,
                    tensor=weakref.ref(tensor),
                )
            known.add(id(tensor))
        return strays

    def _is_left_behind(self, path: str) -> bool:
        stray = self._strays[path]
        # Python gives all who ask the same weak reference, so this holds after the tensor is gone.
        is_original = _BUILT_WITH[self.run.module].get(path) is stray.tensor
        if not is_original and stray.tensor() is None:
            return False
        helpers = [helper for _, helper in helpers_of(self.run.trainer)]
        setters = [stray.owner, self.run.module, *helpers]
        names = assignments.names_where_set(stray.attribute, stray.is_nested, setters)
        self._settled.add(path)
        if assignments.chooses_device(names):
            return False
        # What the run made from a batch or from the weights is already on their device.
        return is_original or (assignments.creates_tensor(names) and self._is_kept(path))

    def _is_kept(self, path: str) -> bool:
        stray = self._strays[path]
        held = Search(is_tensor).within(vars(stray.owner).get(stray.attribute))
        return any(tensor is stray.tensor() for _, tensor in held)

    def _report(self, paths: list[str]) -> None:
        first = self._strays[paths[0]]
        others = f" So do {shortlist(paths[1:])}." if paths[1:] else ""
        if first.is_learned:
            fix = "assign an nn.Parameter itself to the module, or use an nn.ParameterList."
        elif sum(self._strays[path].attribute == first.attribute for path in paths) > _FEW:
            fix = "if it is a store of samples, move what you take from it with .to(self.device)."
        else:
            name = "name" if first.is_nested else first.attribute
            fix = f'keep it with self.register_buffer("{name}", tensor).'
        self.report(
            paths[0],
            f"{paths[0]} feeds the output or the loss, at step {self.run.step}, but is neither a "
            f"parameter nor a buffer.{others}\n"
            "It won't move with the model to another device, and checkpoints leave it out.",
            fix,
            cause=f"{type(first.owner).__name__}.{first.attribute}",
            modules=[path.partition("[")[0] for path in paths],
        )


def _looks_after_itself(part: nn.Module) -> bool:
    """A metric moves its own state, and FSDP's wrapper the flat copy of the weights inside it."""
    return isinstance(part, Metric) or is_a(part, "FullyShardedDataParallel")
