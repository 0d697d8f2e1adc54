"""How much memory tensors take, and how to write an amount."""

import dataclasses
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from lit_guide.callbacks._memory import internals

KIB, MIB, GIB = 2**10, 2**20, 2**30
_MOST_ENTRIES = 1024


def amount(size_bytes: float) -> str:
    """Returns "512 B", "3.5 MiB" or "640 MiB"."""
    for unit, name in ((GIB, "GiB"), (MIB, "MiB"), (KIB, "KiB")):
        if size_bytes >= unit:
            decimals = 2 if unit == GIB else int(size_bytes < 100 * unit)
            return f"{size_bytes / unit:.{decimals}f} {name}"
    return f"{size_bytes:.0f} B"


def tensors_of(value: Any, path: str = "", depth: int = 5) -> Iterator[tuple[str, Tensor]]:
    """The tensors in a batch, an output or an optimizer's state, each with the way to it."""
    entries: Iterable[tuple[Any, Any]] = ()
    label = "{}[{!r}]"
    if isinstance(value, Tensor):
        yield path, value
    elif not depth:
        return
    elif isinstance(value, (list, tuple)):
        entries = enumerate(value)
    elif isinstance(value, Mapping):
        entries = value.items()
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        label = "{}.{}"
        entries = ((f.name, getattr(value, f.name, None)) for f in dataclasses.fields(value))
    elif hasattr(value, "__dict__") and not callable(value):
        label, entries = "{}.{}", vars(value).items()
    for key, item in islice(entries, _MOST_ENTRIES):
        if not isinstance(item, (str, int, float)):
            yield from tensors_of(item, label.format(path, key), depth - 1)


def elements_in(batch: Any) -> int:
    """It runs on every step, so the usual batch, a few tensors side by side, has a short cut."""
    kind = type(batch)
    if kind is list or kind is tuple or kind is dict:
        elements = 0
        for item in batch.values() if kind is dict else batch:
            if type(item) is not Tensor:
                break
            elements += item.numel()
        else:
            return elements
    return sum(tensor.numel() for _, tensor in tensors_of(batch))


def storages_of(tensor: Tensor) -> Iterator[tuple[UntypedStorage, Tensor]]:
    """The memory behind a tensor, with the dense tensor that uses it. A lazy one has none."""
    if type(tensor) is not Tensor and torch.nn.parameter.is_lazy(tensor):
        return
    if inner := internals.inner_tensors(tensor):
        for part in inner:
            yield from storages_of(part)
    elif tensor.layout == torch.strided and not tensor.is_meta:
        yield tensor.untyped_storage(), tensor


def bytes_by_owner(tensors: Iterable[tuple[str, Tensor]]) -> Counter[str]:
    """Adds up what each owner's tensors use. Shared memory counts once, for its first owner."""
    sizes: Counter[str] = Counter()
    unclaimed: dict[UntypedStorage, int] = {}
    seen = set()
    for owner, tensor in tensors:
        for storage, part in storages_of(tensor):
            # Views of one flat buffer, such as a bucket of DDP's, each claim their own part.
            piece = (id(storage), part.data_ptr(), part.numel() * part.element_size())
            if piece not in seen:
                seen.add(piece)
                left = unclaimed.get(storage, storage.nbytes())
                unclaimed[storage] = max(left - piece[2], 0)
                sizes[owner] += left - unclaimed[storage]
    return sizes
