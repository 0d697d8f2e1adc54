"""The rule split-leak."""

from collections.abc import Hashable
from dataclasses import dataclass
from itertools import product
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import numpy as np
from typing_extensions import override

from lit_guide.callbacks._guard.check import Check
from lit_guide.callbacks._support.searching import copy_of_vars
from lit_guide.callbacks.checks.data import structure
from lit_guide.callbacks.checks.data.batches import Batches, Pass
from lit_guide.callbacks.checks.data.fingerprints import (
    Tally,
    has_many_possible_values,
    is_continuous,
    is_formulaic,
)
from lit_guide.callbacks.checks.data.ingredients import ingredients_of
from lit_guide.callbacks.checks.data.originals import Originals, originals_of
from lit_guide.callbacks.checks.data.pairings import Pairings, first_table, pairings_of

if TYPE_CHECKING:
    from lit_guide.callbacks._guard.run import Run

_SMALLEST_SHARE = 0.01


@dataclass(frozen=True)
class _Rows:
    """Inputs that would not be equal by chance. With `pairings`, they may be parts of samples."""

    tally: Tally
    specimen: np.ndarray
    pairings: Pairings | None = None


# A `test` after `fit` is a run of its own. Only fingerprints and a few rows outlive the `fit`.
_TRAINED_ON: WeakKeyDictionary[Any, list[_Rows]] = WeakKeyDictionary()


class SplitLeak(Check):
    """Evaluation samples also occur in training.

    Why it matters:
        The model is scored on samples that it has learned by heart. Scores are too good, and
        overfitting looks like progress.

    Failing:
        data = samples(64)
        train = DataLoader(data, batch_size=8, shuffle=True)
        val = DataLoader(torch.utils.data.Subset(data, range(48, 64)), batch_size=8)
        fit(Base(), train, val)

    Fixed:
        train, val = torch.utils.data.random_split(samples(64), [48, 16])
        fit(Base(), DataLoader(train, batch_size=8, shuffle=True), DataLoader(val, batch_size=8))

    Stays quiet on:
        Inputs with few possible values, `overfit_batches`, fewer than 1% of equal rows, one graph
        that masks split, and neuralforecast, whose models cut the split from whole series. A
        loader of training samples beside a clean one gets a hint, as does Lightning's demo data. So
        do new pairs of known parts, such as users and items, oversampled copies whose other tensors
        or strings differ, and inputs that recur in training if the first 8,192 samples of each side
        don't show whether the rest recurs with them.

    Known false alarms and misses:
        It warns when a model splits its batches by itself, when `validate` or `test` is given
        only the training set to score, and when training inputs are scored on held-out targets. A
        table of 32 or more prototypes counts as copies. So does a stored part of a pair that
        training augments, and stored noise that both sides lay over inputs from elsewhere.

        It misses near copies, such as overlapping windows, and a model that isn't reset between
        folds. It may miss text that is padded by batch with an id other than 0, or to over 1,024
        tokens, and samples without an image that are batched in lists behind an id. Known pairs
        get only the hint if unshuffled training has them after its first 8,192 samples, or 4,096
        where batches hold lists.

        Augmented copies are found where both sides index the same dataset or list of files, or
        where the dataset holds its inputs in an array, beside no other tables than labels and
        masks. An array of over 2 million values, or a list of arrays of one shape, counts only if
        it stands alone with its labels, is delivered at its stored size, and has at most 65,536
        samples and 512 MiB. It is read once, and is forgotten if the loaders are reloaded.
    """

    rule = "split-leak"
    commands = ("fit", "validate", "test")

    def __init__(self, run: "Run") -> None:
        super().__init__(run)
        self._batches = self.observer(Batches)
        self._training: list[Pass] = []
        self._evaluation: list[Pass] = []
        self._originals: WeakKeyDictionary[Pass, Originals | None] = WeakKeyDictionary()

    @override
    def on_start(self) -> None:
        packages = {kind.__module__.partition(".")[0] for kind in type(self.run.module).__mro__}
        if self.run.command == "fit":
            _TRAINED_ON.pop(self.run.module, None)
        if self.run.trainer.overfit_batches or "neuralforecast" in packages:
            self.retire()

    @override
    def on_train_epoch_end(self) -> None:
        if _has_new_loaders(self._batches.training, self._training):
            self._training = self._batches.training
            self._compare(self._training, has_new_rows=True)

    @override
    def on_eval_end(self) -> None:
        if self.run.trainer.sanity_checking:
            return
        if _has_new_loaders(self._batches.evaluation, self._evaluation):
            self._evaluation = self._batches.evaluation
            # A first epoch may be long or endless, so what it has shown so far is compared too.
            self._compare(self._training or self._batches.training, not self._training)

    def _compare(self, training: list[Pass], has_new_rows: bool) -> None:
        if training and has_new_rows:
            _TRAINED_ON[self.run.module] = [
                rows for reading in training for rows in self._rows_of(reading, with_pairings=True)
            ]
        leaks = [self._leak(reading, training) for reading in self._evaluation]
        is_any_clean = not all(share for share, _ in leaks)
        for reading, (share, has_known_parts) in zip(self._evaluation, leaks, strict=True):
            if share:
                self._report(reading, share, is_meant=share > 0.99 and is_any_clean)
            elif has_known_parts:
                self._report_parts(reading)

    def _leak(self, reading: Pass, training: list[Pass]) -> tuple[float, bool]:
        """The share of this loader's samples that training has too, and whether it has inputs."""
        is_one_graph = len(reading.sizes) == 1 and not (
            (copy_of_vars(reading.loader).get("batch_size") or 0) > 1
        )
        if is_one_graph:
            return 0.0, False
        shares = [_index_share(other.loader, reading) for other in training]
        has_known_parts = False
        for rows, seen in product(self._rows_of(reading), _TRAINED_ON.get(self.run.module, [])):
            if share := _equal_share(seen, rows):
                has_known_parts = True
                if seen.pairings:
                    share = seen.pairings.whole_share(reading, share, seen.tally)
                shares.append(share if share >= _SMALLEST_SHARE else 0.0)
        return max(shares, default=0.0), has_known_parts

    def _rows_of(self, reading: Pass, with_pairings: bool = False) -> list[_Rows]:
        """The inputs as delivered, and as stored, which is before augmentation."""
        found = []
        specimen = reading.specimen
        if specimen is not None and has_many_possible_values(specimen):
            pairings = pairings_of(reading, reading.input) if with_pairings else None
            found.append(_Rows(reading.tally, specimen, pairings))
        if reading not in self._originals:
            self._originals[reading] = originals_of(reading)
        stored = self._originals[reading]
        if stored is not None and has_many_possible_values(stored.specimen):
            tally = Tally()
            tally.add(stored.prints)
            pairings = pairings_of(reading, first_table(reading)) if with_pairings else None
            found.append(_Rows(tally, stored.specimen, pairings))
        return found

    def _report_parts(self, reading: Pass) -> None:
        name = structure.name_of(reading.loader)
        self.report(
            name,
            f"Samples of {name} share one of their inputs with training samples, though the rest "
            "wasn't seen to match.\nThe scores say little about inputs that are new.",
            "nothing if new combinations are the task; otherwise split by that input.",
            cause="parts",
            severity="hint",
        )

    def _report(self, reading: Pass, share: float, is_meant: bool) -> None:
        name = structure.name_of(reading.loader)
        # The sanity check's draws are undone, so BoringModel draws the same set twice.
        is_demo = ".demos." in type(structure.dataset_of(reading.loader)).__module__
        split = "test" if self.run.command == "test" else "validation"
        amount = "All" if share == 1 else f"About {min(max(share, 0.01), 0.99):.0%}"
        self.report(
            name,
            f"{amount} of the {split} samples checked in {name} also occur "
            f"in training, at step {self.run.step}.\n"
            "The scores reward memorizing, so they are too good and hide overfitting.",
            "split once, into parts that don't overlap, and only then oversample or augment.",
            severity="hint" if is_meant or is_demo else None,
        )


