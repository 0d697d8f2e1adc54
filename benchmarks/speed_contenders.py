"""The ways to train a workload that speed.py compares. Each takes turns with the others."""

import os
import time
from collections.abc import Callable, Collection, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
import torch
from speed_workloads import CLASSES, Workload, dataset
from torch import Tensor, nn
from torch.utils.data import DataLoader
from torchmetrics import Accuracy
from turns import Turns

from lit_guide import GuideCLI

LOOP, DEFAULTS, OURS = "guide's loop", "our defaults", "our tuned config"
UNTUNED = (LOOP, "control", "bare Lightning", "plain Lightning", DEFAULTS)
TUNED = ("tuned by hand", "bare Lightning, tuned", OURS)


def contenders(
    workload: Workload, tuned_args: list[str], compiles: bool
) -> dict[str, Callable[[Turns], object]]:
    """`tuned_args` names the job's config, and then its overlay."""
    by_hand = workload.by_hand | ({"compile"} if compiles else set())
    jobs = [
        partial(guides_loop, workload),
        partial(guides_loop, workload),
        partial(bare_lightning, workload),
        partial(plain_lightning, workload),
        partial(fit_in_turns, workload, tuned_args[:1]),
        partial(guides_loop, workload, techniques=by_hand),
        partial(bare_lightning, workload, techniques=by_hand),
        partial(fit_in_turns, workload, tuned_args),
    ]
    return dict(zip((*UNTUNED, *TUNED), jobs, strict=True))


class Timer(pl.Callback):
    """Takes turns by step, or else by epoch, between which workers have nothing to fetch ahead."""

    def __init__(self, workload: Workload, turns: Turns) -> None:
        self.turns, self.by_epoch = turns, workload.turns_by_epoch

    def on_train_epoch_start(self, trainer: pl.Trainer, *_: object) -> None:
        self.turns.start_step(trainer.current_epoch)

    def on_train_batch_start(self, trainer: pl.Trainer, *_: object) -> None:
        if not self.by_epoch:
            self.turns.start_step(trainer.current_epoch)

    def on_train_end(self, *_: object) -> None:
        # What follows happens once, so it goes with the set-up.
        self.turns.start_step(0)


def loaders(workload: Workload, techniques: Collection[str] = ()) -> tuple[DataLoader, DataLoader]:
    workers = len(os.sched_getaffinity(0)) if "workers" in techniques else 0
    shared = {"num_workers": workers, "persistent_workers": workers > 0}
    train, val = (dataset(workload.name, split) for split in ("train", "val"))
    return (
        DataLoader(train, workload.batch_size, shuffle=True, **shared),
        DataLoader(val, workload.batch_size, **shared),
    )


def layout_for(techniques: Collection[str]) -> torch.memory_format:
    return torch.channels_last if "channels_last" in techniques else torch.preserve_format


def uses_bf16(techniques: Collection[str]) -> bool:
    flags = Path("/proc/cpuinfo").read_text().split()
    return "bf16" in techniques and ("avx512_bf16" in flags or "amx_bf16" in flags)


