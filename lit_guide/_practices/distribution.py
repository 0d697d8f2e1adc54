"""What several processes need beyond Lightning's DDP to give one process's results."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.strategies import DDPStrategy

from lit_guide._loading.samplers import BatchTurns, filler_of
from lit_guide._practices.accumulation import holds_whole_gradients
from lit_guide._practices.table import Row
from lit_guide.callbacks._support import internals, patching, ranks


def prepare_strategy(trainer: Trainer, is_deterministic: bool) -> list[Row]:
    """Makes DDP repeatable where it isn't, and returns rows for what is changed or off."""
    strategy = trainer.strategy
    if not holds_whole_gradients(trainer) or internals.averages_weights_periodically(strategy):
        off = "off: bit-exact resume, and the same weights for any batch split or process count"
        return [Row("exact runs", off, f"{type(strategy).__name__}, which they don't cover")]
    if not isinstance(strategy, DDPStrategy) or trainer.world_size < 3 or not is_deterministic:
        return []
    # A sum of three depends on their order. That depends on DDP's buckets, which it regroups
    # after its first step, also in a resumed run, unless it looks for unused parameters.
    arguments = internals.ddp_arguments(strategy)
    if arguments.setdefault("find_unused_parameters", not arguments.get("static_graph")):
        source = "for exact resume; strategy='ddp_find_unused_parameters_false' turns it off"
        return [Row("find_unused_parameters", "on", source)]
    return [Row("exact runs", "off: bit-exact resume", "DDP without find_unused_parameters")]


def is_filler(trainer: Trainer, batch_idx: int, dataloader_idx: int = 0) -> bool:
    """Whether this batch only keeps the rank in step with the others, and mustn't count."""
    if trainer.world_size == 1:
        return False
    loaders, _, mode = internals.combined_loader(trainer)
    is_alone = len(loaders) == 1 or (bool(loaders) and mode == "sequential")
    return is_alone and filler_of(loaders[dataloader_idx]) == batch_idx


def sync_logged_scores(trainer: Trainer) -> None:
    """Has all ranks compute the epoch's scores together, before the progress bar asks for them.

    The bar asks on rank 0 alone, and would hang if the others' next hook made a collective call.
    Without a bar they are left for later, since that hook may still update a logged metric.
    """
    if trainer.world_size > 1 and trainer.progress_bar_callback is not None:
        _ = trainer.callback_metrics


def sync_again_at_the_bar(trainer: Trainer, cleanup: ExitStack) -> None:
    """For what callbacks log between the first sync and the bar's own hook."""
    if trainer.world_size > 1 and (bar := trainer.progress_bar_callback) is not None:
        hook = partial(_sync_and_call, bar.on_train_epoch_end)
        patching.replace(cleanup, bar, "on_train_epoch_end", hook)


def _sync_and_call(hook: Callable[..., None], trainer: Trainer, module: Any) -> None:
    sync_logged_scores(trainer)
    hook(trainer, module)


def drop_filler_predictions(trainer: Trainer) -> None:
    loaders, _, _ = internals.combined_loader(trainer)
    indices = trainer.predict_loop.epoch_batch_indices
    for number, loader in enumerate(loaders):
        if filler_of(loader) is not None:
            internals.kept_predictions(trainer)[number].clear()
            indices[number].clear()


def gather_predictions(trainer: Trainer) -> None:
    """Makes `predict` return every batch on rank 0, in dataset order, and none elsewhere."""
    loaders, _, _ = internals.combined_loader(trainer)
    for loader, kept in zip(loaders, internals.kept_predictions(trainer), strict=False):
        sampler: Any = getattr(getattr(loader, "batch_sampler", None), "sampler", None)
        if isinstance(sampler, BatchTurns):
            shares = ranks.gather(kept)
            turns = range(len(shares[0]) if trainer.is_global_zero else 0)
            kept[:] = [share[turn] for turn in turns for share in shares if turn < len(share)]
