"""The rule augmented-eval."""

from typing import TYPE_CHECKING, Any

import numpy as np
from torch.utils.data import DistributedSampler, default_collate
from typing_extensions import override

from lit_guide.callbacks._guard.check import Check
from lit_guide.callbacks.checks.data import structure
from lit_guide.callbacks.checks.data.batches import Batches, Pass
from lit_guide.callbacks.checks.data.fingerprints import is_continuous, is_irregular
from lit_guide.callbacks.checks.data.ingredients import ingredients_of
from lit_guide.callbacks.checks.data.rehearsal import rehearse

if TYPE_CHECKING:
    from lit_guide.callbacks._guard.run import Run

_MOST_CLASSES = 16
# With fewer, two draws of noise can look alike by chance.
_FEWEST_PIXELS = 64
# Unrelated neighbours give 2. Of a large image, only pixels too far apart to show a blur are read.
_ROUGHEST_MASK = 1.5

# One sample's values by path, as each of two reads gave them.
_Reads = tuple[dict[str, np.ndarray], dict[str, np.ndarray]]


class AugmentedEval(Check):
    """The same evaluation sample differs between reads.

    Why it matters:
        Scores then move with the augmentation and not only with the model, and are worse than on
        clean data. Checkpoints and early stopping follow that noise.

    Failing:
        class Noisy(TensorDataset):
            def __getitem__(self, index):
                x, y = super().__getitem__(index)
                return x + 0.1 * torch.randn(4), y

        train, val = torch.utils.data.random_split(Noisy(*samples(96).tensors), [64, 32])
        fit(Base(), DataLoader(train, batch_size=8, shuffle=True), DataLoader(val, batch_size=8))

    Fixed:
        class Noisy(TensorDataset):
            def __getitem__(self, index):
                x, y = super().__getitem__(index)
                return x + 0.1 * torch.randn(4), y

        data = samples(96)
        train, val = Noisy(*data[:64]), TensorDataset(*data[64:])
        fit(Base(), DataLoader(train, batch_size=8, shuffle=True), DataLoader(val, batch_size=8))

    Stays quiet on:
        Shuffled loaders, streams of new samples, and data that is replaced, resized or rescaled
        on a schedule. Masking or noise that is the task gets a hint: the target changes too, or
        is the clean input. So do few-shot episodes, whose labels are the same in every sample.

    Known false alarms and misses:
        It warns of random test-time augmentation in the dataset, and of denoising whose clean
        targets are padded while its inputs aren't. Segmentation gets only the hint if a flip or a
        crop moves the mask too. A mask of the image's shape and type may also pass for its clean
        copy, above all if the first is empty, finely broken up or larger than about 128 by 128. It
        misses augmentation inside the step. Where a set is shuffled or read only once, as in
        `test`, it reads six samples twice in a fork, within the limits that the page of
        repeated-randomness lists.
    """

    rule = "augmented-eval"
    commands = ("fit", "validate", "test")

    def __init__(self, run: "Run") -> None:
        super().__init__(run)
        self._batches = self.observer(Batches)
        self._changes: dict[int, int] = {}

    @override
    def on_eval_end(self) -> None:
        earlier = self._batches.earlier_evaluation
        for position, reading in enumerate(self._batches.evaluation):
            if self.run.command != "fit" or self._has_no_twin(reading):
                self._rehearse(reading)
            elif position < len(earlier):
                self._compare(position, earlier[position], reading)

    def _has_no_twin(self, reading: Pass) -> bool:
        """Whether this is a first validation that may never be compared with another pass."""
        trainer = self.run.trainer
        if reading.number or trainer.sanity_checking:
            return False
        is_only_pass = trainer.max_epochs == 1 and not self._batches.earlier_evaluation
        return is_only_pass or not structure.is_in_order(structure.sampler_of(reading.loader))

    def _compare(self, position: int, earlier: Pass, reading: Pass) -> None:
        changed = _changed_paths(earlier, reading)
        self._changes[position] = self._changes.get(position, 0) + 1 if changed else 0
        if not changed or self._changes[position] > 3:
            return
        reads = (earlier.first_rows, reading.first_rows)
        # A change may be a new setting, such as a scale that is fitted after the sanity check.
        if reading.number == 0:
            self._rehearse(reading)
        elif ingredients_of(reading.loader).may_draw or self._has_transfer_hook():
            is_certain = not structure.is_stream(reading.loader) or any(
                is_irregular(reading.sequence(path)) for path in reading.forms.keys() - changed
            )
            if is_certain:
                self._report(reading, changed, reads)
        elif self._changes[position] == 3 and not structure.is_stream(reading.loader):
            self._report(reading, changed, reads, is_unclear=True)

    def _has_transfer_hook(self) -> bool:
        # The first epoch may still set the hook up.
        return self.run.trainer.current_epoch > 0 and structure.has_transfer_hook(self.run.module)

    def _rehearse(self, reading: Pass) -> None:
        ingredients = ingredients_of(reading.loader)
        if not ingredients.may_draw:
            return
        for rehearsal in rehearse(reading.loader, ingredients, seed=0)[:1]:
            changed = {
                path
                for first, second in zip(rehearsal.first, rehearsal.second, strict=True)
                for path in first.leaves.keys() & second.leaves.keys() & reading.forms.keys()
                if not np.array_equal(first.leaves[path].prints, second.leaves[path].prints)
            }
            if changed:
                once, again = (
                    {path: leaf.values[0] for path, leaf in samples[0].leaves.items()}
                    for samples in (rehearsal.first, rehearsal.second)
                )
                self._report(reading, changed, (once, again))

    def _report(
        self, reading: Pass, changed: set[str], reads: _Reads, is_unclear: bool = False
    ) -> None:
        path = reading.input if reading.input in changed else min(changed)
        has_clean_copy = any(
            form == reading.forms[path] and "mask" not in other and next(iter(form))[0]
            for other, form in reading.forms.items()
            # The forms of listed samples leave out the axes that vary.
            if len(reading.first_rows[other]) == len(reading.first_rows[path])
            if other not in changed and not _labels_the_pixels(other, path, reads)
        )
        is_input = path in (reading.input, next(iter(reading.forms)))
        is_made_up = len(reading.forms) == 1 and not ingredients_of(reading.loader).has_samples
        is_made_up |= _are_episodes(reading, reading.forms.keys() - changed)
        is_task = len(changed) > 1 or has_clean_copy or not is_input or is_made_up
        name = structure.name_of(reading.loader)
        fix = (
            "give evaluation a dataset without random transforms. The parts of a random_split "
            "share one dataset, and so its transform."
        )
        if is_task:
            fix = (
                "if the noise is the task, seed it by the sample's index in evaluation. "
                f"If it is augmentation, {fix}"
            )
        elif self._has_transfer_hook() and not ingredients_of(reading.loader).may_draw:
            fix = "in the batch transfer hooks, augment only `if self.trainer.training:`."
        elif getattr(reading.loader, "collate_fn", default_collate) is not default_collate:
            fix = f"look for random draws in the loader's collate_fn, and {fix}"
        loaders = self._batches.evaluation
        place = f" in loader {loaders.index(reading)}" if len(loaders) > 1 else ""
        self.report(
            name,
            f"The same samples of {name}{place} differ in {path} between two reads for "
            f"{self.run.activity}, at step {self.run.step}.\n"
            "Scores move with the random draws, so they can't be compared between epochs or runs.",
            fix,
            severity="hint" if is_task or is_unclear else None,
        )


