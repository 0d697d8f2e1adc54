"""The DataLoader that GuideDataModule returns."""

from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import DataLoader

from lit_guide._loading.streams import KeyedBatches
from lit_guide.seeding import generators_restored

_END = object()


class KeyedLoader(DataLoader):
    """Starts reading at the first `next`, and leaves the global generators as it found them.

    Lightning calls `iter` before it sets the epoch, so an eager start would have workers fetch
    the wrong epoch on resuming.
    """

    # Streams have no sampler for Lightning to tell the epoch.
    next_epoch: Callable[[], int] | None = None

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        if isinstance(self.dataset, KeyedBatches):
            self.dataset.start_epoch(0 if self.next_epoch is None else self.next_epoch())
        batches = super().__iter__()
        if self.num_workers > 0:
            yield from batches
            return
        while True:
            with generators_restored():
                batch = next(batches, _END)
            if batch is _END:
                return
            yield batch


def unchanged(batch: Any) -> Any:
    return batch
