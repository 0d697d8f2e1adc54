"""Telling what kind of data the user passed."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import PurePath
from typing import Any

from torch.utils.data import DataLoader, Dataset, IterableDataset

from lit_guide.callbacks._support.errors import InputError


def checked(split: str, given: Any) -> list[Any]:
    """Returns the split's datasets: none, one, or several for evaluation."""
    if given is None:
        return []
    # A plain list is a dataset of samples, unless its items are datasets themselves.
    several = isinstance(given, list | tuple) and bool(given) and all(map(_is_dataset, given))
    if several and split == "train" and len(given) > 1:
        raise InputError("train takes one dataset. Join several with ConcatDataset.")
    datasets = list(given) if several else [given]
    for dataset in datasets:
        _check(split, dataset)
    return datasets


def is_stream(source: Any) -> bool:
    return isinstance(source, IterableDataset) or not hasattr(source, "__getitem__")


def length(source: Any) -> int | None:
    try:
        return len(source)
    except (TypeError, NotImplementedError):
        return None


def check_stackable(split: str, source: Any) -> None:
    """Default collation turns a sample's list into a list of batches, which no model expects."""
    has_no_format = (
        hasattr(source, "with_format") and getattr(source, "format", {}).get("type", "") is None
    )
    for name, value in source[0].items() if has_no_format else ():
        if isinstance(value, list) and value and not isinstance(value[0], str | dict):
            raise InputError(
                f"The {split} dataset gives its column {name!r} as lists. Pass "
                "dataset.with_format('torch'), or a collate_fn that pads and stacks them."
            )


def _is_dataset(item: Any) -> bool:
    # Hugging Face's datasets don't inherit from torch's, but have `__getitems__`.
    return isinstance(item, Dataset) or hasattr(item, "__getitems__")


def _check(split: str, source: Any) -> None:
    kind = type(source).__name__
    if isinstance(source, DataLoader):
        raise InputError(f"{split} is a DataLoader. Pass its dataset; the loader is built for you.")
    if isinstance(source, tuple) and source and all(hasattr(part, "ndim") for part in source):
        raise InputError(f"{split} is a tuple of arrays. Pass TensorDataset(inputs, targets).")
    if isinstance(source, Iterator) and not isinstance(source, Dataset):
        raise InputError(
            f"{split} is a {kind}, which can be read only once. Wrap it in an IterableDataset "
            "whose __iter__ starts over."
        )
    usable = isinstance(source, Iterable) if is_stream(source) else length(source) is not None
    if not usable or isinstance(source, str | PurePath | type | Mapping):
        raise InputError(
            f"{split} is a {kind}, not a dataset. Pass an object with __len__ and __getitem__, "
            "or an IterableDataset."
        )
    if length(source) == 0:
        raise InputError(f"The {split} dataset is empty. Check its path and any filter on it.")
