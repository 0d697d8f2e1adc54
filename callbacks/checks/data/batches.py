"""The observer that remembers what each loader delivered."""

import re
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from typing_extensions import override

from lit_guide.callbacks._guard.events import Observer
from lit_guide.callbacks._support import internals
from lit_guide.callbacks.checks.data.fingerprints import (
    Leaf,
    Tally,
    input_path,
    leaves_of,
    texts_in,
)
from lit_guide.callbacks.checks.data.sample_lists import (
    is_inside,
    leaves_around,
    lists_of_batch_size,
    sample_lists,
)
from lit_guide.callbacks.checks.data.structure import dataset_of, is_in_order, length, sampler_of

if TYPE_CHECKING:
    from lit_guide.callbacks._guard.run import Run

_FIRST_PASS_BATCHES = 512
_LATER_PASS_BATCHES = 32
_LATER_EPOCH_BATCHES = 4
_GLANCE_BATCHES = 1
_MOST_ORDERED_SAMPLES = 8192
# Each entry of a list takes about as long to read as a whole stacked tensor.
_MOST_LISTED_SAMPLES = 4096
_SPECIMEN_ROWS = 32
_LABEL = re.compile(r"\['(y|\w*(label|target|class)\w*)'\]$|^batch\[1\]$")


class Pass:
    """The first batches of one reading of one loader.

    Attributes:
        number: How often this loader's place in the Trainer was read before.
        is_glance: Whether only the very first batch is looked at.
        is_complete: Whether every batch was looked at.
        sizes: Each batch's number of samples, or 0 where its tensors disagree.
        ordered: The first batches' fingerprints, by the tensor's path in the batch.
        texts: The same for their lists of strings.
        whole_batches: The part of `ordered` in which lists of samples were read too.
        forms: The sample shapes and types that occurred at each path.
        first_rows: The first sample's values at each path.
        input: The path of the tensor that is taken for the input.
        tally: Counts of the inputs.
        labels: The first samples' labels.
        lists: The paths of lists that are taken to hold an entry for each sample.
        possible_lists: Those, and the ones that are in doubt.
    """

    def __init__(self, loader: Any, number: int, budget: int) -> None:
        self.loader, self.number = loader, number
        self.is_glance = budget == _GLANCE_BATCHES
        self.is_complete = False
        self.sizes: list[int] = []
        self.ordered: list[dict[str, np.ndarray]] = []
        self.texts: dict[str, list[np.ndarray]] = {}
        self.whole_batches = slice(None)
        self.forms: dict[str, set[tuple[tuple[int, ...], str]]] = {}
        self.first_rows: dict[str, np.ndarray] = {}
        self.input = ""
        self.tally = Tally()
        self.labels: list[float] = []
        self.lists: list[str] = []
        self.possible_lists: list[str] = []
        self._specimen: list[np.ndarray] = []
        self._length = length(loader)
        # A short loader starts over while it is combined with a longer one.
        self._budget = min(budget, self._length or budget)
        self._ordered_samples = 0

    @property
    def is_full(self) -> bool:
        return len(self.sizes) >= self._budget

    @property
    def specimen(self) -> np.ndarray | None:
        """Some of the values of the first inputs."""
        width = min(map(len, self._specimen), default=0)
        return np.stack([row[:width] for row in self._specimen]) if width else None

    def sequence(self, path: str, batches: slice = slice(None)) -> np.ndarray:
        found = [batch[path] for batch in self.ordered[batches] if path in batch]
        return np.concatenate(found) if found else np.zeros(0, np.uint64)

    def add(self, batch: Any) -> None:
        leaves = self._leaves_of(batch)
        rows = {len(leaf.prints) for leaf in leaves.values()}
        self.sizes.append(rows.pop() if len(rows) == 1 else 0)
        self.is_complete = len(self.sizes) == self._length
        if leaves and not self.input:
            self.input = input_path(leaves)
        if (inputs := leaves.get(self.input)) is None:
            return
        if not self.is_glance:
            self.tally.add(inputs.prints)
            if missing := _SPECIMEN_ROWS - len(self._specimen):
                self._specimen += list(inputs.values[:missing].copy())
        if self._ordered_samples < _MOST_ORDERED_SAMPLES:
            self._ordered_samples += len(inputs.prints)
            self._keep_in_order(leaves)
            if self.texts or (len(self.ordered) == 1 and not self.is_glance):
                for path, prints in texts_in(batch):
                    self.texts.setdefault(path, []).append(prints[:_MOST_ORDERED_SAMPLES])

    def finish(self) -> None:
        """A stream has no length, but one that stopped early has shown all that is used of it."""
        self.is_complete |= self._length is None and not self.is_full

    def _leaves_of(self, batch: Any) -> dict[str, Leaf]:
        # Only the first batch is sure to be full.
        if not self.sizes:
            self.possible_lists = list(lists_of_batch_size(batch, self.loader))
            self.lists = sample_lists(batch, self.loader) if self.possible_lists else []
        if not self.lists:
            return leaves_of(batch)
        with_lists = self._ordered_samples < _MOST_LISTED_SAMPLES
        if with_lists:
            self.whole_batches = slice(len(self.ordered) + 1)
        elif is_inside(self.input, self.lists):
            self._budget = len(self.sizes)
        return leaves_around(batch, self.lists, with_lists)

    def _keep_in_order(self, leaves: dict[str, Leaf]) -> None:
        kept = slice(_MOST_ORDERED_SAMPLES)
        self.ordered.append({path: leaf.prints[kept] for path, leaf in leaves.items()})
        for path, leaf in leaves.items():
            if path not in self.first_rows:
                self.first_rows[path] = leaf.values[0].copy()
            self.forms.setdefault(path, set()).add((leaf.shape, leaf.values.dtype.kind))
        if self.number == 0:
            named = (leaf for path, leaf in leaves.items() if _LABEL.search(path))
            if (label := next(named, None)) is not None:
                self.labels += _as_labels(label.values[kept])


