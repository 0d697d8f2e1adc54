"""`lit-guide demo`: a small CNN on scikit-learn's handwritten digits.

The data is the UCI "Optical Recognition of Handwritten Digits" set, by E. Alpaydin and C. Kaynak.
"""

import warnings
from collections.abc import Sequence
from importlib.resources import files
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset, TensorDataset
from typing_extensions import override

from lit_guide._command import messages
from lit_guide.callbacks import MemoryReport
from lit_guide.cli import GuideCLI, _run_command
from lit_guide.data import GuideDataModule

_TEST_SAMPLES = 360


class Digits(GuideDataModule):
    """1,797 digits of 8 by 8 pixels, of which a fixed fifth is kept for the test."""

    @override
    def load(self, split: str) -> Dataset | None:
        from sklearn.datasets import load_digits

        if split == "val":
            return None
        digits = load_digits()
        images = torch.tensor(digits.images, dtype=torch.float32).unsqueeze(1) / 16
        order = torch.randperm(len(images), generator=torch.Generator().manual_seed(0))
        chosen = order[_TEST_SAMPLES:] if split == "train" else order[:_TEST_SAMPLES]
        return TensorDataset(images[chosen], torch.tensor(digits.target)[chosen])


class DigitNet(nn.Module):
    """Two convolutions and a linear layer.

    Args:
        channels: The width of the first convolution.
        dropout: The share of features dropped before the last layer.
    """

    def __init__(self, channels: int = 32, dropout: float = 0.3) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(1, channels, 3, padding=1)
        self.norm1 = nn.BatchNorm2d(channels)
        self.conv2 = nn.Conv2d(channels, 2 * channels, 3, padding=1)
        self.norm2 = nn.BatchNorm2d(2 * channels)
        self.drop = nn.Dropout(dropout)
        self.head = nn.Linear(2 * channels * 4 * 4, 10)

    @override
    def forward(self, images: Tensor) -> Tensor:
        features = self.norm1(self.conv1(images)).relu()
        features = nn.functional.max_pool2d(self.norm2(self.conv2(features)).relu(), 2)
        return self.head(self.drop(features.flatten(1)))


class _DemoCLI(GuideCLI):
    def after_fit(self) -> None:
        trainer: Any = self.trainer
        trainer.callbacks = [c for c in trainer.callbacks if not isinstance(c, MemoryReport)]
        best = trainer.checkpoint_callback
        path = getattr(best, "best_model_path", None) or None
        (scores,) = trainer.test(self.model, self.datamodule, ckpt_path=path, verbose=False)
        if trainer.is_global_zero:
            print(f"test_accuracy {scores['test_accuracy']:.4f}")


def run_demo(overrides: Sequence[str]) -> None:
    """Trains from the bundled config, with any overrides, and tests the best checkpoint."""
    if find_spec("sklearn") is None:
        messages.fail(
            "The demo needs scikit-learn for its digits. Run: pip install scikit-learn", status=2
        )
    config = str(files("lit_guide") / "demo.yaml")
    with warnings.catch_warnings():
        # The digits sit in memory, where workers would only slow things down.
        warnings.filterwarnings("ignore", ".*does not have many workers")
        _run_command(["fit", "--config", config, *overrides], _DemoCLI)
