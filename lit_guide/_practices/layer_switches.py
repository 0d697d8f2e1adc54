"""Which layers a run has frozen, thawed or switched in mode. No state dict holds that."""

from lightning.pytorch import Trainer

from lit_guide.callbacks._support import internals

Switches = dict[str, dict[str, bool]]


def read(trainer: Trainer) -> Switches:
    module = trainer.lightning_module
    modes = {name: part.training for name, part in module.named_modules()}
    return {
        "requires_grad": {name: p.requires_grad for name, p in module.named_parameters()},
        # Lightning's fine-tuning callbacks turn this off to freeze BatchNorm.
        "track_running_stats": {
            name: bool(part.track_running_stats)
            for name, part in module.named_modules()
            if hasattr(part, "track_running_stats")
        },
        "training": dict(internals.modes_before_validation(trainer)) or modes,
    }


def changed_since(start: Switches, trainer: Trainer) -> Switches:
    """Only the run's own changes, so that a resumed run may start with other layers frozen."""
    return {
        kind: {name: on for name, on in now.items() if start.get(kind, {}).get(name, on) != on}
        for kind, now in read(trainer).items()
    }


def apply(switches: Switches, trainer: Trainer) -> None:
    module = trainer.lightning_module
    owners = dict(module.named_modules()) | dict(module.named_parameters())
    for kind, values in switches.items():
        for name in values.keys() & owners.keys():
            setattr(owners[name], kind, values[name])
