"""The speed techniques, each as a change to the job's config, or the reason why it has none."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lit_guide._tuning.facts import Facts

Config = Mapping[str, Any]
_MOST_WORKERS = 32


@dataclass(frozen=True)
class Technique:
    """One thing to try."""

    family: str
    label: str
    # By dotted key, as on the command line.
    changes: Mapping[str, Any]
    # The coarsest number format that it brings in.
    number_format: str = "float32"
    gives_up_determinism: bool = False


# Techniques that are on together. The empty one is the job as it stands.
Setting = tuple[Technique, ...]
# Alternatives, each worth a trial only if the one before it helped; or why there are none.
Offer = Sequence[Technique] | str


def label(setting: Setting) -> str:
    return " + ".join(technique.label for technique in setting) or "the job"


def compiles(setting: Setting) -> bool:
    return any(technique.family == "compile" for technique in setting)


def overlay(setting: Setting) -> dict[str, Any]:
    """The config that, given after the job's, turns the setting on and changes nothing else."""
    root: dict[str, Any] = {}
    for technique in setting:
        for key, value in technique.changes.items():
            *parents, name = key.split(".")
            section = root
            for parent in parents:
                section = section.setdefault(parent, {})
            section[name] = value
    return root


def device_count(config: Config, facts: "Facts") -> int:
    """How many devices of this machine the job itself would use."""
    devices = config["trainer"].get("devices", "auto")
    if isinstance(devices, str) and "," in devices:
        devices = [index for index in devices.split(",") if index.strip()]
    if isinstance(devices, list):
        return len(devices)
    return max(1, facts.gpus if str(devices) in ("auto", "-1") else int(devices))


