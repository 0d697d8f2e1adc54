"""What is said and done when a run has no memory left."""

import errno
import gc
import os
import re
import traceback

import torch

from lit_guide.callbacks._memory import internals
from lit_guide.callbacks._memory.breakdown import OUTSIDE, labels_of
from lit_guide.callbacks._memory.recording import Recording, shapes_of
from lit_guide.callbacks._memory.sizes import GIB, KIB, MIB, amount
from lit_guide.callbacks._memory.text import breakdown_lines, usage_lines
from lit_guide.callbacks._support.output import shortlist

# Only the accelerators' allocators have an exception class of their own.
_SIGNS = re.compile(
    r"out of memory|can't allocate memory|Cannot allocate memory|not enough memory|bad_alloc"
    r"|_STATUS_ALLOC_FAILED"
)
_REQUEST = re.compile(r"[Tt]ried to allocate ([\d.]+) (bytes|[KMG]iB)")
_UNITS = {"bytes": 1, "KiB": KIB, "MiB": MIB, "GiB": GIB}


def is_out_of_memory(error: BaseException) -> bool:
    return any(
        isinstance(link, (MemoryError, torch.OutOfMemoryError))
        or (isinstance(link, OSError) and link.errno == errno.ENOMEM)
        or (isinstance(link, RuntimeError) and bool(_SIGNS.search(str(link))))
        for link in (error, error.__cause__)
    )


def free_memory(device: torch.device) -> None:
    """The traceback keeps its frames, so that a debugger still finds the failed step's tensors."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()
    elif device.type == "mps":
        torch.mps.empty_cache()


def explain(recording: Recording, error: BaseException) -> str:
    """Call it before freeing anything, since it may take the allocator's snapshot."""
    is_training = recording.phase == "training"
    had_activations = recording.breakdown.totals().get("activations", 0)
    recording.collect()
    recording.usage.sample(recording.batches)
    lines = [_headline(recording, error)]
    if recording.batch is not None:
        lines.append(f"Batch: {shortlist(shapes_of(recording.batch), 8) or 'no tensors'}")
    elif recording.last_shapes:
        lines.append(f"No batch was running. An earlier one: {shortlist(recording.last_shapes, 8)}")
    lines += usage_lines(recording.usage) + breakdown_lines(recording.breakdown)
    if recording.breakdown.totals().get("activations", 0) > had_activations:
        lines.append("These are the failed batch's, as far as it got. It may need more.")
    advice = _for_one_huge_tensor(recording, error) if had_activations else []
    advice += _for_evaluation(recording) if recording.phase and not is_training else []
    advice += _for_the_host(recording, is_training) + (_for_training(recording) * is_training)
    lines += ["What to try:", *(f"  - {line}" for line in advice)] if advice else []
    if recording.usage.device.type == "cuda":
        lines.append(_snapshot(recording))
    return "\n  ".join(lines)


def _headline(recording: Recording, error: BaseException) -> str:
    trainer, labels = recording.trainer, labels_of(recording.module)
    frames = traceback.walk_tb(error.__traceback__)
    running = (frame.f_locals.get("self") for frame, _ in frames)
    layers = [labels.get(one) for one in running if isinstance(one, torch.nn.Module)]
    layer = next((label for label in reversed(layers) if label not in (None, OUTSIDE)), None)
    return (
        f"Out of memory during {recording.phase or 'set-up'}, at step {trainer.global_step}"
        + (f", in {layer}" if layer else "")
        + (f", on rank {trainer.global_rank}." if trainer.world_size > 1 else ".")
    )


def _for_one_huge_tensor(recording: Recording, error: BaseException) -> list[str]:
    """The other remedies save a part of what is held, which is then beside the point."""
    request = _REQUEST.search(str(error))
    size = float(request[1]) * _UNITS[request[2]] if request else 0
    if size <= sum(recording.breakdown.totals().values()):
        return []
    return [
        f"Check the shapes at the traceback's last line: it asked for {amount(size)} at once, "
        "more than a whole step has held. A broadcast may be larger than meant."
    ]


