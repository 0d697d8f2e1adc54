"""torchinfo's table, filled in from a step that the run takes anyway."""

from contextlib import suppress
from typing import Any

from torch import nn
from torchinfo import ColumnSettings, ModelStatistics, RowSettings, torchinfo
from torchinfo.formatting import FormattingOptions
from torchinfo.layer_info import LayerInfo

_MOST_ROWS = 40
_DEEPEST = 4


class LayerTable:
    """Feeds module calls to torchinfo's own hooks.

    `torchinfo.summary` would run a forward pass of its own, which needs inputs that only the
    user's step knows how to build, resets modes and can move a model's state.
    """

    def __init__(self, root: nn.Module) -> None:
        self._root = root
        self._rows: list[LayerInfo] = []
        self._infos: dict[int, LayerInfo] = {}
        self._openers: dict[int, Any] = {}
        self._close = torchinfo.construct_hook(self._infos, None)
        self._describe(type(root).__name__, root, None, set())
        self._openers.pop(id(root))(root, None)

    @property
    def saw_calls(self) -> bool:
        return len(self._rows) > 1

    def before(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        if id(module) in self._openers:
            # A layer that torchinfo can't describe must not stop training; its row stays blank.
            with suppress(Exception):
                self._openers[id(module)](module, args)

    def after(self, module: nn.Module, args: tuple[Any, ...], kwargs: Any, output: Any) -> None:
        if id(module) in self._openers:
            with suppress(Exception):
                self._close(module, (), _main_output(output))
            if "_orig_mod" in module._modules and self._rows[-1].module is module:
                self._list_unseen_layers(module)

    def render(self) -> str:
        columns = [ColumnSettings.NUM_PARAMS]
        if self.saw_calls:
            columns.insert(0, ColumnSettings.OUTPUT_SIZE)
        else:
            self._list_unseen_layers(self._root)
        rows = self._rows
        rows[0].calculate_num_params()
        torchinfo.add_missing_container_layers(rows)
        torchinfo.set_children_layers(rows)
        depths = range(_DEEPEST, 0, -1)
        depth = next((d for d in depths if sum(r.depth <= d for r in rows) <= _MOST_ROWS), 1)
        formatting = FormattingOptions(depth, 0, tuple(columns), 22, {RowSettings.VAR_NAMES})
        statistics = ModelStatistics(rows, [], 0, formatting)
        # torchinfo counts a tied weight once for each layer that has it.
        weights = [weight for weight in self._root.parameters() if not nn.parameter.is_lazy(weight)]
        statistics.total_params = sum(weight.numel() for weight in weights)
        statistics.trainable_params = sum(w.numel() for w in weights if w.requires_grad)
        return repr(statistics)

    def _list_unseen_layers(self, part: nn.Module) -> None:
        """Compiled code hides its calls, so its layers get rows without shapes."""
        for layer in list(part.modules())[1:]:
            self.before(layer, ())

    def _describe(
        self, name: str, module: nn.Module, parent: LayerInfo | None, called: set[int]
    ) -> None:
        if id(module) in self._infos:
            return
        depth = 0 if parent is None else parent.depth + 1
        info = self._infos[id(module)] = LayerInfo(name, module, depth, parent)
        self._openers[id(module)] = torchinfo.construct_pre_hook(
            self._infos, self._rows, called, name, depth, parent
        )
        for child_name, child in module.named_children():
            self._describe(child_name, child, info, called)


def _main_output(output: Any) -> Any:
    """The first tensor of a mapping, where torchinfo would take the last (often a cache)."""
    if isinstance(output, dict):
        return next((value for value in output.values() if getattr(value, "ndim", 0)), None)
    return output
