"""The four jobs of speed.py, as objects for a plain loop and as configs for lit-guide."""

import sys
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch
from guard_cost import cnn, mlp, transformer
from torch import Tensor, nn
from torch.utils.data import Dataset, TensorDataset

CLASSES = 10
# A tenth as many samples again are for validation.
VALIDATION_SHARE = 0.1


@dataclass(frozen=True)
class Workload:
    """A job, and the techniques that pay on it when they are tried by hand on a CPU with bf16."""

    name: str
    network: Callable[[], nn.Module]
    samples: Callable[[int, int], tuple[Tensor, Tensor]]
    batch_size: int
    steps_per_epoch: int
    epochs: int
    by_hand: set[str]
    is_loader_bound: bool = False
    # Loader workers would fetch ahead while other jobs take their steps.
    turns_by_epoch: bool = False

    def config(self, samples: int = 1, epochs: int = 1) -> dict[str, Any]:
        """Every default is on. The arguments multiply the job's size."""

        def named(path: str, **arguments: Any) -> dict[str, Any]:
            return {"class_path": path, "init_args": arguments}

        splits = {
            split: named(f"{__name__}.dataset", name=self.name, split=split, scale=samples)
            for split in ("train", "val")
        }
        length = self.epochs * epochs
        return {
            "seed_everything": 0,
            "model": named(
                "lit_guide.ClassificationModule",
                model=named(f"{__name__}.network", name=self.name),
                num_classes=CLASSES,
                scheduler=named("torch.optim.lr_scheduler.CosineAnnealingLR", T_max=length),
                scheduler_interval="epoch",
            ),
            "data": named("lit_guide.GuideDataModule", batch_size=self.batch_size, **splits),
            "trainer": {"accelerator": "cpu", "devices": 1, "max_epochs": length},
        }


def network(name: str) -> nn.Module:
    return WORKLOADS[name].network()


def dataset(name: str, split: str, scale: int = 1) -> Dataset:
    workload = WORKLOADS[name]
    size = scale * workload.steps_per_epoch * workload.batch_size
    if split == "val":
        inputs, labels = workload.samples(int(VALIDATION_SHARE * size), 1)
    else:
        inputs, labels = workload.samples(size, 0)
    if workload.is_loader_bound:
        return CompressedImages(inputs, labels, augments=split == "train")
    return TensorDataset(inputs, labels)


def clusters(size: int, seed: int) -> tuple[Tensor, Tensor]:
    centres = 0.5 * torch.randn(CLASSES, 32, generator=torch.Generator().manual_seed(2))
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(CLASSES, (size,), generator=generator)
    return centres[labels] + torch.randn(size, 32, generator=generator), labels


def topics(size: int, seed: int) -> tuple[Tensor, Tensor]:
    """Random tokens, of which a tenth are among the three that belong to the label."""
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(CLASSES, (size,), generator=generator)
    telling = 3 * labels[:, None] + torch.randint(3, (size, 32), generator=generator)
    others = torch.randint(1000, (size, 32), generator=generator)
    return torch.where(torch.rand(size, 32, generator=generator) < 0.1, telling, others), labels


def fashion(size: int, seed: int) -> tuple[Tensor, Tensor]:
    """The first images of Fashion-MNIST's training part, or with seed 1 of its test part."""
    images, labels = _fashion_files("t10k" if seed else "train")
    return images[:size].unsqueeze(1) / 255, labels[:size].long()


@cache
def _fashion_files(part: str) -> list[Tensor]:
    sys.path.append(str(Path(__file__).resolve().parent.parent / "examples"))
    from fashion_mnist import find, read_idx

    names = (f"{part}-images-idx3-ubyte", f"{part}-labels-idx1-ubyte")
    return [read_idx(find("/usr/share/datasets/fashion-mnist", name)) for name in names]


class CompressedImages(Dataset):
    """Unpacks each image, enlarges it, turns it a little and shrinks it, as for photographs."""

    def __init__(self, images: Tensor, labels: Tensor, augments: bool) -> None:
        self.packed = [zlib.compress(image.numpy().tobytes()) for image in images]
        self.labels, self.augments = labels, augments

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        raw = bytearray(zlib.decompress(self.packed[index]))
        image = torch.frombuffer(raw, dtype=torch.float32).view(1, 1, 28, 28)
        image = nn.functional.interpolate(image, size=84, mode="bicubic")
        warp = torch.eye(2, 3) + (0.05 * torch.randn(2, 3) if self.augments else 0)
        grid = nn.functional.affine_grid(warp[None], list(image.shape), align_corners=False)
        image = nn.functional.grid_sample(image, grid, align_corners=False)
        return nn.functional.avg_pool2d(image, 3)[0], self.labels[index]


def pixel_mlp() -> nn.Module:
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 64), nn.ReLU(), nn.Linear(64, CLASSES))


WORKLOADS = {
    workload.name: workload
    for workload in [
        Workload("mlp", mlp, clusters, 32, 200, 4, {"fused"}),
        Workload("cnn", cnn, fashion, 64, 80, 3, {"bf16", "channels_last", "fused"}),
        Workload("transformer", transformer, topics, 48, 80, 3, {"bf16", "fused"}),
        Workload(
            "loader",
            pixel_mlp,
            fashion,
            64,
            30,
            6,
            {"workers", "fused"},
            is_loader_bound=True,
            turns_by_epoch=True,
        ),
    ]
}
