"""The base LightningDataModule."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, Literal

from lightning.pytorch import LightningDataModule
from torch import nn
from torch.utils.data import DataLoader, Dataset
from typing_extensions import override

from lit_guide import seeding
from lit_guide._loading import building
from lit_guide._loading.splits import DEFAULT_VAL_FRACTION, Splits
from lit_guide.callbacks._support import errors
from lit_guide.callbacks._support.errors import InputError

__all__ = ["GuideDataModule"]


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
        val_fraction: float = DEFAULT_VAL_FRACTION,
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
        given = {"train": train, "val": val, "test": test, "predict": predict}
        self._guide = Splits(self, given, sample_weights)

    def load(self, split: str) -> Dataset | list[Dataset] | None:
        """Returns the data of "train", "val", "test" or "predict", or None if there is none.

        It is called once per split and process, when that split is first needed. Download in
        `prepare_data` instead, which runs on one process.
        """
        return self._guide.given[split]

    @override
    def train_dataloader(self) -> DataLoader:
        splits = self._guide
        (source,), (indices, _) = splits.require("train"), splits.indices()
        return building.training_loader(self, source, indices, splits.weights, splits.choose_seed())

    @override
    def val_dataloader(self) -> Any:
        splits = self._guide
        if splits.datasets("val"):
            return building.evaluation_loaders(self, splits.datasets("val"), "val")
        _, indices = splits.indices()
        if len(indices):
            return building.evaluation_loaders(self, splits.datasets("train"), "val", indices)
        if self.trainer is not None and self.trainer.state.fn == "validate":
            splits.require("val")
        # An empty list is how Lightning is told that there is no validation, yet it warns of one.
        warnings.filterwarnings("ignore", "Total length of `list` across ranks is zero")
        return []

    @override
    def test_dataloader(self) -> Any:
        return building.evaluation_loaders(self, self._guide.require("test"), "test")

    @override
    def predict_dataloader(self) -> Any:
        return building.evaluation_loaders(self, self._guide.require("predict"), "predict")

    @override
    def state_dict(self) -> dict[str, Any]:
        return {} if self._guide.seed_used is None else {"seed": self._guide.seed_used}

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._guide.drawn_seed = state_dict.get("seed", self._guide.drawn_seed)
