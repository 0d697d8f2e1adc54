"""What a GuideDataModule keeps, under one attribute that no subclass uses."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from lit_guide import seeding
from lit_guide._loading import order, sources
from lit_guide.callbacks._support.errors import InputError
from lit_guide.callbacks._support.output import say

if TYPE_CHECKING:
    from lit_guide.data import GuideDataModule

DEFAULT_VAL_FRACTION = 0.1
_SPLIT_OF_COMMAND = {"fit": "train", "validate": "val", "test": "test", "predict": "predict"}


class Splits:
    """A data module's datasets, each loaded once, and the seed of their order."""

    def __init__(self, data: "GuideDataModule", given: dict[str, Any], weights: Any) -> None:
        self._data = data
        self.given = given
        self.weights = None if weights is None else order.checked_weights(weights)
        for split, dataset in given.items():
            sources.checked(split, dataset)
        if given["train"] is not None and (size := sources.length(given["train"])):
            order.weights_of(self.weights, size, range(size))
        self._loaded: dict[str, list[Any]] = {}
        self.drawn_seed = seeding.draw_seed()
        self.seed_used: int | None = None

    def datasets(self, split: str) -> list[Any]:
        if split not in self._loaded:
            data = self._data
            loaded = sources.checked(split, data.load(split))
            if not (data.collate_fn or data.train_transform or data.eval_transform):
                for source in loaded:
                    sources.check_stackable(split, source)
            self._loaded[split] = loaded
        return self._loaded[split]

    def require(self, split: str) -> list[Any]:
        if not self.datasets(split):
            raise InputError(
                f"{type(self._data).__name__} has no {split} data. Pass {split}=, or return a "
                f"dataset from load({split!r})."
            )
        return self.datasets(split)

    def check_for(self, command: str) -> None:
        """Raises now, since an error in a loader hook leaves Lightning's DataLoader patch on."""
        split = _SPLIT_OF_COMMAND[command]
        if self._builds(split) and not (split == "val" and len(self.indices()[1])):
            self.require(split)

    def indices(self) -> tuple[Sequence[int], Sequence[int]]:
        """The training dataset's indices for training, and those held out for validation."""
        data, train = self._data, self.datasets("train")
        if not train:
            return (), ()
        if sources.is_stream(train[0]):
            self._refuse_for_stream()
            return (), ()
        if data.val_fraction == 0 or self.datasets("val"):
            return range(len(train[0])), ()
        return order.split_indices(len(train[0]), data.val_fraction, int(data.split_seed))

    def choose_seed(self) -> int:
        data, trainer = self._data, self._data.trainer
        if data.seed is not None:
            seed = seeding.Seed(int(data.seed), "data module")
        else:
            seed = seeding.seed_in_force() or seeding.Seed(self.drawn_seed, "drawn")
        if trainer is not None and trainer.state.fn == "fit" and not trainer.state.stopped:
            seed = trainer.strategy.broadcast(seed)
            if seed.source == "drawn" and seed.value != self.seed_used:
                say(trainer, f"Data seed {seed.value} was drawn; pass it as seed= to repeat it.")
        self.seed_used = seed.value
        return seed.value

    def describe(self) -> list[tuple[str, str, str]]:
        """Rows for the start-up table. There are none if a subclass builds its own loader."""
        if not self._builds("train"):
            return []
        data, (train, val) = self._data, self.indices()
        value, note = f"{len(train):,} train", "data module"
        if sources.is_stream(self.require("train")[0]):
            value, note = "a stream", "comes in the stream's own order"
            if not self.datasets("val"):
                note += "; no validation, since a stream can't be split"
            if order.placement(data.trainer)[1] > 1:
                note += "; it must split itself among the processes, in equally many batches"
        elif len(val):
            value += f", {len(val):,} val"
            note = f"val_fraction={data.val_fraction}, split_seed={data.split_seed}"
        rows = [("data", value, note), ("batch_size", str(data.batch_size), "data module")]
        if data.seed is not None:
            rows.append(("data seed", str(data.seed), "data module"))
        return rows

    def _builds(self, split: str) -> bool:
        return getattr(type(self._data), f"{split}_dataloader").__module__ == "lit_guide.data"

    def _refuse_for_stream(self) -> None:
        if self.weights is not None:
            raise InputError("sample_weights can't apply to an iterable dataset. Leave it out.")
        if self._data.val_fraction not in (0, DEFAULT_VAL_FRACTION) and not self.datasets("val"):
            raise InputError("val_fraction can't split an iterable dataset. Pass val= instead.")