def _for_training(recording: Recording) -> list[str]:
    """Each remedy with what it would save, the largest first."""
    breakdown, trainer = recording.breakdown, recording.trainer
    totals = breakdown.totals()
    held, state = totals.get("activations", 0), totals.get("optimizer", 0)
    remedies: list[tuple[float, str]] = []
    size = breakdown.batch_size if recording.batch is None else recording.size_of(recording.batch)
    if size and size > 1:
        remedies.append((held, _smaller_batches(recording, size, held)))
    if held and str(trainer.precision).startswith(("32", "64")):
        is_double = str(trainer.precision).startswith("64")
        precision = "32-true" if is_double else _half_precision(recording.usage.device)
        remedies.append((held / 2, f'precision="{precision}": saves up to {amount(held / 2)}.'))
    if layers := [e for e in breakdown.parts.get("activations", {}).items() if e[0] != OUTSIDE]:
        inside, largest = sum(size for _, size in layers), max(layers, key=lambda e: e[1])[0]
        remedy = f"torch.utils.checkpoint around blocks of layers, first the one with {largest}"
        remedies.append((inside / 3, f"{remedy}: saves up to {amount(inside)}, at a cost in time."))
    if state > 0.1 * sum(totals.values()):
        remedy = "An optimizer with less state, such as torch.optim.Adafactor"
        remedies.append((state, f"{remedy}: saves up to {amount(state)}."))
    if (trained := breakdown.trainable_bytes) > 0.1 * sum(totals.values()):
        remedy = "Freezing layers, or sharding them over devices with FSDP"
        saves = f"the trainable weights take {amount(trained)}, and their gradients as much again"
        remedies.append((trained / 2, f"{remedy}: {saves}."))
    return [text for _, text in sorted(remedies, key=lambda remedy: -remedy[0])]


def _smaller_batches(recording: Recording, size: int, held: int) -> str:
    # A divisor keeps the number of samples in an optimizer step exactly.
    divisor = next((d for d in (2, 3, 5) if size % d == 0), 2)
    smaller = -(-size // divisor)
    batches = recording.trainer.accumulate_grad_batches * divisor
    text = f"batch_size={smaller} with accumulate_grad_batches={batches}"
    if not recording.module.automatic_optimization:
        text = f"batch_size={smaller}, stepping the optimizers on every {divisor} batches"
    if held:
        text += f": saves about {amount(held * (1 - smaller / size))}"
        text += f" ({amount(held / size)} of activations a sample)"
    return f"{text}."


def _half_precision(device: torch.device) -> str:
    lacks_bf16 = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] < 8
    return "16-mixed" if lacks_bf16 else "bf16-mixed"


def _for_evaluation(recording: Recording) -> list[str]:
    size = recording.size_of(recording.batch)
    advice = [f"batch_size={-(-size // 2)} for {recording.phase}."] if size and size > 1 else []
    if recording.phase == "prediction":
        return [*advice, "return_predictions=False, with a BasePredictionWriter to save them."]
    return [*advice, "Reduce each batch's outputs at once, rather than keep them for the end."]


def _for_the_host(recording: Recording, is_training: bool) -> list[str]:
    """Causes that no breakdown of a step shows."""
    usage, advice = recording.usage, []
    key = "allocated" if "allocated" in usage.latest else "process"
    # The last sample holds the failed batch, and the first few are warm-up.
    samples = [sample for sample in usage.history[:-1] if sample.batches >= 4]
    if is_training and len(samples) >= 8:
        first, middle, last = (samples[i].sizes[key] for i in (0, len(samples) // 2, -1))
        if first < middle < last and last > 1.2 * first:
            steps = samples[-1].batches - samples[0].batches
            advice.append(
                f"Look for a leak: memory grew by {amount(last - first)} over {steps} batches. "
                "Guard() names what grows."
            )
    if key == "process" and usage.most_workers > 1:
        each = amount(usage.most_worker_bytes / usage.most_workers)
        advice.append(f"num_workers below {usage.most_workers}: saves about {each} a worker.")
    return advice


def _snapshot(recording: Recording) -> str:
    viewer = "https://pytorch.org/memory_viz"
    if not internals.records_allocations():
        return (
            "To see every allocation, call torch.cuda.memory._record_memory_history() before the "
            f"run. A snapshot for {viewer} is then saved when memory runs out."
        )
    trainer = recording.trainer
    name = f"memory_snapshot_{os.getpid()}_rank{trainer.global_rank}.pickle"
    path = os.path.join(trainer.default_root_dir, name)
    try:
        os.makedirs(trainer.default_root_dir, exist_ok=True)
        internals.dump_allocator_snapshot(path)
    except (OSError, RuntimeError) as error:
        return f"The allocator's snapshot could not be saved: {error}"
    return f"The allocator's snapshot is in {path}. Open it at {viewer}."