def _workers(config: Config, facts: "Facts") -> Offer:
    section = _section_with(config, "num_workers")
    if section is None:
        return "the data takes no num_workers argument; add one, and pass it on"
    if facts.has_unshared_stream:
        return "each worker might repeat the whole stream"
    # Twice the cores, because workers that wait for a disk or a network need no core meanwhile.
    most = min(_MOST_WORKERS, max(2, 2 * facts.cores // device_count(config, facts)))
    counts = [count for count in (2, 4, 8, 16, 32) if facts.workers < count <= most]
    return [_with_workers(section, count) for count in counts] or "there are as many as can help"


def _no_workers(config: Config, facts: "Facts") -> Sequence[Technique]:
    section = _section_with(config, "num_workers")
    applies = section and facts.workers and not facts.has_unshared_stream
    return [_with_workers(section, 0)] if section and applies else []


def _with_workers(section: str, count: int) -> Technique:
    changes = {f"{section}.init_args.num_workers": count}
    return Technique("workers", f"{count or 'no'} workers", changes)


def _precision(config: Config, facts: "Facts") -> Offer:
    if facts.has_precision_plugin or "Precision" in str(config["trainer"].get("plugins")):
        return "the job has its own precision plugin"
    if facts.precision in ("bf16-mixed", "16-mixed"):
        return [Technique("precision", "32-true", {"trainer.precision": "32-true"})]
    if facts.precision != "32-true":
        return f"the job asks for {facts.precision}"
    if facts.wants_full_precision:
        return "half precision would cap how close a regression can come"
    is_bf16 = facts.device != "mps" and facts.has_fast_bf16
    name, number_format = ("bf16-mixed", "bfloat16") if is_bf16 else ("16-mixed", "float16")
    return [Technique("precision", name, {"trainer.precision": name}, number_format)]


def _channels_last(config: Config, facts: "Facts") -> Offer:
    now = _arguments(config, "model").get("channels_last")
    if not isinstance(now, bool):
        return _lacks("channels_last", facts)
    if not facts.has_image_weights:
        return "the model has no 2-D convolutions"
    name = "no channels_last" if now else "channels_last"
    return [Technique("channels_last", name, {"model.init_args.channels_last": not now})]


def _fused(config: Config, facts: "Facts") -> Offer:
    if facts.is_fused:
        return "it is on already"
    arguments = _arguments(config, "model")
    changes: dict[str, Any] = {}
    if facts.builds_default_optimizer and "optimizer" in arguments:
        changes["model.init_args.optimizer.class_path"] = "torch.optim.AdamW"
        changes["model.init_args.optimizer.init_args.fused"] = True
    for key, settings in _fusable(arguments, "model.init_args"):
        changes[f"{key}.fused"] = True
        if settings.get("foreach"):
            changes[f"{key}.foreach"] = False
    if changes:
        return [Technique("fused", "fused optimizer", changes)]
    if facts.builds_default_optimizer:
        return _lacks("optimizer", facts)
    if isinstance(arguments.get("optimizer"), Mapping):
        return f"{facts.optimizer} has no fused form"
    return f"the module builds its {facts.optimizer} in code; try fused=True there"


def _fusable(arguments: Config, key: str) -> Iterator[tuple[str, Config]]:
    """The module's own arguments, and those of each optimizer among them, that have `fused`."""
    if arguments.get("fused", True) in (None, False):
        yield key, arguments
    for name, entry in arguments.items():
        settings = entry.get("init_args", {}) if isinstance(entry, Mapping) else {}
        if "lr" in settings and settings.get("fused", True) in (None, False):
            yield f"{key}.{name}.init_args", settings


def _tf32(config: Config, facts: "Facts") -> Offer:
    # Both came with Ampere.
    if not facts.has_fast_bf16:
        return "this GPU has no TF32"
    if facts.matmul_precision != "highest":
        return "it is on already"
    if "matmul_precision" not in _arguments(config, "model"):
        return _lacks("matmul_precision", facts)
    return [Technique("tf32", "TF32", {"model.init_args.matmul_precision": "high"}, "float16")]


def _pin_memory(config: Config, facts: "Facts") -> Offer:
    section = _section_with(config, "pin_memory")
    if section is None:
        return "it is on already" if facts.is_pinned else "the data takes no pin_memory argument"
    name = "no pinned memory" if facts.is_pinned else "pinned memory"
    return [Technique("pin_memory", name, {f"{section}.init_args.pin_memory": not facts.is_pinned})]


def _cudnn_benchmark(config: Config, facts: "Facts") -> Offer:
    if facts.cudnn_benchmark:
        return "it is on already"
    if not facts.has_image_weights:
        return "the model has no 2-D convolutions"
    changes = {"trainer.deterministic": False, "trainer.benchmark": True}
    return [Technique("cudnn_benchmark", "cudnn.benchmark", changes, gives_up_determinism=True)]


def _compile(config: Config, facts: "Facts") -> Offer:
    now = _arguments(config, "model").get("compile")
    if now is False:
        return [Technique("compile", "compile", {"model.init_args.compile": True})]
    return "it is on already" if now else _lacks("compile", facts)


def _arguments(config: Config, section: str) -> Config:
    return (config.get(section) or {}).get("init_args") or {}


def _section_with(config: Config, argument: str) -> str | None:
    """Without a data module, the module makes the loaders."""
    section = "data" if config.get("data") else "model"
    return section if argument in _arguments(config, section) else None


def _lacks(argument: str, facts: "Facts") -> str:
    if facts.is_guide_module:
        return f"the module takes no {argument} argument; pass **options on to GuideModule"
    return f"the module isn't a GuideModule, and takes no {argument} argument"


_Maker = Callable[[Config, "Facts"], Offer]
_ON_CUDA: dict[str, _Maker] = {
    "tf32": _tf32,
    "pin_memory": _pin_memory,
    "cudnn_benchmark": _cudnn_benchmark,
}
# In the order of their trials: the largest likely gain first, and the dearest trial last.
_MAKERS: dict[str, _Maker] = {
    "workers": _workers,
    "precision": _precision,
    "channels_last": _channels_last,
    "fused": _fused,
    **_ON_CUDA,
    "compile": _compile,
}
FAMILIES = tuple(_MAKERS)


def offers(config: Config, facts: "Facts", families: Sequence[str]) -> list[tuple[str, Offer]]:
    """What there is to try, by family."""
    found: list[tuple[str, Offer]] = []
    for family in (family for family in FAMILIES if family in families):
        lacks_cuda = family in _ON_CUDA and facts.device != "cuda"
        found.append((family, "it needs CUDA" if lacks_cuda else _MAKERS[family](config, facts)))
        if family == "workers" and (fewer := _no_workers(config, facts)):
            found.append((family, fewer))
    return found