def _labels_the_pixels(target: str, image: str, reads: _Reads) -> bool:
    """Unlike a clean image, a segmentation mask leaves most of what two reads share unexplained."""
    first, second = reads
    if image not in first or image not in second or target not in second:
        return False
    labels, once, again = second[target], first[image].astype(float), second[image].astype(float)
    is_comparable = len(labels) == len(once) == len(again) >= _FEWEST_PIXELS
    if not (is_comparable and np.isfinite([labels, once, again]).all()):
        return False
    classes, places, counts = np.unique(labels, return_inverse=True, return_counts=True)
    # Tokens and drawings are no more varied than a mask, and a blank may be a silent clean clip.
    if not 1 < len(classes) <= _MOST_CLASSES or len(np.unique(again)) <= 2 * _MOST_CLASSES:
        return False
    # An image that is smoother than its target may be a blurred copy of it.
    if _roughness(labels, labels) > min(_roughness(once, again), _ROUGHEST_MASK):
        return False
    rests = [row - (np.bincount(places, row) / counts)[places] for row in (once, again)]
    return bool(np.mean(rests[0] * rests[1]) > once.std() * again.std() / 2)


def _roughness(once: np.ndarray, again: np.ndarray) -> float:
    """How much neighbours differ in what two reads share, as a share of all its variance."""
    once, again = (row - row.mean() for row in (once, again))
    return float(np.diff(once) @ np.diff(again)) / (float(once @ again) or 1.0)


