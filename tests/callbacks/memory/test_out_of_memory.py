"""What MemoryReport says and does when memory runs out."""

import gc
import pickle
import re
import sys
import weakref
from pathlib import Path

import pytest
import torch

from lit_guide.callbacks import MemoryReport
from lit_guide.callbacks._memory import internals, out_of_memory, usage
from tests.callbacks.jobs import at
from tests.callbacks.memory.jobs import Squares, rows
from tests.helpers import needs_cuda, quiet_trainer, run_python

CAPPED = """
import resource, psutil
from tests.callbacks.memory.jobs import *

def run(size, accumulate):
    hidden = [part for _ in range(6) for part in (nn.Upsample(scale_factor=1), nn.Tanh())]
    first = nn.Linear(IN, 64), nn.Unflatten(1, (1, 64)), nn.Upsample(scale_factor=4096)
    trainer = quiet_trainer(callbacks=[MemoryReport()], accumulate_grad_batches=accumulate)
    trainer.fit(Squares(nn.Sequential(*first, *hidden)), rows(2, size))

run(1, 1)
cap = psutil.Process().memory_info().vms + 400 * MIB
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
print("== halved")
run(32, 2)
print("== whole")
run(64, 1)
"""


def raises(error, hook="on_train_batch_start", step=2):
    def action(module):
        if module.global_step >= step:
            raise error

    return at(hook, action)


def failing_fit(error, *callbacks, **options):
    trainer = quiet_trainer(callbacks=[MemoryReport(), *callbacks], **options)
    with pytest.raises(type(error)) as caught:
        trainer.fit(Squares(), rows(), rows(size=10))
    assert caught.value is error


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap")
def test_under_a_real_cap_it_explains_and_its_first_advice_fits():
    Path("job.py").write_text(CAPPED)
    done = run_python("job.py")
    assert done.returncode == 1
    assert "can't allocate memory" in done.stderr.splitlines()[-1]
    assert "During handling" not in done.stderr
    _, halved, whole = done.stdout.split("== ")
    assert "Out of memory" not in halved
    assert re.search(r"Out of memory during training, at step 0, in net\.\d+ \(", whole)
    assert "Batch: batch[0] float32 [64, 64]" in whole
    assert "as far as it got" in whole
    assert "Freezing" not in whole
    # Each Tanh keeps 1 MiB a sample.
    assert re.search(r"net\.4 \(Tanh\) .* 64\.0 MiB", whole)
    assert "What to try:\n    - batch_size=32 with accumulate_grad_batches=2: saves about" in whole


@pytest.mark.parametrize(
    "error",
    [
        MemoryError(),
        torch.OutOfMemoryError("CUDA"),
        RuntimeError("MPS backend out of memory"),
        OSError(12, "Cannot allocate memory"),
    ],
    ids=repr,
)
def test_the_last_breakdown_and_the_remedies_come_with_figures(error, capsys):
    failing_fit(error, raises(error, step=1), accumulate_grad_batches=3)
    out = capsys.readouterr().out
    assert re.search(r"all +81\.1 KiB +81\.1 KiB +162 KiB +42\.0 KiB", out)
    assert "batch_size=16 with accumulate_grad_batches=6: saves about 21.0 KiB" in out
    assert 'precision="bf16-mixed": saves up to 21.0 KiB' in out
    assert "Adafactor: saves up to 162 KiB" in out
    assert "the trainable weights take 81.1 KiB" in out
    assert "as far as it got" not in out


@pytest.mark.parametrize(
    ("words", "shown"),
    [
        ("you tried to allocate 4294967296 bytes", ["4.00 GiB"]),
        ("Tried to allocate 20.00 MiB", ["20.0 MiB"]),
        ("Tried to allocate 2.00 KiB", []),
    ],
)
def test_one_request_that_dwarfs_a_step_comes_first(words, shown, capsys):
    failing_fit(error := torch.OutOfMemoryError(words), raises(error))
    assert re.findall(r"try:\n.*asked for (.*) at once", capsys.readouterr().out) == shown


