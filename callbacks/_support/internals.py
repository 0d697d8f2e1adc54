"""Every use of Lightning's private attributes. Each function has a test of its own."""

import math
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from importlib import import_module
from typing import Any

import torch
from lightning.fabric.utilities.data import sized_len
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.plugins import Precision
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data._utils import worker
from torchmetrics import Metric

from lit_guide.callbacks._support.patching import NAMESPACES, wrap

RUNNING_HOOK_ATTRIBUTE = "_current_fx_name"


def running_hook(module: LightningModule) -> str | None:
    """The name of the hook or step that Lightning is calling, on the module or a callback."""
    return module._current_fx_name


def is_lightnings_closure(closure: Any) -> bool:
    """Whether Lightning made it, for an optimizer's step."""
    return isinstance(closure, partial) and getattr(closure.func, "__name__", "") == "_wrap_closure"


def is_accumulating(trainer: Trainer) -> bool:
    """Whether the current training batch ends without an optimizer step."""
    return trainer.fit_loop._should_accumulate()


def batch_progress(trainer: Trainer) -> Any:
    """The object behind `trainer.is_last_batch`, for code that reads it on every step."""
    return trainer.fit_loop.epoch_loop.batch_progress


def was_given_precision_plugin(trainer: Trainer) -> bool:
    """Whether the user passed a plugin, even one that equals the default."""
    connector = trainer._accelerator_connector
    return (
        connector._precision_plugin_flag is not None
        or trainer.precision_plugin is not connector.precision_plugin
    )


def build_precision_plugin(trainer: Trainer, precision: Any) -> Precision:
    """The plugin that `Trainer(precision=precision)` would have chosen for this strategy."""
    connector = trainer._accelerator_connector
    original, connector._precision_flag = connector._precision_flag, precision
    try:
        return connector._check_and_init_precision()
    finally:
        connector._precision_flag = original


def logged_metric_object(trainer: Trainer, name: str) -> Metric | None:
    """The Metric that the running loop passed to `self.log` under this name, if it passed one."""
    for result in (trainer._results or {}).values():
        if result.meta.name == name and not result.is_tensor:
            return result.value
    return None


def latest_scores(trainer: Trainer) -> Mapping[str, Any]:
    """`callback_metrics` as it stands. That property computes metrics and syncs them."""
    return trainer._logger_connector._callback_metrics


def names_in_running_loop(trainer: Trainer) -> set[str]:
    """The names that the running loop has passed to `self.log`, without any suffix."""
    return {result.meta.name for result in (trainer._results or {}).values()}


def is_scoring_one_batch(metric: Metric) -> bool:
    """Whether `forward` has put the metric's state aside, to work out the value of its batch."""
    return metric._enable_grad


def keeps_only_extremes(metric: Metric) -> bool:
    """Whether each of the metric's states is a maximum or a minimum."""
    names = {getattr(reduce, "__name__", "") for reduce in metric._reductions.values()}
    return bool(names) and names <= {"dim_zero_max", "dim_zero_min"}


def last_saved_step(callback: Any) -> int:
    """The `global_step` at which a ModelCheckpoint last wrote a file, or 0."""
    return callback._last_global_step_saved


def save_intervals(callback: Any) -> tuple[int, Any]:
    """A ModelCheckpoint's `every_n_train_steps`, which is 0 for none, and `train_time_interval`."""
    return callback._every_n_train_steps, callback._train_time_interval


def saves_at_epoch_end(callback: Any, trainer: Any) -> bool:
    """Whether a ModelCheckpoint saves when an epoch ends, rather than when a validation does."""
    return callback._should_save_on_train_epoch_end(trainer)


def users_sampler(sampler: Any) -> Any:
    """The sampler that Lightning wrapped to share it among ranks, or else the one given."""
    is_wrapper = type(sampler).__name__ == "DistributedSamplerWrapper"
    return sampler.dataset._sampler if is_wrapper else sampler


