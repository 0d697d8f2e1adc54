"""The rule mutable-default."""

import re
from dataclasses import dataclass
from typing import Any

from typing_extensions import override

from lit_guide.callbacks._guard.attributes import helpers_of, named_parts, own_classes
from lit_guide.callbacks._guard.check import Check
from lit_guide.callbacks._guard.run import Run
from lit_guide.callbacks._support.searching import Search
from lit_guide.callbacks.checks.data.default_arguments import (
    CONTAINERS,
    Default,
    mutable_defaults,
    state_of,
)

_LOADERS = ("train_dataloader", "val_dataloaders", "test_dataloaders", "predict_dataloaders")
_FIX = "make the default None, and build a new value in __init__."


@dataclass
class _Held:
    default: Default
    first_state: Any
    paths: list[str]


class MutableDefault(Check):
    """A dataset, transform or module holds its own mutable default argument, which has changed.

    Why it matters:
        Python makes a default once, so every instance gets the same object. What the training set
        adds to its list of transforms is then applied to the validation set as well.

    Failing:
        class Rows(torch.utils.data.Dataset):
            def __init__(self, size, flip, transforms=[]):
                self.rows = samples(size)
                self.transforms = transforms
                if flip:
                    self.transforms.append(torch.neg)

            def __len__(self):
                return len(self.rows)

            def __getitem__(self, index):
                x, y = self.rows[index]
                for transform in self.transforms:
                    x = transform(x)
                return x, y

        train = DataLoader(Rows(64, flip=True), batch_size=8, shuffle=True)
        fit(Base(), train, DataLoader(Rows(32, flip=False), batch_size=8))

    Fixed:
        class Rows(torch.utils.data.Dataset):
            def __init__(self, size, flip, transforms=None):
                self.rows = samples(size)
                self.transforms = list(transforms or [])
                if flip:
                    self.transforms.append(torch.neg)

            def __len__(self):
                return len(self.rows)

            def __getitem__(self, index):
                x, y = self.rows[index]
                for transform in self.transforms:
                    x = transform(x)
                return x, y

        train = DataLoader(Rows(64, flip=True), batch_size=8, shuffle=True)
        fit(Base(), train, DataLoader(Rows(32, flip=False), batch_size=8))

    Stays quiet on:
        Defaults that are copied, and layers without parameters, such as `activation=nn.ReLU()`.
        A container that is held but never changed draws a hint.

    Known false alarms and misses:
        It warns of a default that is a cache on purpose. It misses changes that are made only in
        loader workers, and those made before the run to a default that isn't written as a literal.
        Without the source, as in a shell, it sees those only if a constructor appends.
    """

    rule = "mutable-default"
    commands = ("fit", "validate", "test", "predict")

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._held: dict[int, _Held] = {}
        self._searched: set[str] = set()

    @override
    def on_train_start(self) -> None:
        self._find()

    @override
    def on_eval_start(self) -> None:
        # Each activity may bring a loader that didn't exist before.
        if self.run.activity not in self._searched:
            self._searched.add(self.run.activity)
            self._find()

    @override
    def on_train_batch_end(self, outputs: Any, batch: Any) -> None:
        self._look_for_changes()

    @override
    def on_eval_epoch_end(self) -> None:
        self._look_for_changes()

    @override
    def on_train_epoch_end(self) -> None:
        self._look_for_changes()

    def _look_for_changes(self) -> None:
        """A list that is filled and then cleared shows its change only for a while."""
        for held in self._held.values():
            if held.paths and state_of(held.default.value) != held.first_state:
                self._report_change(held)

    @override
    def on_end(self) -> None:
        self._find()
        self._look_for_changes()
        unchanged = [
            held
            for held in self._held.values()
            if isinstance(held.default.value, CONTAINERS) and held.paths
        ]
        if unchanged:
            self.report(
                unchanged[0].paths[0],
                f"{_subject(unchanged[0])}.\nIt hasn't changed, but a change would reach every "
                "instance.",
                _FIX,
                severity="hint",
            )

    def _find(self) -> None:
        trainer = self.run.trainer
        loaders = [(name, getattr(trainer, name)) for name in _LOADERS]
        roots = [*named_parts(self.run.module), *loaders, *helpers_of(trainer)]
        search = Search(lambda value: True, seen=[root for _, root in roots])
        found = [
            ((path + "".join(way)).lstrip("."), value)
            for path, root in roots
            for way, value in search.inside(root)
            if way
        ]
        kinds = own_classes(value for _, value in (*roots, *found))
        defaults = {id(d.value): d for kind in kinds for d in mutable_defaults(kind)}
        holders: dict[int, list[str]] = {}
        for path, value in found:
            if id(value) in defaults and not self.is_ignored(path):
                holders.setdefault(id(value), []).append(re.sub(r"\b_hparams\b", "hparams", path))
        for key, paths in holders.items():
            if key not in self._held:
                held = self._held[key] = _Held(defaults[key], state_of(defaults[key].value), paths)
                if held.default.differs_from_source():
                    self._report_change(held)
            if (held := self._held[key]).paths:
                held.paths = paths
                # The last instance may happen to have put the first value back.
                is_shared = sum("hparams" not in path for path in paths) > 1
                if is_shared and held.default.is_set_by_each_instance():
                    self._report_change(held, "each instance overwrites it")

    def _report_change(self, held: _Held, change: str = "has been changed") -> None:
        if held.paths:
            self.report(
                held.paths[0],
                f"{_subject(held)}, and {change}, as seen at step {self.run.step}.\n"
                "Every instance that is built without this argument shares the change.",
                _FIX,
                cause=f"{held.default.function.__qualname__}.{held.default.name}",
            )
        # With no paths left, it draws no hint either.
        held.paths = []


def _subject(held: _Held) -> str:
    owner = held.default.function.__qualname__.rpartition("<locals>.")[2]
    shared = f", shared with {held.paths[1]}" if held.paths[1:] else ""
    return f"{held.paths[0]} is the default of `{held.default.name}` in {owner}{shared}"
