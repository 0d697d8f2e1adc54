"""Base classes that both of Lightning's import names accept, and a test of class for both."""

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


def is_a(value: object, *class_names: str) -> bool:
    """`isinstance` by name, because each of Lightning's namespaces has its own classes."""
    return any(base.__name__ in class_names for base in type(value).__mro__)
