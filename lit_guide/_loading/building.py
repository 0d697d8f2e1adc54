"""Builds each kind of loader from a data module's settings."""

from collections.abc import Sequence
from itertools import count
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils.data import Dataset, default_collate

from lit_guide._loading import order, sources
from lit_guide._loading.loader import KeyedLoader, unchanged
from lit_guide._loading.samples import KeyedSamples
from lit_guide._loading.streams import KeyedBatches, SizedKeyedBatches
from lit_guide.callbacks._support.errors import InputError
from lit_guide.callbacks._support.output import say

if TYPE_CHECKING:
    from lit_guide.data import GuideDataModule


def training_loader(
    data: "GuideDataModule", source: Any, indices: Sequence[int], weights: Tensor | None, seed: int
) -> KeyedLoader:
    batch_size, trainer = int(data.batch_size), data.trainer
    if sources.is_stream(source):
        loader = _stream_loader(data, source, "train", seed, batch_size)
        loader.next_epoch = (lambda: trainer.current_epoch) if trainer else count().__next__
        return loader
    weights = order.weights_of(weights, len(source), indices)
    sampler = order.EpochOrder(len(indices), seed, weights, trainer)
    if data.drop_last and len(sampler) < batch_size:
        raise InputError(
            f"drop_last=True leaves no batch: there are {len(sampler)} training samples and "
            f"batch_size is {batch_size}. Lower batch_size, or turn drop_last off."
        )
    samples = KeyedSamples(source, indices, data.train_transform, seed)
    return _loader(data, samples, batch_size, sampler=sampler, drop_last=data.drop_last)


def evaluation_loaders(
    data: "GuideDataModule", datasets: list[Any], split: str, indices: Sequence[int] | None = None
) -> KeyedLoader | list[KeyedLoader]:
    # Not the run's seed: evaluation data must be the same in all the runs that are compared.
    loaders = [
        _evaluation_loader(data, source, split, indices, seed=f"{split} {number}")
        for number, source in enumerate(datasets)
    ]
    return loaders[0] if len(loaders) == 1 else loaders


def _evaluation_loader(
    data: "GuideDataModule", source: Any, split: str, indices: Sequence[int] | None, seed: str
) -> KeyedLoader:
    batch_size = int(data.eval_batch_size or data.batch_size)
    if sources.is_stream(source):
        return _stream_loader(data, source, split, seed, batch_size)
    indices = range(len(source)) if indices is None else indices
    samples = KeyedSamples(source, indices, data.eval_transform, seed)
    rank, ranks = order.placement(data.trainer)
    # Lightning shares out prediction without repeats by itself, but pads the others.
    if ranks > 1 and split != "predict":
        if order.EvenBatches.can_share(len(samples), batch_size, ranks):
            sampler = order.EvenBatches(len(samples), batch_size, rank, ranks)
            collate = data.collate_fn or default_collate
            return _loader(data, samples, None, sampler=sampler, collate_fn=collate)
        if data.trainer is not None:
            say(
                data.trainer,
                f"The {split} scores count some samples twice, because {len(samples)} can't be "
                f"shared among {ranks} processes in equally many batches of {batch_size}.",
            )
    return _loader(data, samples, batch_size)


def _stream_loader(
    data: "GuideDataModule", source: Any, split: str, seed: int | str, batch_size: int
) -> KeyedLoader:
    training = split == "train"
    # Workers that split a stream each end on a short batch, and Lightning stops at the length.
    one_reader = data.num_workers <= 1 and order.placement(data.trainer)[1] == 1
    kind = SizedKeyedBatches if one_reader and sources.length(source) else KeyedBatches
    batches = kind(
        source,
        split,
        data.train_transform if training else data.eval_transform,
        seed,
        batch_size,
        drop_last=training and data.drop_last,
        collate=data.collate_fn or default_collate,
    )
    return _loader(data, batches, None, collate_fn=unchanged)


def _loader(
    data: "GuideDataModule", dataset: Dataset, batch_size: int | None, **options: Any
) -> KeyedLoader:
    on_cuda = torch.cuda.is_available()
    if data.trainer is not None:
        on_cuda = data.trainer.strategy.root_device.type == "cuda"
    return KeyedLoader(
        dataset,
        batch_size=batch_size,
        num_workers=int(data.num_workers),
        persistent_workers=data.num_workers > 0,
        pin_memory=on_cuda if data.pin_memory == "auto" else bool(data.pin_memory),
        # Its own, or starting the loader would draw from the one that dropout uses.
        generator=torch.Generator(),
        **{"collate_fn": data.collate_fn, **options},
    )
