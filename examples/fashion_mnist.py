"""Trains a small CNN on Fashion-MNIST, and tests the checkpoint that validated best.

    python examples/fashion_mnist.py [--data FOLDER]

The settings are in fashion_mnist.yaml. The data is by Zalando, under the MIT licence.
"""

import argparse
import gzip
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import TensorDataset

from lit_guide import GuideCLI, GuideDataModule


class FashionNet(nn.Sequential):
    """Four convolutions and a linear layer."""

    def __init__(self, width: int = 32, dropout: float = 0.3):
        super().__init__(
            block(1, width, pool=True),
            block(width, 2 * width, pool=False),
            block(2 * width, 2 * width, pool=True),
            block(2 * width, 4 * width, pool=True),
            nn.Flatten(),
            nn.Dropout(dropout),
            nn.Linear(4 * width * 3 * 3, 10),
        )


def block(inputs, outputs, pool):
    # Pooling first leaves the norm and the activation a quarter of the work.
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, padding=1, bias=False),
        nn.MaxPool2d(2) if pool else nn.Identity(),
        nn.BatchNorm2d(outputs),
        nn.ReLU(),
    )


class FashionMNIST(GuideDataModule):
    """Reads the four idx files, gzipped or not. Validation is split off the training images."""

    def __init__(self, folder: str = "/usr/share/datasets/fashion-mnist", **options):
        super().__init__(**options)
        self.files = {
            split: (
                find(folder, f"{name}-images-idx3-ubyte"),
                find(folder, f"{name}-labels-idx1-ubyte"),
            )
            for split, name in [("train", "train"), ("test", "t10k")]
        }

    def load(self, split):
        if split not in self.files:
            return None
        images, labels = map(read_idx, self.files[split])
        return TensorDataset(images.unsqueeze(1) / 255, labels.long())


def find(folder, name):
    for path in (Path(folder, name), Path(folder, f"{name}.gz")):
        if path.is_file():
            return path
    raise FileNotFoundError(
        f"{folder} has no {name} or {name}.gz. Run `apt install dataset-fashion-mnist`, or name a "
        "folder with the files from https://github.com/zalandoresearch/fashion-mnist."
    )


def read_idx(path):
    """The fourth byte counts the dimensions. Their sizes follow, and then the values."""
    raw = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    shape = np.frombuffer(raw, ">u4", count=raw[3], offset=4)
    return torch.tensor(np.frombuffer(raw, np.uint8, offset=4 + shape.nbytes).reshape(shape))


def random_flip(image):
    # The data module seeds each sample, so a plain random call repeats from run to run.
    return image.flip(-1) if torch.rand(()) < 0.5 else image


def main(args=None):
    parser = argparse.ArgumentParser(
        description="Train and test on Fashion-MNIST.",
        epilog="Other options go to lit-guide, such as --trainer.max_epochs 1.",
    )
    parser.add_argument("--data", metavar="FOLDER", help="the idx files; default: Debian's")
    options, overrides = parser.parse_known_args(args)
    job = ["--config", str(Path(__file__).with_suffix(".yaml")), *overrides]
    if options.data:
        job += ["--data.folder", options.data]
    GuideCLI(args=["fit", *job])
    GuideCLI(args=["test", *job, "--ckpt_path", "best"])


if __name__ == "__main__":
    main()