def guides_loop(workload: Workload, turns: Turns, techniques: Collection[str] = ()) -> None:
    """The guide's template: clipping, a schedule, validation, the best checkpoint, and a line."""
    torch.manual_seed(0)
    layout = layout_for(techniques)
    network = workload.network().to(memory_format=layout)
    train, val = loaders(workload, techniques)
    optimizer = torch.optim.AdamW(network.parameters(), fused="fused" in techniques or None)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, workload.epochs)
    in_bf16 = uses_bf16(techniques)

    def score(inputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        with torch.autocast("cpu", enabled=in_bf16):
            scores = network(inputs.to(memory_format=layout))
            return nn.functional.cross_entropy(scores, labels), scores

    score = torch.compile(score) if "compile" in techniques else score
    best = float("inf")
    for epoch in range(workload.epochs):
        turns.start_step(epoch)
        start, train_loss, val_loss, correct = time.perf_counter(), 0.0, 0.0, 0
        network.train()
        for inputs, labels in train:
            if not workload.turns_by_epoch:
                turns.start_step(epoch)
            optimizer.zero_grad(set_to_none=True)
            loss, _ = score(inputs, labels)
            loss.backward()
            nn.utils.clip_grad_norm_(network.parameters(), 1.0)
            optimizer.step()
            train_loss += loss.item() / len(train)
        network.eval()
        with torch.no_grad():
            for inputs, labels in val:
                loss, scores = score(inputs, labels)
                val_loss += loss.item() / len(val)
                correct += (scores.argmax(1) == labels).sum().item()
        scheduler.step()
        if val_loss < best:
            best = val_loss
            state = {"model": network.state_dict(), "optimizer": optimizer.state_dict()}
            torch.save({"epoch": epoch, "val_loss": val_loss, **state}, "best.pt")
        print(epoch, train_loss, val_loss, correct / len(val.dataset), time.perf_counter() - start)
    turns.start_step(0)


class DocumentedModule(pl.LightningModule):
    """As Lightning's and torchmetrics' documentation teach it."""

    def __init__(self, workload: Workload) -> None:
        super().__init__()
        self.network, self.epochs = workload.network(), workload.epochs
        self.train_accuracy = Accuracy("multiclass", num_classes=CLASSES)
        self.val_accuracy = Accuracy("multiclass", num_classes=CLASSES)

    def training_step(self, batch: list[Tensor]) -> Tensor:
        return self.scored(batch, "train", self.train_accuracy)

    def validation_step(self, batch: list[Tensor]) -> None:
        self.scored(batch, "val", self.val_accuracy)

    def scored(self, batch: list[Tensor], stage: str, accuracy: Any) -> Tensor:
        scores = self.network(batch[0])
        loss = nn.functional.cross_entropy(scores, batch[1])
        accuracy(scores, batch[1])
        self.log(f"{stage}_loss", loss, prog_bar=True)
        self.log(f"{stage}_accuracy", accuracy)
        return loss

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.AdamW(self.parameters())
        return [optimizer], [torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.epochs)]


def plain_lightning(workload: Workload, turns: Turns) -> None:
    pl.seed_everything(0)
    trainer = pl.Trainer(
        max_epochs=workload.epochs,
        accelerator="cpu",
        gradient_clip_val=1.0,
        callbacks=[Timer(workload, turns), pl.callbacks.ModelCheckpoint(monitor="val_loss")],
    )
    trainer.fit(DocumentedModule(workload), *loaders(workload))


class BareModule(pl.LightningModule):
    """Has the given techniques, and no metric, log or schedule."""

    def __init__(self, workload: Workload, techniques: Collection[str]) -> None:
        super().__init__()
        self.layout, self.is_fused = layout_for(techniques), "fused" in techniques
        self.network = workload.network().to(memory_format=self.layout)

    def training_step(self, batch: list[Tensor]) -> Tensor:
        scores = self.network(batch[0].to(memory_format=self.layout))
        return nn.functional.cross_entropy(scores, batch[1])

    def validation_step(self, batch: list[Tensor]) -> None:
        self.training_step(batch)

    def configure_optimizers(self) -> Any:
        return torch.optim.AdamW(self.parameters(), fused=self.is_fused or None)

    def configure_gradient_clipping(self, *_: Any, **__: Any) -> None:
        # Lightning's own refuses a fused optimizer in mixed precision.
        nn.utils.clip_grad_norm_(self.parameters(), 1.0)


def bare_lightning(workload: Workload, turns: Turns, techniques: Collection[str] = ()) -> None:
    """The least that any job with these techniques on Lightning's Trainer can cost."""
    pl.seed_everything(0)
    module = BareModule(workload, techniques)
    module.network = torch.compile(module.network) if "compile" in techniques else module.network
    trainer = pl.Trainer(
        max_epochs=workload.epochs,
        accelerator="cpu",
        precision="bf16-mixed" if uses_bf16(techniques) else "32-true",
        barebones=True,
        callbacks=[Timer(workload, turns)],
    )
    trainer.fit(module, *loaders(workload, techniques))


def fit_in_turns(workload: Workload, args: list[str], turns: Turns, repeats: int = 1) -> None:
    for _ in range(repeats):
        lit_guide_fit(args, [Timer(workload, turns)])


def lit_guide_fit(args: Sequence[str], callbacks: Sequence[pl.Callback] = ()) -> float:
    """Runs `lit-guide fit ARGS`, and returns its last validation accuracy."""

    class Command(GuideCLI):
        def before_fit(self) -> None:
            self.trainer.callbacks[:0] = callbacks

    return float(Command(args=["fit", *args]).trainer.callback_metrics["val_accuracy"])
