"""The seed of a GuideModule's runs."""

import os
from contextlib import ExitStack
from typing import ClassVar

import torch
from lightning.pytorch import Trainer

from lit_guide import seeding
from lit_guide._practices.global_flags import set_variable
from lit_guide._practices.table import Row

_DRAWN = "drawn; pass it as seed= to repeat the run"


class RunSeed:
    """Chooses the seed, and keys the global generators by it during `fit`."""

    # Which module was built last, by the seed that it drew, and the seed that it left in force.
    _latest_built: ClassVar[tuple[int, seeding.Seed | None] | None] = None

    def __init__(self, given: int | None) -> None:
        self._given = given
        self._replaced = seeding.seed_in_force()
        self._drawn = seeding.Seed(seeding.draw_seed(), _DRAWN)
        self._chosen = self._at_construction = self._choose()
        self._was_drawn = self._chosen is self._drawn
        self._has_trained = False
        self._token = self._drawn.value
        # Now, for the layers that the subclass is about to build.
        if given is not None:
            seeding.seed_generators(int(given))
        elif self._was_drawn:
            torch.manual_seed(self.value)
        RunSeed._latest_built = (self._token, seeding.seed_in_force())

    @property
    def value(self) -> int:
        return self._chosen.value

    def start_fit(self, trainer: Trainer, cleanup: ExitStack) -> None:
        """Puts the seed in force until `cleanup` runs."""
        mine = self._choose()
        if self._given is None and self._is_a_later_modules(mine):
            mine = self._at_construction
        self._chosen = trainer.strategy.broadcast(mine)
        self._was_drawn = mine is self._drawn or mine.source == _DRAWN
        if self._was_drawn:
            self._drawn = self._chosen
        cleanup.enter_context(seeding.generators_restored(trainer.strategy.root_device))
        set_variable("PL_GLOBAL_SEED", str(self.value), cleanup)
        set_variable("PL_SEED_WORKERS", "1", cleanup)
        self._publish(trainer)

    def resume(self, trainer: Trainer, saved: int | None) -> None:
        """Goes on with a checkpoint's seed, unless the user chose another."""
        if saved is None or saved == self.value:
            return
        if self._was_drawn:
            self._chosen = self._drawn = seeding.Seed(saved, "the checkpoint")
            self._publish(trainer)
        else:
            source = f"{self._chosen.source}; the checkpoint had {saved}"
            self._chosen = seeding.Seed(self.value, source)

    def start_epoch(self, trainer: Trainer) -> None:
        """Keys what hooks and a user's own shuffling loader draw before the first batch."""
        key = (self.value, "epoch", trainer.current_epoch, trainer.global_rank)
        seeding.reseed(*key, device=trainer.strategy.root_device)

    def start_batch(self, trainer: Trainer, batch_idx: int) -> None:
        """Makes dropout depend on the batch's place alone, and differ between ranks."""
        self._has_trained = True
        key = (self.value, "batch", trainer.current_epoch, batch_idx, trainer.global_rank)
        seeding.reseed(*key, device=trainer.strategy.root_device)

    def row(self, is_fresh: bool) -> Row:
        source = self._chosen.source
        if is_fresh and self._has_trained:
            source += "; from epoch 0 again, so order and dropout repeat this module's last fit"
        return Row("seed", str(self.value), source)

    def _is_a_later_modules(self, seed: seeding.Seed) -> bool:
        """As in a sweep that builds each module under its own seed before it fits any."""
        latest = RunSeed._latest_built
        return latest is not None and latest[0] != self._token and latest[1] == seed

    def _choose(self) -> seeding.Seed:
        in_force = seeding.seed_in_force()
        if self._given is None:
            # A spawned process finds the seed that its parent drew in force, as if a user's.
            if in_force is None or in_force.value == self._drawn.value:
                return self._drawn
            return in_force
        # What was in force before the constructor seeded torch, or has been set since.
        if in_force is None or in_force.value == self._given:
            in_force = self._replaced
        if in_force is None or in_force.value == self._given:
            return seeding.Seed(int(self._given), "module")
        source = f"module, in place of {in_force.source}({in_force.value})"
        return seeding.Seed(int(self._given), source)

    def _publish(self, trainer: Trainer) -> None:
        # GuideDataModule and Lightning's own samplers read the seed from here.
        os.environ["PL_GLOBAL_SEED"] = str(self.value)
        seeding.reseed(self.value, "setup", device=trainer.strategy.root_device)
