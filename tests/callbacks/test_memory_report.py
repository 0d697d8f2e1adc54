"""MemoryReport's figures, and where they go."""

import re

import lightning.pytorch as pl
import psutil
import pytest
import torch

from lit_guide.callbacks import MemoryReport, memory_report
from tests.callbacks.jobs import Plain, at, fit, loader
from tests.helpers import needs_cuda, needs_mps, quiet_trainer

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


def test_without_a_logger_it_still_prints(capsys):
    fit(Plain(), MemoryReport())
    assert re.fullmatch(r"Memory: process .* at the start, .* at most\)\n", capsys.readouterr().out)


@pytest.mark.parametrize(
    ("name", "expected"),
    [("cuda:1", {"allocated": 1, "reserved": 4, "peak": 2}), ("mps", {"allocated": 3})],
)
def test_a_mocked_device_adds_its_figures(name, expected, monkeypatch, capsys):
    device, measure = torch.device(name), memory_report._measure
    for function, mib in [
        ("memory_allocated", 1),
        ("max_memory_allocated", 2),
        ("memory_reserved", 4),
    ]:
        monkeypatch.setattr(torch.cuda, function, {device: mib * MIB}.get)
    monkeypatch.setattr(torch.mps, "current_allocated_memory", lambda: 3 * MIB)
    monkeypatch.setattr(memory_report, "_measure", lambda _: measure(device))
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
