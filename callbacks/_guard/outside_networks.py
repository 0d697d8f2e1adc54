"""Names networks that run during a Trainer call without being part of the LightningModule."""

from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from lit_guide.callbacks._guard.attributes import helpers_of
from lit_guide.callbacks._guard.hidden_layers import hidden_layers
from lit_guide.callbacks._guard.run import Run


class OutsideNetworks:
    """Learns of them from their calls, so a copy in a global or a local variable counts too."""

    def __init__(self, run: Run) -> None:
        self._run = run
        # By identity, because a Metric's hash changes with its state.
        self._paths = WeakIdKeyDictionary()

    def includes(self, called: nn.Module) -> bool:
        """Whether a module that is about to run is such a network, or a layer of one."""
        if called._modules and called not in self._paths and self._run.path(called) is None:
            self._learn(called)
        return called in self._paths and self._run.path(called) is None

    def path(self, layer: nn.Module) -> str | None:
        return self._paths.get(layer)

    def _learn(self, network: nn.Module) -> None:
        run = self._run
        outside = [(name, p) for name, p in network.named_modules() if run.path(p) is None]
        # A slice of a Sequential has only the model's weights. On the meta device none computes.
        weights = (weight for _, part in outside for weight in part._parameters.values())
        if any(type(weight) is nn.Parameter and not weight.is_meta for weight in weights):
            held = hidden_layers(run.module, helpers_of(run.trainer))
            home = held.get(network, type(network).__name__)
            for name, part in outside:
                self._paths[part] = f"{home}.{name}".rstrip(".")
