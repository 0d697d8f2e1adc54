import gzip
import json
import runpy
import struct
import sys
from pathlib import Path

import pytest
import torch

from lit_guide.__main__ import main as lit_guide
from tests.helpers import REPOSITORY

EXAMPLES = REPOSITORY / "examples"


@pytest.fixture
def run_example(monkeypatch):
    """Runs a script as `python examples/NAME.py ARGS` does, but in this process."""
    monkeypatch.syspath_prepend(EXAMPLES)

    def run(name, *args):
        monkeypatch.setattr(sys, "argv", [name, *map(str, args)])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")

    return run


def write_images(folder, suffix=""):
    """Writes the four idx files. An image's brightness gives its label."""
    folder.mkdir()
    for split, size in [("train", 40), ("t10k", 10)]:
        labels = torch.arange(size, dtype=torch.uint8) % 10
        images = (25 * labels).reshape(-1, 1, 1).expand(-1, 28, 28)
        for kind, values in [("images", images), ("labels", labels)]:
            header = struct.pack(f">HBB{values.ndim}I", 0, 8, values.ndim, *values.shape)
            raw = header + values.numpy().tobytes()
            path = folder / f"{split}-{kind}-idx{values.ndim}-ubyte{suffix}"
            path.write_bytes(gzip.compress(raw) if suffix else raw)
    return folder


def results(root):
    """The result.json of each run under the root, by command."""
    found = [json.loads(path.read_text()) for path in Path(root).rglob("result.json")]
    return {result["command"]: result for result in found}


@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_fashion_mnist_reads_idx_files(tmp_path, suffix):
    example = runpy.run_path(str(EXAMPLES / "fashion_mnist.py"))
    data = example["FashionMNIST"](write_images(tmp_path / "images", suffix))

    images, labels = data.load("test").tensors

    assert len(data.load("train")) == 40
    assert images.shape == (10, 1, 28, 28)
    assert labels.tolist() == list(range(10))
    torch.testing.assert_close(images.mean((1, 2, 3)), 25 * labels / 255)


def test_fashion_mnist_script_tests_the_best_checkpoint(tmp_path, run_example):
    folder = write_images(tmp_path / "images", ".gz")

    run_example("fashion_mnist.py", "--data", folder, "--trainer.max_epochs", 2)

    runs = results("runs/fashion_mnist")
    assert runs["fit"]["best"]["monitor"] == "val_accuracy"
    assert Path(runs["test"]["loaded_checkpoint"]).samefile(runs["fit"]["best"]["path"])
    assert "test_accuracy" in runs["test"]["scores"]


def test_fashion_mnist_config_runs_from_the_examples_folder(tmp_path, monkeypatch):
    job = ["--config", "fashion_mnist.yaml", "--trainer.max_epochs", "2"]
    job += ["--data.folder", str(write_images(tmp_path / "images"))]
    job += ["--trainer.default_root_dir", str(tmp_path / "runs")]
    monkeypatch.chdir(EXAMPLES)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "argv", ["lit-guide"])
    monkeypatch.delitem(sys.modules, "fashion_mnist", raising=False)

    lit_guide(["fit", *job])
    lit_guide(["test", *job, "--ckpt_path", "best"])

    assert "test_accuracy" in results(tmp_path / "runs")["test"]["scores"]


def test_fashion_mnist_names_a_missing_file_before_training(tmp_path, run_example, capsys):
    folder = write_images(tmp_path / "images")
    (folder / "t10k-labels-idx1-ubyte").unlink()

    with pytest.raises(SystemExit, match="2"):
        run_example("fashion_mnist.py", "--data", folder)

    error = capsys.readouterr().err
    assert f"{folder} has no t10k-labels-idx1-ubyte" in error
    assert "apt install dataset-fashion-mnist" in error
    assert not Path("runs").exists()


def write_bert(folder, words):
    """Saves a tiny untrained encoder, which has no classification head, and its tokenizer."""
    from transformers import BertConfig, BertModel, BertTokenizer

    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words]
    config = BertConfig(
        vocab_size=len(tokens),
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=16,
    )
    BertModel(config).save_pretrained(folder)
    BertTokenizer(vocab={token: i for i, token in enumerate(tokens)}).save_pretrained(folder)
    return folder


def test_fine_tune_prints_its_accuracy_beside_the_baseline(tmp_path, run_example, capsys):
    for topic, size in [("food", 40), ("law", 10)]:
        (tmp_path / topic).write_text("".join(f"{topic} " * (n + 1) + "\n%\n" for n in range(size)))
    model = write_bert(tmp_path / "bert", ["food", "law"])

    run_example("fine_tune.py", "--data", tmp_path, "--topics", "law", "food", "--model", model)

    accuracy, baseline = capsys.readouterr().out.splitlines()[-2:]
    assert accuracy.startswith("test_accuracy ")
    assert accuracy.endswith(" on 10 texts")
    assert baseline.endswith("by always answering food")
    assert len(list(Path("runs/fine_tune").rglob("best.ckpt"))) == 1


def test_fine_tune_keeps_each_text_once(tmp_path):
    (tmp_path / "food").write_text("%\n100% rye\n\tbread\n%\nsoup\n%\n")
    (tmp_path / "law").write_text("soup\n%\ntort\n%")
    read_samples = runpy.run_path(str(EXAMPLES / "fine_tune.py"))["read_samples"]

    samples = read_samples([tmp_path / "food", tmp_path / "law"])

    assert samples == [("100% rye bread", 0), ("soup", 0), ("tort", 1)]


def test_fine_tune_names_the_missing_files(tmp_path, run_example, capsys):
    (tmp_path / "food").write_text("soup")

    with pytest.raises(SystemExit, match="2"):
        run_example("fine_tune.py", "--data", tmp_path, "--topics", "food", "law")

    error = capsys.readouterr().err
    assert f"{tmp_path} has no file named law." in error
    assert "apt install fortunes" in error
