"""Fits the devices that a script asks for to this machine, and to a quick check."""

from importlib import import_module
from typing import Any

from lightning.pytorch.accelerators import CUDAAccelerator, MPSAccelerator, XLAAccelerator

from lit_guide.callbacks._support import internals
from lit_guide.callbacks.checks.results.monitors import is_a

# Two ranks show every mistake that more would, and each costs a start of Python.
_MOST_RANKS = 2
_KINDS = {"cuda": CUDAAccelerator, "mps": MPSAccelerator, "tpu": XLAAccelerator}


def fit_to_machine(options: dict[str, Any], namespace: str) -> list[str]:
    """Edits a Trainer's arguments, and returns a line for each change that the user should know."""
    notes = []
    asked = options.get("accelerator", "auto")
    kind = _available_kind(asked)
    is_missing = kind is None
    if kind is None:
        kind = options["accelerator"] = "cpu"
        notes.append(f"Ran on the CPU, as this machine has no {_name(asked)}.")
        # On a CPU, Lightning would take bfloat16, which NumPy refuses where it takes float16.
        if str(options.get("precision")).startswith(("16", "transformer-engine")):
            options["precision"] = "32-true"
    if kind == "cpu":
        options["sync_batchnorm"] = False

    present = _KINDS[kind].auto_device_count() if kind in _KINDS else None
    devices = _listed(options.get("devices", "auto"), present or 1)
    asked_ranks = len(devices) * options.get("num_nodes", 1)
    strategy = options.get("strategy", "auto")
    is_ddp = _is_ddp(strategy)
    # A model that is sharded may not fit on fewer devices.
    keeps_strategy = not (is_ddp or is_missing or strategy == "auto") and kind != "cpu"
    if devices and not keeps_strategy:
        ranks = min(asked_ranks, _MOST_RANKS, present or _MOST_RANKS)
        has_them = kind == "cuda" and len(devices) >= ranks and max(devices) < (present or 0)
        options["devices"] = devices[:ranks] if has_them else ranks
        options["strategy"] = _local_strategy(strategy, kind, asked_ranks)
        if ranks < asked_ranks:
            notes.append(f"Ran on {ranks} of the {asked_ranks} devices that it asks for.")
        if isinstance(strategy, str) and not is_ddp and strategy != options["strategy"] != "ddp":
            notes.append(f"Ran without the strategy {strategy}.")

    # Or it would wait for the other machines of a cluster.
    given = options.get("plugins") or []
    plugins = list(given) if isinstance(given, list | tuple) else [given]
    here = import_module(f"{namespace}.plugins.environments").LightningEnvironment()
    options["plugins"] = [*(p for p in plugins if not is_a(p, "ClusterEnvironment")), here]
    options["num_nodes"] = 1
    return notes


def _name(accelerator: Any) -> str:
    if isinstance(accelerator, str):
        return accelerator
    return type(accelerator).__name__.removesuffix("Accelerator").lower().replace("xla", "tpu")


def _available_kind(accelerator: Any) -> str | None:
    name = _name(accelerator)
    candidates = {"auto": ("tpu", "mps", "cuda"), "gpu": ("mps", "cuda")}.get(name, (name,))
    # Lightning is the judge of names that aren't known here.
    found = (kind for kind in candidates if kind not in _KINDS or _KINDS[kind].is_available())
    return next(found, "cpu" if name == "auto" else None)


def _listed(devices: Any, present: int) -> list[int]:
    """Empty for a value that Lightning will refuse, with its own message."""
    text = str(devices).strip()
    if text in ("auto", "-1"):
        return list(range(present))
    if text.isdecimal():
        return list(range(int(text)))
    numbers = [part.strip() for part in text.strip("[]()").split(",") if part.strip()]
    return [int(n) for n in numbers] if all(n.isdecimal() for n in numbers) else []


def _is_ddp(strategy: Any) -> bool:
    if isinstance(strategy, str):
        return strategy.lower().startswith("ddp")
    return is_a(strategy, "DDPStrategy") and not is_a(strategy, "DeepSpeedStrategy")


def _local_strategy(strategy: Any, kind: str, asked_ranks: int) -> Any:
    """DDP stays even with one rank, since the script may use the process group itself."""
    if is_a(strategy, "SingleDeviceStrategy"):
        return strategy if strategy.root_device.type == kind else "auto"
    if kind in ("mps", "tpu"):
        return "auto"
    if strategy == "auto":
        return "ddp" if asked_ranks > 1 else "auto"
    if not _is_ddp(strategy):
        is_sharded = not isinstance(strategy, str) or strategy.startswith(("fsdp", "deeps", "xla"))
        return "ddp_find_unused_parameters_true" if is_sharded else strategy
    # Spawned ranks would run without the check, and forked ones can hang.
    if isinstance(strategy, str):
        for start in ("_spawn", "_fork", "_notebook"):
            strategy = strategy.lower().replace(start, "")
        return strategy
    internals.make_ddp_local(strategy, on_cpu=kind == "cpu")
    return strategy
