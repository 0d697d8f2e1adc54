"""The base LightningDataModule."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, Literal

from lightning.pytorch import LightningDataModule
from torch import nn
from torch.utils.data import DataLoader, Dataset
from typing_extensions import override

from lit_guide import seeding
from lit_guide._loading import building, order, sources
from lit_guide.callbacks._support import errors
from lit_guide.callbacks._support.errors import InputError
from lit_guide.callbacks._support.output import say

__all__ = ["GuideDataModule"]

_DEFAULT_VAL_FRACTION = 0.1


class GuideDataModule(LightningDataModule):
    """Loaders whose order and augmentation depend only on the seed, the epoch and the sample.

    Pass datasets, or override `load`. They may be map-style or iterable.

    Args:
        train: The training data.
        val: The validation data, or a list for several loaders. None splits it off `train`.
        test: The test data, or a list.
        predict: The data to predict, or a list.
        val_fraction: The share of `train` to split off when there is no `val`. 0 is no validation.
        split_seed: Decides that split. No other seed affects it.
        batch_size: Samples per training batch, on each process.
        eval_batch_size: Samples per batch elsewhere. None is `batch_size`.
        num_workers: Loader processes, which stay alive between epochs.
        pin_memory: Whether batches go into page-locked memory. "auto" does so on CUDA.
        collate_fn: Joins a list of samples into a batch.
        drop_last: Drop a short last training batch. Evaluation never drops a sample.
        sample_weights: One per sample of `train`, before any split. Each epoch then draws as many
            samples as it has, with replacement.
        train_transform: Applied to a training sample: to a tuple's first item, else to all of it.
        eval_transform: The same for validation, test and prediction.
        seed: Governs order and augmentation. None takes the module's, or else the one in force.
    """

    def __init__(
        self,
        train: Dataset | None = None,
        val: Dataset | list[Dataset] | None = None,
        test: Dataset | list[Dataset] | None = None,
        predict: Dataset | list[Dataset] | None = None,
        *,
        val_fraction: float = _DEFAULT_VAL_FRACTION,
        split_seed: int = 0,
        batch_size: int = 32,
        eval_batch_size: int | None = None,
        num_workers: int = 0,
        pin_memory: bool | Literal["auto"] = "auto",
        collate_fn: Callable | None = None,
        drop_last: bool = False,
        sample_weights: Sequence[float] | None = None,
        train_transform: nn.Module | Callable | None = None,
        eval_transform: nn.Module | Callable | None = None,
        seed: int | None = None,
    ) -> None:
        super().__init__()
        if not errors.is_number(val_fraction) or not 0 <= val_fraction < 1:
            raise InputError(
                f"val_fraction={val_fraction!r} is not valid. Use a share from 0 up to but not "
                "including 1, such as 0.1."
            )
        seeding.check_seed("split_seed", split_seed, optional=False)
        seeding.check_seed("seed", seed)
        errors.check_integer("batch_size", batch_size, minimum=1)
        if eval_batch_size is not None:
            errors.check_integer("eval_batch_size", eval_batch_size, minimum=1)
        errors.check_integer("num_workers", num_workers, minimum=0)
        errors.check_choice("pin_memory", pin_memory, ("auto", True, False))
        errors.check_callable("collate_fn", collate_fn, "torch.utils.data.default_collate")
        errors.check_callable("train_transform", train_transform, "lambda x: x.flip(-1)")
        errors.check_callable("eval_transform", eval_transform, "lambda x: x / 255")

        self.val_fraction = val_fraction
        self.split_seed = split_seed
        self.batch_size = batch_size
        self.eval_batch_size = eval_batch_size
        self.num_workers = num_workers
        self.pin_memory = pin_memory
        self.collate_fn = collate_fn
        self.drop_last = drop_last
        self.train_transform = train_transform
        self.eval_transform = eval_transform
        self.seed = seed
        self._weights = None if sample_weights is None else order.checked_weights(sample_weights)
        self._given = {"train": train, "val": val, "test": test, "predict": predict}
        for split, given in self._given.items():
            sources.checked(split, given)
        if train is not None and (size := sources.length(train)):
            order.weights_of(self._weights, size, range(size))
        self._loaded: dict[str, list[Any]] = {}
        self._drawn_seed = seeding.draw_seed()
        self._seed_used: int | None = None

    def load(self, split: str) -> Dataset | list[Dataset] | None:
        """Returns the data of "train", "val", "test" or "predict", or None if there is none.

        It is called once per split and process, when that split is first needed. Download in
        `prepare_data` instead, which runs on one process.
        """
        return self._given[split]

    @override
    def train_dataloader(self) -> DataLoader:
        (source,) = self._require("train")
        if sources.is_stream(source):
            self._refuse_for_stream()
        self._seed_used = self._seed().value
        indices, _ = self._split()
        return building.training_loader(self, source, indices, self._weights, self._seed_used)

    @override
    def val_dataloader(self) -> Any:
        if self._datasets("val"):
            return self._eval_loaders("val")
        _, indices = self._split()
        if len(indices):
            return building.evaluation_loader(self, self._datasets("train")[0], "val", indices)
        if self.trainer is not None and self.trainer.state.fn == "validate":
            self._require("val")
        # An empty list is how Lightning is told that there is no validation, yet it warns of one.
        warnings.filterwarnings("ignore", "Total length of `list` across ranks is zero")
        return []

    @override
    def test_dataloader(self) -> Any:
        return self._eval_loaders("test")

    @override
    def predict_dataloader(self) -> Any:
        return self._eval_loaders("predict")

    @override
    def state_dict(self) -> dict[str, Any]:
        return {} if self._seed_used is None else {"seed": self._seed_used}

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._drawn_seed = state_dict.get("seed", self._drawn_seed)

    def _datasets(self, split: str) -> list[Any]:
        if split not in self._loaded:
            self._loaded[split] = sources.checked(split, self.load(split))
        return self._loaded[split]

    def _require(self, split: str) -> list[Any]:
        if not self._datasets(split):
            raise InputError(
                f"{type(self).__name__} has no {split} data. Pass {split}=, or return a dataset "
                f"from load({split!r})."
            )
        return self._datasets(split)

    def _split(self) -> tuple[Sequence[int], Sequence[int]]:
        """The training dataset's indices for training, and those held out for validation."""
        train = self._datasets("train")
        if not train or sources.is_stream(train[0]):
            return (), ()
        if self.val_fraction == 0 or self._datasets("val"):
            return range(len(train[0])), ()
        return order.split_indices(len(train[0]), self.val_fraction, int(self.split_seed))

    def _seed(self) -> seeding.Seed:
        if self.seed is not None:
            seed = seeding.Seed(int(self.seed), "data module")
        else:
            seed = seeding.seed_in_force() or seeding.Seed(self._drawn_seed, "drawn")
        if self.trainer is None or self.trainer.state.fn != "fit" or self.trainer.state.stopped:
            return seed
        seed = self.trainer.strategy.broadcast(seed)
        if seed.source == "drawn" and seed.value != self._seed_used:
            say(self.trainer, f"Data seed {seed.value} was drawn; pass it as seed= to repeat it.")
        return seed

    def _refuse_for_stream(self) -> None:
        if self._weights is not None:
            raise InputError("sample_weights can't apply to an iterable dataset. Leave it out.")
        if self.val_fraction not in (0, _DEFAULT_VAL_FRACTION) and not self._datasets("val"):
            raise InputError("val_fraction can't split an iterable dataset. Pass val= instead.")

    def _eval_loaders(self, split: str) -> Any:
        loaders = [
            building.evaluation_loader(self, source, split) for source in self._require(split)
        ]
        return loaders[0] if len(loaders) == 1 else loaders

    def _describe(self) -> list[tuple[str, str, str]]:
        """Rows for the start-up table. There are none if a subclass builds its own loader."""
        if type(self).train_dataloader is not GuideDataModule.train_dataloader:
            return []
        (source,) = self._require("train")
        if sources.is_stream(source):
            note = "comes in the stream's own order"
            if not self._datasets("val"):
                note += "; no validation, since a stream can't be split"
            if order.placement(self.trainer)[1] > 1:
                note += "; it must split itself among the processes"
            rows = [("data", "a stream", note)]
        else:
            train, val = self._split()
            if len(val):
                note = f"val_fraction={self.val_fraction}, split_seed={self.split_seed}"
                rows = [("data", f"{len(train):,} train, {len(val):,} val", note)]
            else:
                rows = [("data", f"{len(train):,} train", "data module")]
        rows.append(("batch_size", str(self.batch_size), "data module"))
        if self.seed is not None:
            rows.append(("data seed", str(self.seed), "data module"))
        return rows