def averages_weights_periodically(strategy: Any) -> bool:
    """Whether DDP was set up for local SGD, under which ranks drift apart between averages."""
    return getattr(strategy, "_model_averaging_period", None) is not None


def add_loader_scores(trainer: Trainer, loader: int, scores: Mapping[str, Any]) -> None:
    """Adds scores to one loader's results, which `self.log` can't do at an epoch's end."""
    results = trainer._evaluation_loop._logged_outputs
    results[min(loader, len(results) - 1)].update(scores)


def checkpoint_settings(callback: Any) -> tuple[Any, ...]:
    """The constructor arguments of a ModelCheckpoint, for telling it from a default one."""
    public = ("dirpath", "filename", "verbose", "save_last", "save_top_k", "save_on_exception")
    return (
        callback.state_key,
        *(getattr(callback, name) for name in public),
        callback.save_weights_only,
        callback.auto_insert_metric_name,
        callback._save_on_train_epoch_end,
        callback._enable_version_counter,
    )


def summary_settings(callback: Any) -> tuple[Any, ...]:
    """The constructor arguments of a ModelSummary, for telling it from a default one."""
    return callback._max_depth, callback._summarize_kwargs


def logging_step(trainer: Trainer) -> int:
    """The step under which Lightning logs now. Some loggers drop a step that goes backwards."""
    return trainer.fit_loop.epoch_loop._batches_that_stepped


def has_trainer(module: LightningModule) -> bool:
    """Whether a Trainer is attached. Asking for `module.trainer` raises when none is."""
    return module._trainer is not None


def is_logging_step(trainer: Trainer) -> bool:
    """Whether what is logged for this training batch will reach the loggers."""
    return trainer._logger_connector.should_update_logs and not trainer.barebones


def subcommand_parser(cli: Any, subcommand: str | None) -> Any:
    """A LightningCLI's parser for one subcommand, or its only parser if it has none."""
    return cli._parser(subcommand)


def is_logged_by_a_step(trainer: Trainer, name: str) -> bool:
    """Whether a step of the running loop has logged an epoch score under this name."""
    results = trainer._results.valid_items() if trainer._results else ()
    return any(r.meta.name == name and r.meta.on_epoch and "_step" in r.meta.fx for _, r in results)


def combined_loader(trainer: Any) -> tuple[list[Any], Any, str]:
    """The running loop's loaders in a flat list and as they were nested, and how they combine."""
    combined = trainer._active_loop._combined_loader
    if combined is None:
        return [], None, "sequential"
    return combined.flattened, combined.iterables, combined._mode


def pose_as_worker(**info: Any) -> None:
    """Sets what torch's `get_worker_info` returns in this process. With no arguments, None."""
    worker._worker_info = worker.WorkerInfo(**info) if info else None


def stops_early(trainer: Trainer) -> bool:
    """Whether `should_stop` is set, and `min_epochs` and `min_steps` let it take effect."""
    return trainer.should_stop and trainer.fit_loop._can_stop_early


def is_validation_due(trainer: Trainer) -> bool:
    """Whether Lightning will validate after the training batch that has just ended."""
    loop = trainer.fit_loop
    return loop.epoch_loop._should_check_val_fx(loop._data_fetcher)  # type: ignore[arg-type]


def has_finished_validating(trainer: Trainer) -> bool:
    """Whether a fit's validation has reached `on_validation_end`, seen from any nested hook."""
    loop = trainer.fit_loop.epoch_loop.val_loop
    is_past_batches = loop._has_run and trainer._logger_connector._first_loop_iter is None
    return trainer.validating and is_past_batches and not loop._logged_outputs


def restore_scores(trainer: Trainer, scores: Mapping[str, Any]) -> None:
    """Puts scores into `callback_metrics`, without logging them."""
    trainer._logger_connector._callback_metrics.update(scores)


def end_restart(trainer: Trainer) -> None:
    """Makes the loops forget that they were restored, and act as in an unbroken run."""
    epoch_loop = trainer.fit_loop.epoch_loop
    for loop in (trainer.fit_loop, epoch_loop, epoch_loop.val_loop):
        loop.on_iteration_done()


