"""Base classes that both of Lightning's import names accept as their own."""

from typing import TYPE_CHECKING

import lightning.pytorch as new
import pytorch_lightning as old

if TYPE_CHECKING:
    Callback = new.Callback
    ModelCheckpoint = new.callbacks.ModelCheckpoint
else:

    class Callback(new.Callback, old.Callback):
        """A callback under either name."""

    class ModelCheckpoint(new.callbacks.ModelCheckpoint, old.callbacks.ModelCheckpoint):
        """A checkpoint callback under either name."""
