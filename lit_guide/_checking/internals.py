"""The check's uses of Lightning's private attributes. Real Trainers test each of them."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from importlib import import_module
from typing import Any

from lightning.fabric.utilities.data import sized_len

from lit_guide._checking.patching import NAMESPACES, wrap


def after_callbacks_are_final(undo: ExitStack, prepare: Callable[[Any], None]) -> None:
    """Calls `prepare(trainer)` as any run starts, once `ckpt_path` and the callbacks are known."""

    def attach(original: Callable[..., None], connector: Any) -> None:
        original(connector)
        prepare(connector.trainer)

    for namespace in NAMESPACES:
        home = import_module(f"{namespace}.trainer.connectors.callback_connector")
        wrap(undo, home._CallbackConnector, "_attach_model_callbacks", attach)


def start_ranks_with(undo: ExitStack, python: list[str]) -> None:
    """Has DDP put this command in the place of the interpreter, when it starts the other ranks."""

    def with_hydra(original: Callable[..., Any], rank: int) -> tuple[list[str], str]:
        command, folder = original(rank)
        return [*python, *command[1:]], folder

    for namespace in NAMESPACES:
        home = import_module(f"{namespace}.strategies.launchers.subprocess_script")
        wrap(undo, home, "_basic_subprocess_cmd", lambda original: [*python, *original()[1:]])
        wrap(undo, home, "_hydra_subprocess_cmd", with_hydra)


def make_ddp_local(strategy: Any, on_cpu: bool) -> None:
    """Has a DDPStrategy start its ranks as scripts, and leave the devices to the Trainer."""
    strategy._start_method = "popen"
    strategy._accelerator = strategy.parallel_devices = strategy.cluster_environment = None
    if on_cpu:
        strategy._process_group_backend = "gloo"


def insert_callback(trainer: Any, place: int, callback: Any) -> None:
    """Keeps to Lightning's order, which has the Tuner first and checkpoints last."""
    callbacks = [*trainer.callbacks[:place], callback, *trainer.callbacks[place:]]
    trainer.callbacks = trainer._callback_connector._reorder_callbacks(callbacks)


def is_tuning(trainer: Any) -> bool:
    """Whether this call of `fit` comes from the Tuner, and ends before any training."""
    return any(getattr(callback, "_early_exit", False) for callback in trainer.callbacks)


def move_root_folder(trainer: Any, folder: str) -> None:
    trainer._default_root_dir = folder


def limit_evaluation(undo: ExitStack, trainer: Any, limit: Callable[[float], float]) -> None:
    """Gives each loader `limit(its batches)`, which won't look like a wish to drop samples."""
    loop = trainer._evaluation_loop

    def setup_data(original: Callable[[], None]) -> None:
        original()
        loop._max_batches = list(map(limit, loop._max_batches))

    wrap(undo, loop, "setup_data", setup_data)


def limit_running_loader(trainer: Any, loader: int, limit: Callable[[float], float]) -> None:
    """The same from within an evaluation, for one loader. It holds for later evaluations too."""
    loop = trainer._evaluation_loop
    # The iterator reads its limits from this very list.
    loop._max_batches[loader] = limit(loop._max_batches[loader])
    loop._data_fetcher.length = sized_len(loop._combined_loader)


def validate_also(undo: ExitStack, trainer: Any, is_due: Callable[[], bool]) -> None:
    """Asks `is_due` after each training batch that Lightning wouldn't follow with validation."""

    def should_check(original: Callable[..., bool], *arguments: Any) -> bool:
        return original(*arguments) or (trainer.enable_validation and is_due())

    wrap(undo, trainer.fit_loop.epoch_loop, "_should_check_val_fx", should_check)


def between_batches(undo: ExitStack, trainer: Any, action: Callable[[], None]) -> None:
    """Calls `action` after each training batch, once all its hooks and validation have run."""

    def on_iteration_done(original: Callable[[], None]) -> None:
        original()
        action()

    wrap(undo, trainer.fit_loop.epoch_loop, "on_iteration_done", on_iteration_done)


def skip_to_last_window(trainer: Any) -> None:
    """Leaves the epoch one accumulation window, whose batches are numbered as its last ones."""
    fetcher, window = trainer.fit_loop._data_fetcher, trainer.accumulate_grad_batches
    if math.isinf(trainer.num_training_batches):
        fetcher.length = fetcher.fetched + window
        return
    progress = trainer.fit_loop.epoch_loop.batch_progress.current
    skipped = (trainer.num_training_batches - progress.ready - 1) // window * window
    progress.increment_by(skipped)
    fetcher.fetched += skipped


def stop_after_this_epoch(trainer: Any) -> None:
    trainer.fit_loop.min_epochs = trainer.fit_loop.epoch_loop.min_steps = None
    trainer.should_stop = True