def _has_new_loaders(passes: list[Pass], known: list[Pass]) -> bool:
    is_new = [id(reading.loader) for reading in passes] != [id(reading.loader) for reading in known]
    return is_new and not any(reading.is_glance for reading in passes)


def _equal_share(training: _Rows, evaluation: _Rows) -> float:
    seen, scored = training.tally.counts(), evaluation.tally.counts(within=training.tally)
    equal = scored.keys() & seen.keys()
    if len(equal) < 2:
        return 0.0
    share = sum(scored[key] for key in equal) / sum(scored.values())
    unique = sum(count == 1 for count in seen.values())
    if is_continuous(evaluation.specimen):
        # Unless they come from a small table of prototypes, equal real numbers are copies.
        is_leak = unique >= 12 or len(seen) >= 32
    else:
        # Discrete inputs may follow a few patterns, which then repeat within training as well.
        is_rare_within = 1 - unique / seen.total() <= share / 8
        # So do copies that were made before the split, but those are many and follow no formula.
        are_copies = share >= 0.15 and len(seen) >= 32 and not is_formulaic(training.specimen)
        is_leak = len(equal) >= 4 and (is_rare_within or are_copies)
    return share if is_leak and share >= _SMALLEST_SHARE else 0.0


def _index_share(training_loader: Any, reading: Pass) -> float:
    """The share of samples that both loaders take from the same places of the same data."""
    parts = structure.parts_of(reading.loader)
    trained: dict[Hashable, list[np.ndarray]] = {}
    for part in structure.parts_of(training_loader):
        trained.setdefault(structure.source_of(part.dataset), []).append(part.indices)
    sources = [(part, trained.get(structure.source_of(part.dataset))) for part in parts]
    shared = [(part, np.concatenate(indices)) for part, indices in sources if indices]
    equal = sum(int(np.isin(part.indices, indices).sum()) for part, indices in shared)
    if not equal:
        return 0.0
    # One dataset may serve both sides if it makes its samples up, or has few possible ones.
    ingredients, specimen = ingredients_of(reading.loader), reading.specimen
    is_made_up = ingredients.may_draw and not ingredients.has_samples
    is_subset = any(len(part.indices) < len(part.dataset) for part, _ in shared)
    is_varied = specimen is not None and has_many_possible_values(specimen)
    if is_made_up or not (is_subset or is_varied):
        return 0.0
    return equal / sum(len(part.indices) for part in parts)
