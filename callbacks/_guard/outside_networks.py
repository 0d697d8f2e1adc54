"""Names networks that run during a Trainer call without being part of the LightningModule."""

from weakref import WeakKeyDictionary

from torch import nn

from lit_guide.callbacks._guard.attributes import helpers_of
from lit_guide.callbacks._guard.hidden_layers import hidden_layers
from lit_guide.callbacks._guard.run import Run


class OutsideNetworks:
    """Learns of them from their calls, so a copy in a global or a local variable counts too."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._paths: WeakKeyDictionary[nn.Module, str] = WeakKeyDictionary()

    def see_call(self, module: nn.Module) -> None:
        run = self._run
        if not module._modules or self.path(module) is not None:
            return
        outside = [(name, p) for name, p in module.named_modules() if run.path(p) is None]
        # A slice of a Sequential is a new module too, but its weights are the model's.
        if any(part._parameters for _, part in outside):
            held = hidden_layers(run.module, helpers_of(run.trainer))
            home = held.get(module, type(module).__name__)
            self._paths.update({part: f"{home}.{name}".rstrip(".") for name, part in outside})

    def path(self, module: nn.Module) -> str | None:
        """A name for a layer of the LightningModule, or of an outside network that has run."""
        return self._run.path(module) or self._paths.get(module)
