"""The data rules on two real processes. Run as a script, this writes each job's findings."""

import json
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from torch.utils.data import Subset

from lit_guide import GuideDataModule
from lit_guide.callbacks import Guard
from lit_guide.callbacks.checks.data import rehearsal
from tests.checks.data.loading import Noisy, OnlyTests, OwnGenerator, Stream, job, loader, shuffled
from tests.checks.jobs import Job, run_job
from tests.helpers import blobs, run_python

RULES = [
    "repeated-randomness",
    "duplicate-samples",
    "split-leak",
    "augmented-eval",
    "unshuffled-train",
    "dropped-eval-samples",
]


class SeededByRank(Job):
    def on_fit_start(self):
        torch.manual_seed(self.global_rank)


class SeedsWorkers(Job):
    def run(self, trainer):
        pl.seed_everything(0, workers=True, verbose=False)
        super().run(trainer)


class Guided(SeededByRank):
    def run(self, trainer):
        trainer.fit(self, GuideDataModule(Noisy(128), blobs(31, seed=1), batch_size=8))


def own_share():
    return loader(Stream(Subset(blobs(64), range(torch.distributed.get_rank(), 64, 2))))


def seed_by_id(worker_id):
    torch.manual_seed(worker_id)


def odd():
    return loader(blobs(31, seed=1))


def augmented(**options):
    return lambda: shuffled(Noisy(), **options)


MASKS, DRAWS = "hint repeated-randomness", "warning repeated-randomness"
TWICE = "warning duplicate-samples"
JOBS = {
    "textbook": (Job, [MASKS]),
    "equal augmentation": (job(augmented()), [MASKS, DRAWS]),
    "equal workers": (job(augmented(num_workers=1)), [MASKS, DRAWS]),
    "own generator": (job(lambda: shuffled(OwnGenerator())), [MASKS, DRAWS]),
    "reseeded workers": (
        job(augmented(num_workers=1, persistent_workers=True, worker_init_fn=seed_by_id)),
        [MASKS, DRAWS],
    ),
    "seeded workers": (job(augmented(num_workers=1), base=SeedsWorkers), [MASKS]),
    "seeded by rank": (job(augmented(), base=SeededByRank), []),
    "no distributed sampler": (
        job(augmented(), base=SeededByRank, use_distributed_sampler=False),
        ["hint duplicate-samples", TWICE],
    ),
    "whole stream": (job(lambda: loader(Stream(blobs(64))), base=SeededByRank), [TWICE]),
    "shared stream": (job(own_share, base=SeededByRank), []),
    "padded fit": (job(val=odd, base=SeededByRank), ["hint dropped-eval-samples"]),
    "padded test": (job(val=odd, base=OnlyTests), ["warning dropped-eval-samples"]),
    "guide": (Guided, []),
}


class Record(pl.Callback):
    def __init__(self, guard, name):
        self.guard, self.name = guard, name

    def teardown(self, trainer, module, stage):
        if trainer.is_global_zero:
            found = [f"{finding.severity} {finding.rule}" for finding in self.guard.findings]
            Path(self.name).write_text(json.dumps(sorted(found + self.guard.failed_checks)))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("ranks"))
        done = run_python(__file__)
    assert done.returncode == 0, done.stderr
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("name", JOBS)
def test_two_ranks_draw_only_the_expected_findings(folder, name):
    assert json.loads((folder / name).read_text()) == JOBS[name][1]


if __name__ == "__main__":
    rehearsal._MOST_SECONDS = 30
    for name, (build, _) in JOBS.items():
        guard = Guard(select=RULES)
        run_job(build, guard, Record(guard, name), devices=2, strategy="ddp_fork", max_epochs=2)
