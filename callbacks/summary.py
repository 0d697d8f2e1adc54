"""A table of the model's layers, with the shapes of a real batch."""

from contextlib import ExitStack
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from typing_extensions import override

from lit_guide.callbacks._support import module_hooks
from lit_guide.callbacks._support.layer_table import LayerTable
from lit_guide.callbacks._support.namespaces import Callback
from lit_guide.callbacks._support.output import say


class Summary(Callback):
    """Prints torchinfo's table of layers, output shapes and parameters at the start of `fit`.

    It watches the first batch of the sanity check, or else of training, and runs no forward pass
    of its own. Nothing is sent to the logger.
    """

    def __init__(self) -> None:
        self._due = False
        self._watching: tuple[LayerTable, ExitStack] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_watching": None}

    @override
    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._due = True

    @override
    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, *args: Any, **kwargs: Any
    ) -> None:
        if self._due and trainer.sanity_checking:
            # Compiled code hides its layers, and the sanity check loses nothing by running eagerly.
            self._watch(pl_module, eagerly=True)

    @override
    def on_validation_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, *args: Any, **kwargs: Any
    ) -> None:
        table = self._stop_watching()
        if table is not None and table.saw_calls:
            self._print(trainer, table)

    @override
    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if self._due:
            self._watch(pl_module, eagerly=False)

    @override
    def on_before_backward(
        self, trainer: Trainer, pl_module: LightningModule, loss: torch.Tensor
    ) -> None:
        # Before activation checkpointing calls the layers a second time.
        if (table := self._stop_watching()) is not None:
            self._print(trainer, table)

    @override
    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if (table := self._stop_watching()) is not None:
            self._print(trainer, table)

    @override
    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self._stop_watching()

    @override
    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._stop_watching()

    def _watch(self, pl_module: LightningModule, eagerly: bool) -> None:
        self._stop_watching()
        try:
            table = LayerTable(pl_module)
        except Exception as error:
            self._due = False
            say(pl_module.trainer, _unavailable(error))
            return
        hooks = module_hooks.ModuleHooks(table.before, table.after)
        hooks.switch_on()
        cleanup = ExitStack()
        cleanup.callback(hooks.remove)
        if eagerly:
            cleanup.enter_context(module_hooks.eagerly())
        self._watching = (table, cleanup)

    def _stop_watching(self) -> LayerTable | None:
        if self._watching is None:
            return None
        (table, cleanup), self._watching = self._watching, None
        cleanup.close()
        return table

    def _print(self, trainer: Trainer, table: LayerTable) -> None:
        self._due = False
        try:
            text = table.render()
        except Exception as error:
            text = _unavailable(error)
        say(trainer, text)


def _unavailable(error: Exception) -> str:
    return f"There is no model summary: torchinfo can't describe this model ({error!r})."
