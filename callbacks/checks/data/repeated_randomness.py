"""The rule repeated-randomness."""

from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from typing_extensions import override

from lit_guide.callbacks._guard.check import Check
from lit_guide.callbacks._support.searching import copy_of_vars
from lit_guide.callbacks.checks.data import structure
from lit_guide.callbacks.checks.data.batches import Batches, Pass
from lit_guide.callbacks.checks.data.fingerprints import begin_alike
from lit_guide.callbacks.checks.data.ingredients import Ingredients, ingredients_of
from lit_guide.callbacks.checks.data.rehearsal import (
    GLOBALS,
    TORCH,
    Rehearsal,
    rehearse,
    state_of,
)
from lit_guide.callbacks.checks.data.seeding import seeded_for_each_sample

if TYPE_CHECKING:
    from lit_guide.callbacks._guard.run import Run

_SEED_ONCE = (
    "seed once, before fit, or make the seed depend on the epoch. Give draws that should be fixed, "
    "as for a preview, a generator of their own."
)
_SEED_WORKERS = (
    "draw from the global generators, which torch seeds anew for each worker and epoch, or seed "
    "your own from torch.initial_seed() in worker_init_fn."
)
_SEED_RANKS = (
    "add the rank to the seed once the model is built, or use workers with "
    "seed_everything(seed, workers=True)."
)


