"""MemoryReport's figures, and where they go."""

import mmap
import re

import lightning.pytorch as pl
import psutil
import pytest
import torch
from torch.utils.data import DataLoader

from lit_guide.callbacks import MemoryReport
from lit_guide.callbacks._memory import usage
from tests.callbacks.jobs import Plain, at, fit, loader
from tests.helpers import blobs, needs_cuda, needs_mps, quiet_trainer

MIB = 2**20


class Records(pl.loggers.Logger):
    name, version = "records", 0

    def __init__(self):
        super().__init__()
        self.rows = []

    def log_metrics(self, metrics, step=None):
        self.rows.append((step, metrics))

    def log_hyperparams(self, params):
        pass

    def memory(self):
        return [(step, row) for step, row in self.rows if "memory/process_mib" in row]


def test_it_follows_the_memory_of_the_process(capsys):
    logger, held = Records(), []
    grow = at("on_train_epoch_start", lambda m: held.append(torch.ones(16 * MIB)))
    fit(Plain(), grow, MemoryReport(), logger=logger, max_epochs=2, validate=False)
    (_, first), (_, second) = logger.memory()
    assert list(first) == ["memory/process_mib"]
    assert second["memory/process_mib"] - first["memory/process_mib"] == pytest.approx(64, abs=16)
    resident_mib = psutil.Process().memory_info().rss / MIB
    (shown,) = re.findall(r"Memory: process ([\d,]+) MiB", capsys.readouterr().out)
    assert float(shown.replace(",", "")) == pytest.approx(resident_mib, abs=16)


@pytest.mark.parametrize(("accumulate", "steps"), [(1, [2, 3, 3, 5, 7, 7]), (2, [1, 1, 2, 3, 3])])
def test_every_logger_gets_samples_in_the_order_of_lightnings_steps(accumulate, steps):
    loggers = [Records(), Records()]
    options = {"log_every_n_steps": 3, "accumulate_grad_batches": accumulate, "max_epochs": 2}
    fit(Plain(), MemoryReport(), logger=loggers, **options)
    for logger in loggers:
        assert [step for step, _ in logger.memory()] == steps
        every_step = [step for step, _ in logger.rows]
        assert every_step == sorted(every_step)


@pytest.mark.parametrize("stage", ["validate", "test", "predict"])
def test_evaluation_is_sampled_without_touching_its_scores(stage, capsys):
    trainer = quiet_trainer(callbacks=[MemoryReport()], logger=Records())
    getattr(trainer, stage)(Plain(), loader())
    assert len(trainer.logger.memory()) == capsys.readouterr().out.count("Memory: process") == 1
    assert not any("memory" in name for name in trainer.callback_metrics)


def fresh_pages(mib):
    """Unlike a tensor, these are never memory that an earlier test freed."""
    pages = mmap.mmap(-1, mib * MIB, access=mmap.ACCESS_COPY)
    pages[:: mmap.PAGESIZE] = b"x" * (mib * MIB // mmap.PAGESIZE)
    return pages


@pytest.mark.parametrize(("training", "validation"), [(128, 48), (48, 128)])
def test_each_phase_has_its_own_peak_though_its_memory_is_gone_by_the_batchs_end(
    training, validation, capsys
):
    class Spikes(Plain):
        def forward(self, inputs):
            with fresh_pages(training if self.training else validation):
                return self.net(inputs)

    fit(Spikes(), MemoryReport())
    out = capsys.readouterr().out
    after = float(re.search(r"process ([\d,]+) MiB", out)[1].replace(",", ""))
    peaks = re.search(r"training ([\d.]+) (.)iB, validation ([\d.]+) (.)iB", out).groups()
    mib = [float(peaks[i]) * {"M": 1, "G": 1024}[peaks[i + 1]] - after for i in (0, 2)]
    assert mib == pytest.approx([training, validation], abs=20)


def take_ballast(worker):
    torch.utils.data.get_worker_info().dataset.ballast = fresh_pages(100)


@pytest.mark.slow
def test_workers_count_with_their_own_memory_but_not_with_what_they_share(capsys, monkeypatch):
    monkeypatch.setattr(usage, "_FREE_SECONDS", 60)
    logger, own = Records(), []
    note = at("on_train_batch_end", lambda m: own.append(psutil.Process().memory_info().rss / MIB))
    trainer = quiet_trainer(callbacks=[MemoryReport(), note], logger=logger, log_every_n_steps=4)
    trainer.fit(Plain(), DataLoader(blobs(), 4, num_workers=2, worker_init_fn=take_ballast))
    _, row = logger.memory()[0]
    assert 200 < row["memory/workers_mib"] < 350
    assert row["memory/process_mib"] == pytest.approx(own[3] + row["memory/workers_mib"], abs=8)
    assert "Loader workers (2) are included" in capsys.readouterr().out


def test_resident_memory_is_what_psutil_reads():
    memory = psutil.Process().memory_info()
    own = memory.rss - getattr(memory, "shared", 0)
    assert usage.resident_bytes() == pytest.approx(memory.rss, abs=MIB)
    assert usage.resident_bytes(with_mapped_files=False) == pytest.approx(own, abs=MIB)


def test_the_history_stays_short_and_keeps_both_ends():
    record = usage.Usage(torch.device("cpu"))
    record.enter("training")
    for batches in range(5000):
        record.sample(batches)
    assert len(record.history) <= 1024
    assert record.history[0].batches < 100 < record.history[-1].batches == 4999


def test_without_a_logger_it_still_prints(capsys):
    fit(Plain(), MemoryReport())
    assert re.match(r"Memory: process .* at the start, .* at most\)\n", capsys.readouterr().out)


@pytest.mark.parametrize(
    ("name", "expected"),
    [("cuda:1", {"allocated": 1, "reserved": 4, "peak": 2}), ("mps", {"allocated": 3})],
)
def test_a_mocked_device_adds_its_figures(name, expected, monkeypatch, capsys):
    device, measure = torch.device(name), usage.device_sizes
    for function, mib in [
        ("memory_allocated", 1),
        ("max_memory_allocated", 2),
        ("memory_reserved", 4),
    ]:
        monkeypatch.setattr(torch.cuda, function, {device: mib * MIB}.get)
    monkeypatch.setattr(torch.mps, "current_allocated_memory", lambda: 3 * MIB)
    monkeypatch.setattr(usage, "device_sizes", lambda _: measure(device))
    row = fit(Plain(), MemoryReport(), logger=Records()).logger.memory()[-1][1]
    del row["memory/process_mib"]
    assert row == {f"memory/{key}_mib": mib for key, mib in expected.items()}
    assert ", ".join(f"{key} {mib} MiB" for key, mib in expected.items()) in capsys.readouterr().out


@pytest.mark.parametrize(
    "accelerator", [pytest.param("cuda", marks=needs_cuda), pytest.param("mps", marks=needs_mps)]
)
def test_a_real_device_shows_what_tensors_hold(accelerator):
    module = Plain()
    module.register_buffer("ballast", torch.ones(8 * MIB))
    trainer = fit(module, MemoryReport(), logger=Records(), accelerator=accelerator)
    row = trainer.logger.memory()[-1][1]
    assert row["memory/allocated_mib"] >= 32
    if accelerator == "cuda":
        assert row["memory/reserved_mib"] >= row["memory/allocated_mib"] <= row["memory/peak_mib"]