def _as_labels(values: np.ndarray) -> list[float]:
    if values.shape[1] == 1:
        return values[:, 0].tolist()
    is_one_hot = ((values != 0).sum(1) == 1).all()
    return values.argmax(1).tolist() if is_one_hot else []


class Batches(Observer):
    """Fingerprints many batches of the first passes, and from then on mostly one of each.

    Attributes:
        training: This epoch's pass, by the loader's position.
        evaluation: The same for the latest evaluation.
        earlier_training: The passes before those in `training`.
        earlier_evaluation: The passes before those in `evaluation`.
        evaluation_mode: How Lightning combines the evaluation loaders.
    """

    every_step = frozenset({"on_train_batch_start"})

    def __init__(self, run: "Run") -> None:
        super().__init__(run)
        self.training: list[Pass] = []
        self.evaluation: list[Pass] = []
        self.earlier_training: list[Pass] = []
        self.earlier_evaluation: list[Pass] = []
        self.evaluation_mode = "sequential"
        self._training_nest: Any = None
        self._evaluation_nest: Any = None
        self._is_new_epoch = True
        self._epochs = self._evaluations = 0

    @override
    def on_train_batch_start(self, batch: Any) -> None:
        if self._is_new_epoch:
            self._is_new_epoch = False
            loaders, self._training_nest, _ = internals.combined_loader(self.run.trainer)
            self.earlier_training = self.training
            self.training = self._start(loaders, self.training, self._epochs)
            self._epochs += 1
        if self.every_step:
            _distribute(batch, self._training_nest, self.training)
            if all(reading.is_full for reading in self.training):
                self.listen_on_every_step()

    @override
    def on_train_epoch_end(self) -> None:
        self._is_new_epoch = True
        self.listen_on_every_step("on_train_batch_start")
        for reading in self.training:
            reading.finish()

    @override
    def on_eval_start(self) -> None:
        trainer = self.run.trainer
        loaders, self._evaluation_nest, self.evaluation_mode = internals.combined_loader(trainer)
        self.earlier_evaluation = self.evaluation
        self.evaluation = self._start(loaders, self.evaluation, self._evaluations)
        self._evaluations += not trainer.sanity_checking

    @override
    def on_eval_batch_start(self, batch: Any, batch_idx: int, loader: int) -> None:
        if self.evaluation_mode != "sequential":
            _distribute(batch, self._evaluation_nest, self.evaluation)
        elif loader < len(self.evaluation) and not self.evaluation[loader].is_full:
            self.evaluation[loader].add(batch)

    @override
    def on_eval_end(self) -> None:
        if not self.run.trainer.sanity_checking:
            for reading in self.evaluation:
                reading.finish()

    def _start(self, loaders: list[Any], earlier: list[Pass], number: int) -> list[Pass]:
        trainer = self.run.trainer
        has_new_data = [id(dataset_of(loader)) for loader in loaders] != [
            id(dataset_of(reading.loader)) for reading in earlier
        ]
        is_due = number < 3 or number.bit_count() == 1 or (has_new_data and number < 64)
        if number == 0:
            budget = _FIRST_PASS_BATCHES
        elif is_due or trainer.current_epoch + 1 == trainer.max_epochs:
            # A shuffled evaluation can only be compared whole. Of any other pass the start is
            # enough, once two evaluations have been compared at length.
            is_brief = not has_new_data and (
                trainer.training or (number > 1 and all(map(_is_in_order, loaders)))
            )
            budget = _LATER_EPOCH_BATCHES if is_brief else _LATER_PASS_BATCHES
        else:
            budget = _GLANCE_BATCHES
        return [Pass(loader, number, budget) for loader in loaders]


def _is_in_order(loader: Any) -> bool:
    return is_in_order(sampler_of(loader))


def _distribute(batch: Any, nest: Any, passes: list[Pass]) -> None:
    """Gives each pass its part of a batch that is nested as the loaders are."""
    loaders = {id(reading.loader) for reading in passes}
    for reading, part in zip(passes, _split(batch, nest, loaders), strict=False):
        if part is not None and not reading.is_full:
            reading.add(part)


def _split(batch: Any, nest: Any, loaders: set[int]) -> Iterator[Any]:
    if id(nest) in loaders:
        yield batch
    elif isinstance(nest, Mapping):
        for key, inner in nest.items():
            yield from _split(
                batch.get(key) if isinstance(batch, Mapping) else None, inner, loaders
            )
    elif isinstance(nest, list | tuple):
        fits = isinstance(batch, list | tuple) and len(batch) == len(nest)
        for number, inner in enumerate(nest):
            yield from _split(batch[number] if fits else None, inner, loaders)
