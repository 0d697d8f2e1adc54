"""Builds each kind of loader from a data module's settings."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils.data import Dataset, default_collate

from lit_guide._loading import order, samplers, sources
from lit_guide._loading.loader import KeyedLoader, SampleLoader, StreamLoader, unchanged
from lit_guide._loading.samples import KeyedSamples, collate
from lit_guide._loading.streams import KeyedBatches, SizedKeyedBatches
from lit_guide.callbacks._support.errors import InputError
from lit_guide.callbacks._support.output import say
from lit_guide.callbacks._support.preemption import outlive_sigterm

if TYPE_CHECKING:
    from lit_guide.data import GuideDataModule


def training_loader(
    data: "GuideDataModule", source: Any, indices: Sequence[int], weights: Tensor | None, seed: int
) -> KeyedLoader:
    batch_size, trainer = int(data.batch_size), data.trainer
    if sources.is_stream(source):
        return _stream_loader(data, source, "train", seed, batch_size)
    weights = order.weights_of(weights, len(source), indices)
    sampler = samplers.EpochOrder(len(indices), seed, weights, batch_size, data.drop_last, trainer)
    if not len(sampler):
        ranks = order.placement(trainer)[1]
        raise InputError(
            f"drop_last=True leaves no batch: there are {len(indices)} training samples and "
            f"batch_size is {batch_size}{f' on each of {ranks} processes' * (ranks > 1)}. Lower "
            "batch_size, or turn drop_last off."
        )
    samples = KeyedSamples(source, indices, data.train_transform, seed, not data.collate_fn)
    return _loader(
        data, samples, batch_size, SampleLoader, sampler=sampler, drop_last=data.drop_last
    )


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
    samples = KeyedSamples(source, indices, data.eval_transform, seed, not data.collate_fn)
    rank, ranks = order.placement(data.trainer)
    if ranks == 1:
        return _loader(data, samples, batch_size)
    if split == "predict":
        turns = samplers.BatchTurns(len(samples), batch_size, rank, ranks)
        return _loader(data, samples, batch_size, sampler=turns)
    sampler = samplers.EvenBatches(len(samples), batch_size, rank, ranks)
    if data.trainer is not None and sampler.any_rank_fills and not _has_guide_module(data):
        say(
            data.trainer,
            f"The {split} scores count some samples twice, because {len(samples)} can't be shared "
            f"among {ranks} processes in equally many batches of {batch_size}. A GuideModule "
            "would leave the repeats out.",
        )
    return _loader(data, samples, None, sampler=sampler)


def _has_guide_module(data: "GuideDataModule") -> bool:
    return hasattr(getattr(data.trainer, "lightning_module", None), "_guide")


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
    loader_kind = StreamLoader if training else KeyedLoader
    return _loader(data, batches, None, loader_kind, collate_fn=unchanged)


def _loader(
    data: "GuideDataModule",
    dataset: Dataset,
    batch_size: int | None,
    kind: type[KeyedLoader] = KeyedLoader,
    **options: Any,
) -> KeyedLoader:
    on_cuda = torch.cuda.is_available()
    if data.trainer is not None:
        on_cuda = data.trainer.strategy.root_device.type == "cuda"
    loader = kind(
        dataset,
        batch_size=batch_size,
        num_workers=int(data.num_workers),
        persistent_workers=data.num_workers > 0,
        pin_memory=on_cuda if data.pin_memory == "auto" else bool(data.pin_memory),
        # Its own, or starting the loader would draw from the one that dropout uses.
        generator=torch.Generator(),
        worker_init_fn=outlive_sigterm,
        **{"collate_fn": data.collate_fn or collate, **options},
    )
    loader._trainer = data.trainer
    return loader
