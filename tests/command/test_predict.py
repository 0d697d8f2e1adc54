"""The predictions file."""

from pathlib import Path

import pytest
import torch

from lit_guide._command.joining import join_in_order
from tests.command.jobs import RUNS, checkpoint, job, named, run, saved_network, write
from tests.command.project import Blobs, PlainModule
from tests.helpers import run_python

PLAIN = {"model": named("PlainModule", model=named("Net")), "data": named("PlainData")}


def expected_rows(**blobs):
    return saved_network(checkpoint(0, "best"))(Blobs(**blobs).inputs)


@pytest.mark.parametrize(
    ("flags", "path"),
    [(["--out", "new/rows.pt"], "new/rows.pt"), ([], RUNS / "version_1" / "predictions.pt")],
)
def test_the_file_holds_the_networks_outputs_in_dataset_order(flags, path, capsys):
    model = {"model": named("Net", dropout=0.5)}
    run("fit", model=model)
    run("predict", "--ckpt_path", "best", *flags, model=model)
    torch.testing.assert_close(torch.load(path), expected_rows(size=21, seed=2))
    assert str(path) in capsys.readouterr().out


def test_several_datasets_give_a_list():
    run("fit")
    data = {"predict": [named("Blobs", size=9), named("Blobs", size=3)]}
    run("predict", "--ckpt_path", "best", "--out", "rows.pt", data=data)
    expected = [expected_rows(size=9), expected_rows(size=3)]
    torch.testing.assert_close(torch.load("rows.pt"), expected)


def same(x, y):
    return x, y


SHAPES = {
    "mapping": (lambda x, y: {"inputs": x, "both": (x, y)},) * 2,
    "list of fields": (lambda x, y: [x, y], same),
    "arrays": (lambda x, y: (x.numpy(), y.numpy()), same),
    "tuple of samples": (lambda x, y: (x, tuple(y.tolist())), lambda x, y: (x, y.tolist())),
    "tensor per sample": (lambda x, y: list(x),) * 2,
}


@pytest.mark.parametrize("batch_size", [2, 7])
@pytest.mark.parametrize(("returned", "saved"), SHAPES.values(), ids=SHAPES)
def test_structured_batches_are_joined_field_by_field_in_dataset_order(returned, saved, batch_size):
    samples = Blobs()
    indices = torch.randperm(len(samples)).split(batch_size)
    batches = [returned(*samples[batch]) for batch in indices]
    joined = join_in_order(batches, [batch.tolist() for batch in indices])
    torch.testing.assert_close(joined, saved(samples.inputs, samples.labels))


def test_a_streams_batches_of_different_widths_give_a_tensor_per_sample():
    joined = join_in_order([torch.ones(2, 3), torch.ones(1, 5)], [[], []])
    assert [row.shape for row in joined] == [(3,), (3,), (5,)]


def test_a_plain_modules_fields_reach_the_file(monkeypatch):
    monkeypatch.setattr(PlainModule, "predict_step", lambda self, batch: batch)
    run("predict", "--out", "rows.pt", **PLAIN)
    torch.testing.assert_close(torch.load("rows.pt"), Blobs()[:])


@pytest.mark.parametrize("path", [".", "job.yaml/rows.pt", "kept.ckpt"])
def test_a_bad_path_is_refused_before_predicting(path, refusal, monkeypatch):
    monkeypatch.setattr(PlainModule, "predict_step", lambda *_: pytest.fail("It predicted."))
    Path("kept.ckpt").write_text("weights")
    assert f"--out {path}" in refusal(run, "predict", "--out", path, **PLAIN)
    assert Path("kept.ckpt").read_text() == "weights"


@pytest.mark.slow
def test_two_new_processes_find_the_best_checkpoint_and_keep_the_order():
    run("fit")
    data = {"predict": [named("Blobs", size=21), named("Blobs", size=3)]}
    config = write(job(data=data, trainer={"devices": 2, "strategy": "ddp"}))
    done = run_python("-m", "lit_guide", "predict", "-c", config, "--ckpt_path=best", "--out=a.pt")
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("Using ") == 1
    torch.testing.assert_close(torch.load("a.pt"), [expected_rows(size=21), expected_rows(size=3)])