def restore_early_loaders(trainer: Trainer) -> None:
    """Gives their saved states to loaders that were built before the checkpoint was restored.

    `estimated_stepping_batches` builds them that early, and Lightning then never loads the states.
    """
    loop = trainer.fit_loop
    if loop._combined_loader_states_to_load and loop._data_fetcher is not None:
        loop._load_combined_loader_states()
        iter(loop._data_fetcher)


def keep_started_pass(trainer: Trainer) -> None:
    """Keeps the epoch from starting its loader again, if a stream's batch was fetched ahead."""
    loop = trainer.fit_loop
    loop._resuming_from_checkpoint = bool(getattr(loop._data_fetcher, "batches", None))


def before_resumed_batch(trainer: Trainer, callback: Callable[[], None]) -> None:
    """Ends the restart and calls back once, when a resumed epoch is about to fetch its batch."""
    loop = trainer.fit_loop.epoch_loop

    def advance(fetcher: Any) -> None:
        del vars(loop)["advance"]
        end_restart(trainer)
        callback()
        if loop.done:
            raise StopIteration
        loop.advance(fetcher)

    vars(loop)["advance"] = advance


def close_batch(trainer: Trainer, validate: bool) -> None:
    """Does what follows a training batch: validation if due, plateau schedulers, and counting."""
    loop = trainer.fit_loop.epoch_loop
    if validate:
        loop.on_advance_end(trainer.fit_loop._data_fetcher)  # type: ignore[arg-type]
    else:
        loop.update_lr_schedulers("step", update_plateau_schedulers=True)
        loop._batches_that_stepped += not loop._should_accumulate()


def epoch_sums(trainer: Trainer) -> dict[str, Any]:
    """The running totals behind `self.log(on_epoch=True)` in training, each a Metric, by key."""
    results = trainer.fit_loop.epoch_loop._results.items()
    return {key: r for key, r in results if r.is_tensor and r.meta.on_epoch and not r.has_reset}


def synced_sums(trainer: Trainer) -> dict[str, Any]:
    """Like `epoch_sums`, for the running loop's scores that have `sync_dist=True`."""
    results = trainer._results.valid_items() if trainer._results else ()
    return {k: r for k, r in results if r.is_tensor and r.meta.on_epoch and r.meta.sync.should}


def empty_state(metric: Metric) -> dict[str, Any]:
    """The `metric_state` before any update, of a metric whose states are tensors."""
    defaults: dict[str, Any] = metric._defaults
    return {name: value.to(getattr(metric, name), copy=True) for name, value in defaults.items()}


def modes_before_validation(trainer: Trainer) -> Mapping[str, bool]:
    """Each submodule's `training`, while a fit's validation has put that aside. Else empty."""
    return trainer.fit_loop.epoch_loop.val_loop._module_mode.mode if trainer.validating else {}


def share_buffers(trainer: Trainer) -> None:
    """Gives every rank the buffers of rank 0, if DDP is set up to. All ranks must call it."""
    model = trainer.strategy.model
    if (
        isinstance(model, DistributedDataParallel)
        and model.broadcast_buffers
        and model.modules_buffers
    ):
        model._sync_buffers()


def add_to_epoch_sum(total: Any, earlier: Mapping[str, Any]) -> None:
    """Merges the `metric_state` that one of `epoch_sums` had before a resume."""
    is_extreme = total.meta.is_max_reduction or total.meta.is_min_reduction
    for name, value in earlier.items():
        now = getattr(total, name)
        value = value.to(now.device)
        setattr(total, name, total.meta.reduce_fx(now, value) if is_extreme else now + value)


def logged_metric_objects(trainer: Trainer, training: bool) -> list[Metric]:
    """The Metrics that training or validation has logged, and that Lightning resets at its end."""
    loop = trainer.fit_loop.epoch_loop
    results = loop._results if training else loop.val_loop._results
    return [result.value for result in results.values() if not result.is_tensor]


