"""The bases under DDP, on real processes."""

import json
from pathlib import Path

import pytest
import torch

from tests.helpers import blobs, mlp, run_python, weights
from tests.module.jobs import plain_loop

pytestmark = pytest.mark.slow

SCRIPT = """
import json, sys
from functools import partial
import torch
from lit_guide import ClassificationModule, GuideDataModule
from tests.helpers import blobs, mlp, quiet_trainer, weights

class Recording(ClassificationModule):
    def on_fit_start(self):
        self.batches, self.draws = [], []

    def on_train_batch_start(self, batch, batch_idx):
        self.batches.append([part.tolist() for part in batch])
        self.draws.append(torch.rand(()).item())

    def on_fit_end(self):
        seen = {
            "batches": self.batches,
            "draws": self.draws,
            "weights": weights(self).tolist(),
            "held_out": self.trainer.val_dataloaders.dataset.indices.tolist(),
            "val_loss": self.trainer.callback_metrics["val_loss"].item(),
        }
        with open(f"rank{self.global_rank}.json", "w") as file:
            json.dump(seen, file)

if __name__ == "__main__":
    samples = blobs(53)
    samples.tensors[1][::3] = -100
    module = Recording(mlp(), 3, optimizer=partial(torch.optim.SGD, lr=0.3), accumulate=3)
    data = GuideDataModule(samples, test=blobs(8), val_fraction=0.2, batch_size=5)
    trainer = quiet_trainer(devices=2, strategy=sys.argv[1], enable_checkpointing=True)
    trainer.fit(module, data)
    trainer.test(module, data, ckpt_path="best")
"""


@pytest.mark.parametrize("strategy", ["ddp", "ddp_spawn"])
def test_two_ranks_share_a_drawn_seed_and_train_like_one_plain_loop(strategy):
    Path("job.py").write_text(SCRIPT)
    done = run_python("job.py", strategy)
    assert done.returncode == 0, done.stderr
    first, second = (json.loads(Path(f"rank{rank}.json").read_text()) for rank in (0, 1))
    assert first["held_out"] == second["held_out"]
    assert not set(first["draws"]) & set(second["draws"])

    in_turn = [b for pair in zip(first["batches"], second["batches"], strict=True) for b in pair]
    # The last two samples go to the first rank, so the second's last batch only fills.
    batches = [tuple(map(torch.tensor, batch)) for batch in in_turn[:-1]]
    assert len(torch.cat([inputs for inputs, _ in batches]).unique(dim=0)) == 42
    network = mlp()
    plain_loop(network, batches, torch.optim.SGD(network.parameters(), lr=0.3), window=6, clip=1)
    assert (
        first["weights"] == second["weights"] == pytest.approx(weights(network).tolist(), abs=1e-5)
    )

    inputs, labels = blobs(53).tensors
    labels[::3] = -100
    # 11 samples in batches of 5: one rank has a second batch's worth, and the other hasn't.
    held_out = first["held_out"]
    assert len(held_out) == 11
    loss = torch.nn.functional.cross_entropy(network(inputs[held_out]), labels[held_out])
    assert first["val_loss"] == second["val_loss"] == pytest.approx(loss.item(), abs=1e-5)
    assert done.stdout.count("drawn") == 1
    assert [path.name for path in Path("lightning_logs").iterdir()] == ["version_0"]


WITH_A_BAR = """
import faulthandler, sys
from lightning.pytorch import Callback, callbacks
from lit_guide import ClassificationModule, GuideDataModule
from lit_guide.callbacks import Checkpoint, Guard, MemoryReport
from tests.checks.jobs import Job
from tests.helpers import blobs, mlp, quiet_trainer

class Deadline(Callback):
    def setup(self, trainer, module, stage):
        faulthandler.dump_traceback_later(60, exit=True)

    def on_train_end(self, trainer, module):
        open(f"ended{trainer.global_rank}.txt", "a").write(f"{trainer.current_epoch} ")

class UsesScoresBeforeTheBar(Deadline):
    def on_train_epoch_end(self, trainer, module):
        if trainer.is_global_zero:
            assert trainer.callback_metrics["train_loss"] > 0
        trainer.strategy.barrier()
        module.log("rank", float(trainer.global_rank), sync_dist=True)

class Synced(Job):
    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.log("train_loss", loss, on_epoch=True, sync_dist=True)
        return loss

class Gathering(ClassificationModule):
    def on_train_epoch_end(self):
        assert self.all_gather(self.global_rank).tolist() == [0, 1]

def trainer(*after_the_bar, first=Deadline, **options):
    own = [first(), getattr(callbacks, sys.argv[1])(), *after_the_bar]
    options |= {"enable_progress_bar": True, "enable_checkpointing": True, "max_epochs": 2}
    return quiet_trainer(devices=2, strategy="ddp_fork", callbacks=own, **options)

data = GuideDataModule(blobs(50), batch_size=5)
trainer(first=UsesScoresBeforeTheBar).fit(Gathering(mlp(), 3), data)
trainer(Guard(), MemoryReport(), Checkpoint(), limit_val_batches=0).fit(Synced())
"""


@pytest.mark.parametrize("bar", ["RichProgressBar", "TQDMProgressBar"])
def test_a_bar_that_syncs_an_epochs_scores_on_rank_0_alone_hangs_nothing(bar):
    done = run_python("-c", WITH_A_BAR, bar)
    assert done.returncode == 0, done.stderr
    assert [Path(f"ended{rank}.txt").read_text() for rank in (0, 1)] == ["2 2 "] * 2


UPDATED_LATE = """
from torchmetrics import SumMetric
from lit_guide import ClassificationModule, GuideDataModule
from tests.helpers import blobs, mlp, quiet_trainer

class Late(ClassificationModule):
    def on_train_batch_end(self, *_):
        self.total.update(1.0)
        self.log("total", self.total, on_step=False, on_epoch=True)

    def on_train_epoch_end(self):
        self.total.update(100.0)

module = Late(mlp(), 3)
module.total = SumMetric()
trainer = quiet_trainer(devices=2, strategy="ddp_fork", max_epochs=1, limit_train_batches=3)
trainer.fit(module, GuideDataModule(blobs(50), batch_size=5))
print("total:", trainer.callback_metrics["total"].item())
"""


def test_without_a_bar_a_logged_metric_can_still_be_updated_as_the_epoch_ends():
    done = run_python("-c", UPDATED_LATE)
    assert f"total: {2 * (3 + 100.0)}" in done.stdout, done.stderr