class RepeatedRandomness(Check):
    """Workers, ranks or epochs repeat the same random draws.

    Why it matters:
        Augmentation and shuffling help because they differ each time. When draws repeat, the
        model sees far less variety than the code suggests, and overfits sooner.

    Failing:
        class Model(Base):
            def on_train_epoch_start(self):
                torch.manual_seed(42)

        fit(Model())

    Fixed:
        torch.manual_seed(42)
        fit(Base())

    Stays quiet on:
        Data without augmentation, generators used only to build a dataset, and synthetic samples
        that are made from their index. Ranks that only share dropout masks get a hint. Ranks
        with one seed and no loader workers do augment alike, also after `seed_everything`, and
        that draws the warning.

    Known false alarms and misses:
        It warns of training noise that is fixed per sample on purpose. Where a dataset's code may
        draw and seeds, holds a generator or runs on several ranks, six samples are read in forked
        workers to see what is drawn. The forks can't write to files or shared memory, and get 0.6
        seconds. It misses more where they fail or are skipped: outside Linux, for streams and
        open files, above 8 GB of memory, and with InfiniBand when the loader has no workers.
    """

    rule = "repeated-randomness"
    every_step = frozenset({"on_train_batch_start", "on_train_batch_end"})

    def __init__(self, run: "Run") -> None:
        super().__init__(run)
        self._batches = self.observer(Batches)
        self._batch = self._epochs = 0
        self._opening: dict[str, int] = {}
        self._earlier_opening: dict[str, int] = {}
        self._drawn_in_step: set[str] = set()
        self._drawn_last_epoch: set[str] = set()
        self._ingredients: dict[int, Ingredients] = {}
        self._rehearsed: dict[int, Rehearsal] = {}
        self._reseeded: set[str] = set()
        self._data_draws: dict[str, Any] = {}

    @override
    def on_train_batch_start(self, batch: Any) -> None:
        if self._batch == 0:
            self._earlier_opening, self._opening = self._opening, self._states()
            if self._epochs < 2:
                for position, reading in enumerate(self._batches.training):
                    self._rehearse(position, reading.loader)
        elif self._batch == 1:
            self._compare_epochs()
            self._batch = 2
            self.listen_on_every_step()

    @override
    def on_train_batch_end(self, outputs: Any, batch: Any) -> None:
        if self._batch == 0:
            if self._epochs == 0:
                self._drawn_in_step = self._moved()
            if self.run.trainer.num_training_batches == 1:
                self._compare_epochs()
            self._batch = 1

    @override
    def on_train_epoch_end(self) -> None:
        self._batch, self._epochs = 0, self._epochs + 1
        self.listen_on_every_step("on_train_batch_start", "on_train_batch_end")
        for position, reading in enumerate(self._batches.training):
            self._check_workers_of_stream(position, reading)
            if position < len(self._batches.earlier_training):
                self._check_delivered(position, self._batches.earlier_training[position], reading)

    @override
    def share(self) -> Any:
        # Ranks that split one model, and not the data, must draw alike.
        replicas = (self.run.trainer.distributed_sampler_kwargs or {}).get("num_replicas")
        if self.run.meeting != "epoch" or replicas != self.run.trainer.world_size:
            return None
        in_step = {name: self._opening[name] for name in self._drawn_in_step}
        return (self._data_draws, in_step) if self._epochs == 1 else None

    @override
    def on_shared(self, shares: list[Any]) -> None:
        (data, step), (other_data, other_step) = shares[:2]
        for name in (name for name in data if data[name] == other_data.get(name)):
            self._report(name, "Every rank augments its samples with the same draws", _SEED_RANKS)
        for name in (name for name in step if step[name] == other_step.get(name)):
            self.report(
                name,
                f"Every rank's training step makes the same draws from {name}.\n"
                "The ranks share dropout masks and noise, which regularizes a little less.",
                "add the rank to the seed once the model is built.",
                severity="hint",
            )

    def _states(self) -> dict[str, int]:
        states = {name: state_of(generator) for name, generator in GLOBALS.items()}
        device = self.run.trainer.strategy.root_device
        if device.type == "cuda":
            states["the GPU's generator"] = state_of(torch.cuda.default_generators[device.index])
        return states

    def _moved(self) -> set[str]:
        return {name for name, state in self._states().items() if state != self._opening[name]}

    def _compare_epochs(self) -> None:
        # A generator that the last epoch didn't draw from also begins this one in the same state.
        same = {name for name, _ in self._opening.items() & self._earlier_opening.items()}
        earlier, self._drawn_last_epoch = self._drawn_last_epoch, self._moved()
        for name in sorted((same & earlier & self._drawn_last_epoch) - self._reseeded):
            self._report(name, "This epoch repeats the last one's draws", _SEED_ONCE)

    def _rehearse(self, position: int, loader: Any) -> None:
        ingredients = self._ingredients[position] = ingredients_of(loader)
        workers = structure.workers_of(loader)
        has_ranks = self.run.trainer.world_size > 1 and self._epochs == 0
        is_reset = self._opening[TORCH] == self._earlier_opening.get(TORCH)
        is_suspect = ingredients.may_seed or (workers and (ingredients.generators or is_reset))
        if not ingredients.may_draw or not (is_suspect or has_ranks):
            return
        # The real workers' seeds come from this generator, so they are equal where it is.
        own = copy_of_vars(loader).get("generator")
        seed = self._opening[TORCH] if own is None else state_of(own)
        rehearsals = rehearse(loader, ingredients, seed)
        if rehearsals:
            for name in rehearsals[0].generators:
                self._judge(name, loader, ingredients, rehearsals, self._rehearsed.get(position))
            self._rehearsed[position] = rehearsals[0]
        elif not (workers or ingredients.has_samples):
            # Samples may be made from their index, which leaves each epoch the same states.
            self._reseeded |= seeded_for_each_sample(ingredients.codes)

    def _judge(
        self,
        name: str,
        loader: Any,
        ingredients: Ingredients,
        rehearsals: list[Rehearsal],
        earlier: Rehearsal | None,
    ) -> None:
        draws = rehearsals[0].draws(name)
        is_as_before = earlier is not None and earlier.draws(name) == draws
        if rehearsals[0].is_reseeded(name):
            self._reseeded.add(name)
            # Another sampler's keys may carry the epoch.
            has_plain_keys = bool(structure.parts_of(loader))
            if is_as_before and has_plain_keys and ingredients.has_samples:
                self._report_reseeding(name, loader)
            return
        workers = loader.num_workers
        self._data_draws[name] = draws if workers or name not in GLOBALS else self._opening[name]
        if len(rehearsals) > 1 and rehearsals[1].draws(name) == draws:
            seen = f"The {workers} workers of {structure.name_of(loader)} make the same draws"
            self._report(name, seen, _SEED_WORKERS)
        elif is_as_before and workers and not loader.persistent_workers:
            seen = f"The workers of {structure.name_of(loader)} repeat the last epoch's draws"
            self._report(name, seen, _SEED_WORKERS)

    def _check_workers_of_stream(self, position: int, reading: Pass) -> None:
        workers = structure.workers_of(reading.loader)
        if self._epochs > 1 or workers < 2 or not structure.is_stream(reading.loader):
            return
        first, second = (reading.sequence(reading.input, slice(n, None, workers)) for n in (0, 1))
        if begin_alike(first, second) and (name := self._generator_of_stream(position, reading)):
            seen = f"The {workers} workers of {structure.name_of(reading.loader)} make equal draws"
            self._report(name, seen, _SEED_WORKERS)

    def _check_delivered(self, position: int, earlier: Pass, reading: Pass) -> None:
        loader = reading.loader
        before, now = earlier.sequence(earlier.input), reading.sequence(reading.input)
        if self.run.trainer.overfit_batches:
            return
        if begin_alike(before, now):
            sampler = structure.sampler_of(loader)
            if structure.is_permutation(sampler):
                seen = f"{structure.name_of(loader)} is shuffled into the last epoch's order again"
                self._report(f"its {type(sampler).__name__}", seen, _SEED_ONCE)
            elif name := self._generator_of_stream(position, reading):
                self._report(name, "This epoch repeats the last one's draws", _SEED_WORKERS)
        # Persistent workers never see an epoch that is set on the main process's dataset.
        rehearsal = self._rehearsed.get(position)
        if self._epochs == 2 and rehearsal and self._ingredients[position].has_samples and len(now):
            reseeded = [name for name in rehearsal.generators if rehearsal.is_reseeded(name)]
            if reseeded and np.isin(now, before).all():
                self._report_reseeding(reseeded[0], loader)

    def _generator_of_stream(self, position: int, reading: Pass) -> str | None:
        """One that the stream's code uses, and that its workers copy or seed themselves."""
        ingredients, loader = self._ingredients.get(position), reading.loader
        if (
            ingredients is None
            or not structure.is_stream(loader)
            or not structure.workers_of(loader)
        ):
            return None
        stored = structure.rows_behind(loader)
        if stored is not None and np.isin(reading.sequence(reading.input), stored.prints).all():
            return None
        used = (name for name in ingredients.generators if name.split(".")[-1] in ingredients.names)
        code = getattr(loader.worker_init_fn, "__code__", None)
        seeds = code is not None and not {"seed", "manual_seed"}.isdisjoint(code.co_names)
        is_seeded = seeds and ingredients.may_draw and not ingredients.has_samples
        return next(used, "the generator that worker_init_fn seeds" if is_seeded else None)

    def _report_reseeding(self, name: str, loader: Any) -> None:
        self._report(
            name,
            f"{structure.name_of(loader)} seeds anew for each sample, so every epoch repeats the "
            "same draws",
            "don't seed while reading a sample, or make the seed depend on epoch and index. If it "
            "does, see that the dataset is told each new epoch, also in persistent workers.",
        )

    def _report(self, generator: str, seen: str, fix: str) -> None:
        self.report(
            generator,
            f"{seen}, from {generator}, at step {self.run.step}.\n"
            "Training sees less variety than the code suggests, and overfits sooner.",
            fix,
        )
