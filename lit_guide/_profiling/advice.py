"""The one sentence on what to try first."""

from lit_guide._profiling.costs import STEP_ITSELF, Costs, LayerCost
from lit_guide._profiling.parts import (
    BACKWARD,
    CALLBACKS,
    DATA,
    FORWARD,
    LOADER_START,
    LOOP,
    NEXT_BATCH,
    OPTIMIZER,
    TRANSFER,
    UPDATE,
    Part,
)
from lit_guide._profiling.setting import Setting
from lit_guide._profiling.split import Split

_MODEL = "forward and backward"
# How much of its time a phase can usually be rid of. Waiting can go altogether; the model can't.
_SAVABLE = {DATA: 1.0, CALLBACKS: 1.0, OPTIMIZER: 0.6, LOOP: 0.5, _MODEL: 0.3}
_SAVABLE_IN_ONE_LAYER = 0.7
_SHORT_STEP_SECONDS = 0.004
_FAR_MORE_OUTSIDE = 2
_BIGGER_BATCHES = "try a larger batch size"


def first_thing_to_try(split: Split, costs: Costs, setting: Setting) -> str:
    """Goes by the time that could be saved, rather than by the largest time."""
    if split.outside_ratio >= _FAR_MORE_OUTSIDE:
        return _for_between_steps(split)
    seconds = {phase: split.of(phase) for phase in _SAVABLE} | {_MODEL: split.of(FORWARD, BACKWARD)}
    if split.total < _SHORT_STEP_SECONDS and max(split.seconds.values()) < split.total / 2:
        return f"A step is so short that fixed overheads fill it, so {_BIGGER_BATCHES}."
    hot = _hot_layer(costs)
    savable = _SAVABLE | ({_MODEL: _SAVABLE_IN_ONE_LAYER} if hot else {})
    phase = max(seconds, key=lambda phase: savable[phase] * seconds[phase])
    share = f"{seconds[phase] / split.total:.0%} of a step"
    if phase == _MODEL:
        return _for_the_model(share, hot)
    if phase == LOOP:
        return f"Lightning's loop takes {share}, so log less often or {_BIGGER_BATCHES}."
    part = split.parts(phase)[0]
    if phase == DATA:
        return f"Waiting for data takes {share}, so {_for_the_data(part, setting)}."
    if phase == OPTIMIZER:
        return f"The optimizer takes {share}, so {_for_the_optimizer(part, setting)}."
    return f"Callbacks take {share}, so have {part.detail} do less, or run less often."


def _for_between_steps(split: Split) -> str:
    opening = f"The run spends {split.outside_ratio:.0f} times as long between steps as in them"
    if (part := split.worst_outside).detail:
        return f"{opening}, so have {part.detail} do less, or run less often."
    return f"{opening}, so validate less often or on fewer batches, or make epochs longer."


def _hot_layer(costs: Costs) -> LayerCost | None:
    """The module that takes longer than all the others together, if there is one."""
    top = next(iter(costs.layers), None)
    return top if top and 2 * top.seconds > sum(cost.seconds for cost in costs.layers) else None


def _for_the_model(share: str, hot: LayerCost | None) -> str:
    opening = f"Forward and backward take {share}"
    tune = "run `lit-guide tune` to measure precision, compile and channels_last"
    if hot is None or hot.layer.is_compiled:
        return f"{opening}, so {tune}."
    if hot.layer == STEP_ITSELF:
        return f"{opening}, mostly outside any module, so look at the code of the step itself."
    return f"{opening}, mostly in {hot.layer}, so make that module cheaper, or {tune}."


def _for_the_data(part: Part, setting: Setting) -> str:
    if part == TRANSFER:
        return "try pin_memory=True, and send fewer or smaller tensors"
    if part not in (NEXT_BATCH, LOADER_START):
        return f"make {part.detail} cheaper, or move its work into the loader's workers"
    if setting.workers and not setting.keeps_workers and part == LOADER_START:
        return "pass persistent_workers=True to the loader"
    # Two workers help on any machine if they wait for a disk, and one does if the model is slow.
    more = min(max(2, setting.most_workers), max(4, 2 * (setting.workers or 0)))
    if setting.workers is None or setting.workers >= more:
        return "make samples cheaper to load, as by preparing them once and storing the result"
    if setting.has_workers_option:
        return f"try more loader workers, with --data.num_workers {more}"
    return f"try more loader workers, with num_workers={more} in the DataLoader"


def _for_the_optimizer(part: Part, setting: Setting) -> str:
    names = " and ".join(setting.optimizers)
    if part != UPDATE:
        return f"make {part.detail} cheaper, or {_BIGGER_BATCHES}"
    if setting.could_fuse:
        return f"pass fused=True to {names}"
    return f"make the step of {names or 'the optimizer'} cheaper, or {_BIGGER_BATCHES}"