def epoch_log_calls(trainer: Trainer) -> dict[str, dict[str, Any]]:
    """The arguments, but for the value, of this training epoch's `self.log(on_epoch=True)`."""
    names = ("fx", "name", "prog_bar", "logger", "on_step", "metric_attribute")
    return {
        key: {name: getattr(result.meta, name) for name in names}
        | {"reduce_fx": result.meta.reduce_fx.__name__, "sync_dist": result.meta.sync.should}
        for key, result in trainer.fit_loop.epoch_loop._results.valid_items()
        if result.meta.on_epoch
    }


def log_again(trainer: Trainer, call: Mapping[str, Any], value: Any) -> Metric:
    """Repeats one of `epoch_log_calls` from any hook, and returns its new running total."""
    results = trainer.fit_loop.epoch_loop._results
    # Under a key of its own, which the user's later calls don't have to agree with.
    call = {**call, "fx": f"{call['fx']}.again", "sync_dist_fn": trainer.strategy.reduce}
    results.log(**call, value=value, batch_size=1)
    return results[f"{call['fx']}.{call['name']}"]


def set_metric_state(metric: Metric, state: Mapping[str, Any], updates: int) -> None:
    for name, value in state.items():
        setattr(metric, name, value)
    metric._update_count, metric._computed = updates, None


def reductions_for_own_merge(metric: Metric) -> Mapping[str, Any]:
    """Turns the metric's own syncing off, and returns how it merges each state over ranks."""
    metric.sync_on_compute = metric._to_sync = False
    return metric._reductions


def take_sigterm(trainer: Trainer) -> bool:
    """Whether Lightning's handler has seen SIGTERM. It then no longer acts on it."""
    connector = trainer._signal_connector
    seen, connector.received_sigterm = connector.received_sigterm, False
    return seen


def handler_before_fit(trainer: Trainer, number: int) -> Any:
    """The signal's handler from before Lightning installed its own."""
    return trainer._signal_connector._original_handlers.get(number)


def ddp_arguments(strategy: Any) -> dict[str, Any]:
    """The keywords with which a DDPStrategy is going to wrap the model."""
    return strategy._ddp_kwargs


def kept_predictions(trainer: Trainer) -> list[list[Any]]:
    """Each loader's list of what `predict_step` returned, which `predict` goes on to return."""
    return trainer.predict_loop._predictions


def cluster_environment(trainer: Trainer) -> Any:
    """What launched the job, which a single-device strategy doesn't know."""
    return trainer._accelerator_connector.cluster_environment


def signal_on_parents_death(number: int) -> None:
    """Replaces the SIGINT that torch sends a spawned rank when its parent dies. Linux only."""
    torch.multiprocessing._prctl_pr_set_pdeathsig(number)  # type: ignore[attr-defined]


def replace_default_refresh_rate(bar: Any, per_second: int) -> bool:
    """Slows a RichProgressBar that would redraw 100 times a second, and returns whether it did.

    Older ones count batches.
    """
    if is_default := bar.refresh_rate == 100:
        bar._refresh_rate = per_second
    return is_default


def keep_going(trainer: Any) -> None:
    """Moves the Trainer's limits on just before it reaches them.

    Until then they stay as the job set them, because modules compute schedules from them.
    """
    trainer.should_stop = False
    if trainer.max_steps != -1:
        trainer.fit_loop.epoch_loop.max_steps = max(trainer.max_steps, trainer.global_step + 1)
    if trainer.max_epochs != -1:
        trainer.fit_loop.max_epochs = max(trainer.max_epochs, trainer.current_epoch + 2)


def compiled_code_draws_like_eager() -> AbstractContextManager[Any]:
    """Inductor otherwise has a random number generator of its own."""
    from torch._inductor import config

    return config.patch(fallback_random=True)


def compilations() -> int:
    """A count that rises whenever the compiler works, even on code that makes no graph."""
    from torch._dynamo.utils import counters

    return counters["stats"]["unique_graphs"] + counters["frames"]["total"]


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