def _are_episodes(reading: Pass, unchanged: set[str]) -> bool:
    """Few-shot episodes all number their classes alike, so equal labels prove no equal sample."""
    return any(_may_label_a_set(reading.first_rows[path]) for path in unchanged) and all(
        len(prints := reading.sequence(path)) > 1 and (prints == prints[0]).all()
        for path in unchanged
    )


def _may_label_a_set(row: np.ndarray) -> bool:
    """Unlike a full mask, or the one-hot label of a single example."""
    # Two ways with one shot each look like the one-hot label of class 1. Sorted sets start at 0.
    has_several = bool(np.count_nonzero(row) > 1) or row.tolist() == [0, 1]
    return has_several and not is_continuous(row) and len(np.unique(row)) > 1


def _changed_paths(earlier: Pass, reading: Pass) -> set[str]:
    """The tensors that differ, where both passes are known to hold the same samples."""
    sampler = structure.sampler_of(reading.loader)
    if structure.is_in_order(sampler) or isinstance(sampler, list | range | None):
        batches, is_shuffled = slice(min(len(earlier.ordered), len(reading.ordered))), False
    elif _saw_every_sample(earlier) and _saw_every_sample(reading):
        batches, is_shuffled = slice(None), True
    else:
        return set()
    changed = set()
    for path in earlier.forms.keys() & reading.forms.keys():
        before, now = earlier.sequence(path, batches), reading.sequence(path, batches)
        if len(before) != len(now):
            return set()
        if is_shuffled:
            before, now = np.sort(before), np.sort(now)
        if earlier.forms[path] & reading.forms[path] and not np.array_equal(before, now):
            changed.add(path)
    return changed if changed and _is_same_data(earlier.loader, reading.loader) else set()


def _saw_every_sample(reading: Pass) -> bool:
    sampler = structure.sampler_of(reading.loader)
    return (
        structure.is_permutation(sampler)
        and not isinstance(sampler, DistributedSampler)
        and sum(reading.sizes[: len(reading.ordered)]) == len(sampler)
        # Padding to a batch's longest sample depends on who shares the batch.
        and all(len(forms) == 1 for forms in reading.forms.values())
    )


def _is_same_data(earlier: Any, loader: Any) -> bool:
    if earlier is loader:
        return True
    before, now = structure.parts_of(earlier), structure.parts_of(loader)
    if now and [(id(p.dataset), p.indices.tobytes()) for p in before] == [
        (id(p.dataset), p.indices.tobytes()) for p in now
    ]:
        return True
    digest = structure.stored_digest(loader)
    return digest is not None and digest == structure.stored_digest(earlier)
