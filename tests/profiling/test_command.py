"""`lit-guide profile` takes any job that `fit` takes, and leaves only its trace."""

import gzip
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.optim.optimizer import _global_optimizer_pre_hooks

from lit_guide.__main__ import main
from lit_guide.callbacks._support.internals import compilations
from tests.command.jobs import job, named, write
from tests.command.project import Spy
from tests.helpers import process_environment
from tests.profiling.conftest import Report, own, plain_job, trace_names


def test_the_trace_has_a_span_for_each_step_phase_and_module(profile):
    profile(plain_job())
    names = trace_names()
    for span in ("training step", "forward", "backward", "net.head (Linear)"):
        assert names.count(span) == 10
    assert {"waiting for data: the next batch", "optimizer: step", "aten::addmm"} <= set(names)


@pytest.mark.slow
def test_only_the_trace_is_written(profile):
    Path("precious.pt").write_text("a real run's")
    trainer = {"logger": named("lightning.pytorch.loggers.CSVLogger", save_dir="logs")}
    profile(plain_job("Exporting", trainer=trainer))
    profile(plain_job("StopsItself"))
    profile(job(trainer={"enable_progress_bar": True, "enable_model_summary": True}))
    assert sorted(os.listdir()) == ["job.yaml", "precious.pt", "trace.json"]
    assert Path("precious.pt").read_text() == "a real run's"


@pytest.mark.slow
def test_overrides_apply_and_the_trace_can_be_compressed(profile):
    for _ in range(2):
        profile(job(), "--data.batch_size", 5, "--out", "deep/er.json.gz")
    assert Spy.trainer.datamodule.batch_size == 5
    assert json.loads(gzip.decompress(Path("deep/er.json.gz").read_bytes()))["traceEvents"]


@pytest.mark.parametrize("limits", [{"max_epochs": 1}, {"max_epochs": -1, "max_steps": 4}])
@pytest.mark.slow
def test_a_short_job_goes_on_past_the_end_of_its_schedule(profile, limits):
    assert "mean of 100 steps" in profile(plain_job("OneCycle", trainer=limits), steps=None).text


@pytest.mark.parametrize("batches", [1, 2, 3, 9])
def test_a_job_that_cannot_go_on_is_profiled_within_its_length(profile, batches):
    config = plain_job("TableByEpoch", data={"batches": batches})
    assert profile(config, slow=["optimizer"]).ms("optimizer") == 20


def test_a_stream_that_runs_dry_is_profiled_within_its_length(profile):
    config = plain_job(data={"batches": 8, "is_stream": True}, trainer={"max_epochs": -1})
    assert profile(config, slow=["loader"]).ms("waiting for data") == 20


def test_a_layers_name_stays_text_in_the_table_and_leaves_the_trace_valid(profile):
    name = '[bold]"\\x[/]'
    report = profile(plain_job(name=name))
    assert f"net.body.{name} (Middle)" in report.table("Module")
    assert any("[bold]" in span for span in trace_names())


@pytest.mark.slow
@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize(
    ("config", "row"),
    [
        (job(model={"compile": "eager"}), "step code (compiled)"),
        (plain_job("CompiledBody"), "net.body (Sequential, compiled)"),
    ],
)
def test_compiled_code_is_one_row_and_is_not_compiled_again(profile, config, row):
    before = compilations()
    main(["fit", "--config", write(config), "--trainer.num_sanity_val_steps=0"])
    in_fit, before = compilations() - before, compilations()
    torch.compiler.reset()
    report = profile(config, "--trainer.num_sanity_val_steps=0")
    assert row in report.table("Module")
    assert compilations() - before == in_fit > 0


@pytest.mark.slow
@pytest.mark.usefixtures("fresh_compiler")
def test_steps_in_which_the_compiler_works_are_left_out(profile):
    report = profile(plain_job("CompiledInPlace"))
    assert "step code (compiled)" in report.table("Module")
    assert not any("dynamo_timed" in name for name in trace_names())


@pytest.mark.parametrize(
    "override", ["--trainer.max_epoch=2", "--data.batch_size=0", "--config=absent.yaml", "--step=3"]
)
def test_a_bad_job_is_refused_in_the_words_of_fit(refusal, override):
    args = ["--config", write(job()), override]
    assert refusal(main, ["profile", *args]) == refusal(main, ["fit", *args])
    assert not Path("trace.json").exists()


@pytest.mark.parametrize(
    ("option", "words"),
    [
        ("--steps=0", "at least 1"),
        ("--out=.", "is a folder"),
        ("--out=job.yaml", "isn't a trace"),
        ("--out=job.yaml/trace.json", "no writable folder"),
        ("--trainer.limit_train_batches=0", "nothing to profile"),
    ],
)
def test_bad_usage_is_refused_and_loses_nothing(refusal, option, words):
    config = Path(write(plain_job())).read_text()
    assert words in refusal(main, ["profile", "--config", "job.yaml", option])
    assert (os.listdir(), Path("job.yaml").read_text()) == (["job.yaml"], config)


def test_a_bug_in_the_job_keeps_its_traceback(profile):
    with pytest.raises(ZeroDivisionError):
        profile(plain_job("Broken"))
    assert os.listdir() == ["job.yaml"]


def test_nothing_stays_attached(profile):
    backward = torch.autograd.backward
    profile(plain_job("Manual", trainer={"callbacks": [named("Spy")]}))
    assert torch.autograd.backward is backward
    assert not _global_optimizer_pre_hooks
    assert not torch.autograd._profiler_enabled()
    assert not any(part._forward_hooks for part in Spy.trainer.lightning_module.modules())


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_on_a_gpu_the_tables_show_its_time(profile):
    report = profile(job(model={"model": own("Transformer")}), "--trainer.accelerator=cuda")
    assert "ms of GPU time" in report.text
    assert any(backward > 0 for _, backward, _ in report.table("Module").values())


@pytest.mark.slow
def test_in_a_process_of_its_own_a_loader_with_a_worker_is_blamed():
    Path("slow.py").write_text(
        "from tests.profiling.project import Data, Slow\n"
        "Slow.at, Slow.seconds = {'loader'}, 0.1\n"
        "class SlowData(Data): pass\n"
    )
    config = plain_job() | {"data": named("slow.SlowData", batches=40, workers=1)}
    command = [sys.executable, "-m", "lit_guide", "profile", "--config", write(config), "--steps=5"]
    environment = process_environment()
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    assert "profiler_start" not in done.stderr
    assert Report(done.stdout).advice.startswith("Waiting for data")