def test_a_precision_that_is_in_use_is_not_advised(capsys):
    failing_fit(error := MemoryError(), raises(error), precision="bf16-mixed")
    out = capsys.readouterr().out
    assert "batch_size=16" in out
    assert "precision=" not in out


def test_in_validation_the_advice_is_for_validation(capsys):
    failing_fit(error := MemoryError(), raises(error, "on_validation_batch_start"))
    out = capsys.readouterr().out
    assert "during validation, at step 4" in out
    assert "float32 [10, 64]" in out
    assert "batch_size=5 for validation" in out
    assert "accumulate" not in out


def test_between_batches_an_earlier_one_is_shown(capsys):
    failing_fit(error := MemoryError(), raises(error, "on_train_epoch_end"))
    assert "An earlier one: batch[0] float32 [32, 64]" in capsys.readouterr().out


@pytest.mark.parametrize("leak_mib", [0, 10])
def test_memory_that_had_been_growing_is_pointed_out(leak_mib, monkeypatch, capsys):
    error, held = MemoryError(), []
    monkeypatch.setattr(usage, "device_sizes", lambda _: {"allocated": (99 + sum(held)) * 2**20})
    leak = at("on_train_batch_start", lambda _: held.append(leak_mib))
    failing_fit(error, leak, raises(error, step=10), max_epochs=3)
    out = capsys.readouterr().out
    assert ("Look for a leak: memory grew by 60.0 MiB over 6 batches" in out) == bool(leak_mib)
    assert ("leak" in out) == bool(leak_mib)


def test_another_error_passes_in_silence(capsys):
    failing_fit(error := RuntimeError("illegal memory access"), raises(error))
    assert not capsys.readouterr().out


def test_garbage_is_collected_even_if_there_is_no_memory_for_the_report(monkeypatch):
    litter, error = [], MemoryError()

    def make_cycle(module):
        tensor = torch.ones(1)
        tensor.itself = tensor
        litter.append(weakref.ref(tensor))

    monkeypatch.setattr(out_of_memory, "explain", lambda *_: bytes(2**62))
    gc.disable()
    try:
        failing_fit(error, at("on_train_batch_start", make_cycle), raises(error))
        assert [ref() for ref in litter] == [None] * 3
    finally:
        gc.enable()


@pytest.mark.parametrize("records", [False, True])
def test_on_a_mocked_gpu_the_snapshot_is_offered_or_saved_first(records, monkeypatch, capsys):
    calls, error, report = [], torch.OutOfMemoryError("CUDA"), MemoryReport()
    monkeypatch.setattr(usage, "device_sizes", lambda _: {"allocated": 1})
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda _: 1)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 5))
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: calls.append("empty"))
    monkeypatch.setattr(torch.cuda.memory, "_snapshot", lambda *_, **__: list(calls))
    monkeypatch.setattr(internals, "records_allocations", lambda: records)

    def fail_on_gpu(module):
        calls.clear()
        report._usage.device = torch.device("cuda")
        raise error

    # Lightning empties the cache too, but only after all callbacks have been told.
    later = [at("on_train_end", fail_on_gpu), at("on_exception", lambda _: calls.append("told"))]
    with pytest.raises(torch.OutOfMemoryError):
        quiet_trainer(callbacks=[report, *later]).fit(Squares(), rows())
    out = capsys.readouterr().out
    assert calls[:2] == ["empty", "told"]
    assert 'precision="16-mixed"' in out
    assert ("_record_memory_history()" in out) != records
    assert [pickle.loads(p.read_bytes()) for p in Path().glob("*.pickle")] == [[]] * records


@needs_cuda
def test_on_a_real_gpu_the_snapshot_is_saved(capsys):
    too_much = at("on_train_batch_end", lambda m: torch.empty(2**42, device=m.device))
    trainer = quiet_trainer(callbacks=[MemoryReport(), too_much], accelerator="cuda")
    torch.cuda.memory._record_memory_history()
    try:
        with pytest.raises(torch.OutOfMemoryError):
            trainer.fit(Squares(), rows())
    finally:
        torch.cuda.memory._record_memory_history(None)
    (snapshot,) = Path().glob("*.pickle")
    assert snapshot.name in capsys.readouterr().out
