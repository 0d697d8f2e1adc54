"""Callbacks for any LightningModule, under `lightning.pytorch` or `pytorch_lightning`."""

from lit_guide.callbacks.checkpoint import Checkpoint
from lit_guide.callbacks.epoch_report import EpochReport
from lit_guide.callbacks.eval_mode_assertion import EvalModeAssertion
from lit_guide.callbacks.finding import Finding, GuardError
from lit_guide.callbacks.guard import Guard
from lit_guide.callbacks.memory_report import MemoryReport
from lit_guide.callbacks.summary import Summary

__all__ = [
    "Checkpoint",
    "EpochReport",
    "EvalModeAssertion",
    "Finding",
    "Guard",
    "GuardError",
    "MemoryReport",
    "Summary",
]
