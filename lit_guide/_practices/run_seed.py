"""The seed of a GuideModule's runs."""

import os
from contextlib import ExitStack

import torch
from lightning.pytorch import Trainer

from lit_guide import seeding
from lit_guide._practices.global_flags import set_variable
from lit_guide._practices.table import Row


class RunSeed:
    """Chooses the seed, and keys the global generators by it during `fit`."""

    def __init__(self, given: int | None) -> None:
        self._given = given
        self._replaced = seeding.seed_in_force()
        self._drawn = seeding.Seed(seeding.draw_seed(), "drawn; pass it as seed= to repeat the run")
        self._chosen = self._choose()
        self._was_drawn = self._chosen is self._drawn
        # Now, for the layers that the subclass is about to build.
        if given is not None:
            seeding.seed_generators(int(given))
        elif self._was_drawn:
            torch.manual_seed(self.value)

    @property
    def value(self) -> int:
        return self._chosen.value

    def start_fit(self, trainer: Trainer, cleanup: ExitStack) -> None:
        """Puts the seed in force until `cleanup` runs."""
        mine = self._choose()
        self._chosen = trainer.strategy.broadcast(mine)
        self._was_drawn = mine is self._drawn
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

    def start_batch(self, trainer: Trainer, batch_idx: int) -> None:
        """Makes dropout depend on the batch's place alone, and differ between ranks."""
        key = (self.value, "batch", trainer.current_epoch, batch_idx, trainer.global_rank)
        seeding.reseed(*key, device=trainer.strategy.root_device)

    def row(self) -> Row:
        return Row("seed", str(self.value), self._chosen.source)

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
