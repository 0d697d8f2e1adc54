"""`lit-guide tune` and `tune`, from the config to a `fit` with the overlay."""

import os
from pathlib import Path

import pytest
import torch
import yaml

from lit_guide import tune
from lit_guide.__main__ import main
from lit_guide._tuning.report import replace_file
from lit_guide.callbacks._support.errors import SaveError
from tests.command.jobs import job, named, write
from tests.command.project import Net, Spy
from tests.helpers import run_python, weights
from tests.tuning.test_trials import faulty, own


def paced_job(**parts):
    """Its trials are real, but their times don't depend on the machine."""
    return job(trainer={"callbacks": [named("Spy"), own("Metronome")]}, **parts)


def command(*options, **parts):
    return main(["tune", "--config", write(paced_job(**parts)), "--out", "tuned.yaml", *options])


@pytest.fixture
def two_workers_at_most(monkeypatch):
    monkeypatch.setattr("lit_guide._tuning.techniques._MOST_WORKERS", 2)


@pytest.mark.slow
@pytest.mark.usefixtures("two_workers_at_most")
def test_a_slow_loader_gets_workers_and_trains_to_the_same_weights(capsys):
    options = ["--techniques=workers,tf32", "--chart=chart.png", "--trainer.max_steps=5"]
    assert command(*options) == 0
    printed = capsys.readouterr()
    assert "measuring 2 workers" in printed.err
    assert "not tried: it needs CUDA" in printed.out
    assert sorted(os.listdir()) == ["chart.png", "job.yaml", "tuned.yaml"]
    assert Path("chart.png").read_bytes().startswith(b"\x89PNG")
    text = Path("tuned.yaml").read_text()
    assert yaml.safe_load(text) == {"data": {"init_args": {"num_workers": 2}}}
    assert "# 2 workers: 2.00x (2.00-2.00), 50.0 ms" in text

    trained = []
    for overlay in ([], ["--config", "tuned.yaml"]):
        main(["fit", "--config", "job.yaml", "--trainer.max_steps=5", *overlay])
        trained.append(weights(Spy.trainer.lightning_module))
    assert Spy.trainer.train_dataloader.num_workers == 2
    assert torch.equal(*trained)


@pytest.mark.slow
@pytest.mark.usefixtures("two_workers_at_most")
def test_plain_lightning_gets_what_applies_and_a_reason_for_the_rest():
    config = paced_job(model=named("PlainModule", model=named("Net")), data=own("PlainNoisyData"))
    found = tune(config, techniques=["workers", "fused", "channels_last", "compile"])
    assert found.overlay == {"data": {"init_args": {"num_workers": 2}}}
    assert found.gain.ratio == pytest.approx(2)
    verdicts = {row.technique: row.verdict for row in found.rows}
    assert "builds its SGD in code" in verdicts["fused"]
    assert "isn't a GuideModule" in verdicts["compile"]
    assert os.listdir() == []


@pytest.mark.slow
def test_a_crash_is_shown_as_text_and_the_empty_overlay_still_fits(capsys):
    options = ["--techniques=precision", "--chart=out/chart.svg"]
    assert command(*options, **faulty("late raise")) == 0
    reason = "cut short: it crashed with ValueError: [red]no[/bold] $x^$ bf16"
    assert reason in capsys.readouterr().out
    assert reason in Path("tuned.yaml").read_text()
    assert yaml.safe_load(Path("tuned.yaml").read_text()) == {}
    assert Path("out/chart.svg").exists()
    assert main(["fit", "--config", "job.yaml", "--config", "tuned.yaml"]) == 0


@pytest.mark.slow
def test_a_job_that_fails_by_itself_exits_with_1_and_its_traceback(capsys):
    Path("tuned.yaml").write_text("earlier")
    with pytest.raises(SystemExit) as stop:
        command(model={"model": own("Broken")})
    assert stop.value.code == 1
    assert 'return {}["missing"]' in capsys.readouterr().err
    assert Path("tuned.yaml").read_text() == "earlier"


@pytest.mark.slow
def test_a_script_needs_no_main_guard_and_a_tiny_budget_is_named():
    write(paced_job())
    Path("script.py").write_text(
        "import lit_guide._tuning.session, lit_guide.tuning\n"
        "from lit_guide import tune\n"
        "print('started')\n"
        "print(tune('job.yaml', techniques='tf32').adopted)\n"
        "tune('job.yaml', budget=0.01)\n"
    )
    done = run_python("script.py")
    lines = done.stdout.splitlines()
    assert (lines.count("started"), lines[-1]) == (1, "()")
    assert "within the budget of 0.01 s" in done.stderr


@pytest.mark.parametrize(
    "override",
    ["--trainer.max_epoch=2", pytest.param("--data.batch_size=0", marks=pytest.mark.slow)],
)
def test_a_bad_config_is_refused_in_the_words_of_fit(refusal, override):
    said = refusal(command, override)
    assert said == refusal(main, ["fit", "--config", "job.yaml", override])
    with pytest.raises(ValueError, match=said[:20]):
        tune("job.yaml", overrides=[override])


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--out=./job.yaml", "is part of the job"),
        ("--out=.", "is a folder"),
        ("--out=job.yaml/tuned.yaml", "job.yaml is a file"),
        ("--budget=0", "above 0"),
        ("--budget=nan", "above 0"),
        ("--techniques=compiled", "Did you mean 'compile'?"),
        ("--chart=chart.txt", "must end in .png"),
    ],
)
def test_bad_options_are_refused_before_anything_runs(refusal, option, message):
    assert message in refusal(command, option)
    assert os.listdir() == ["job.yaml"]
    assert yaml.safe_load(Path("job.yaml").read_text()) == paced_job()


def test_a_file_that_cannot_be_written_is_named():
    Path("file").write_text("")
    with pytest.raises(SaveError, match=r"Can't write file/tuned\.yaml: .* what was adopted"):
        replace_file(Path("file/tuned.yaml"), b"{}")


@pytest.mark.parametrize("config", [Net(), {"model": Net()}])
def test_built_objects_are_refused_with_what_to_give_instead(config):
    with pytest.raises(ValueError, match=r"a Net, .* names classes by class_path"):
        tune(config)
