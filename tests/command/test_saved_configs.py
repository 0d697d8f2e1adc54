"""A config as editors save it gives the run of a clean file, or an error that names the cause."""

import json
from pathlib import Path

import pytest
import torch
import yaml
from jsonargparse import ArgumentParser

from lit_guide import GuideCLI
from lit_guide.__main__ import main
from lit_guide._command.job import parse_job
from tests.command.jobs import checkpoint, job, named, write
from tests.command.project import Net, PlainData, PlainModule, Spy
from tests.helpers import weights

CLEAN = """\
# Réglages
model:
  class_path: lit_guide.ClassificationModule
  init_args:
    model:
      class_path: tests.command.project.Net
    num_classes: 3
    lr: 0.0003
    optimizer:
      class_path: torch.optim.Adam
      init_args:
        eps: 0.0003
        betas: [0.8, 0.95]
data:
  class_path: tests.command.project.PlainData
trainer:
  accelerator: cpu
  devices: 1
  max_epochs: 1
  default_root_dir: my runs/café
  callbacks: [tests.command.project.Spy]
"""
AS_SAVED = {
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "PowerShell": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "big-endian": f"\ufeff{CLEAN}".encode("utf-16-be"),
    "old Mac": CLEAN.replace("\n", "\r").encode(),
    "3e-4": CLEAN.replace("0.0003", "3e-4").encode(),
    "bare init_args": CLEAN.replace("PlainData", "PlainData\n  init_args:").encode(),
    "JSON with tabs": json.dumps(yaml.safe_load(CLEAN), indent="\t").encode(),
}
BROKEN = {
    "empty": (b"", "is empty"),
    "only comments": (b"---\n# trainer: {}\n", "is empty"),
    "list": (b"- model\n", "has no sections"),
    "fence": (b"```yaml\ntrainer: {}\n```\n", "line 1: this is Markdown's"),
    "no-break space": ("trainer:\n  max_epochs:\xa01\n".encode(), "line 2: there is a no-break"),
    "curly quotes": ("trainer:\n  default_root_dir: \u201ca\u201d".encode(), "line 2: YAML would"),
    "backslashes": (b'trainer:\n  default_root_dir: "C:\\temp"', "line 2: between double quotes"),
    "control character": (b"trainer: {}\n\x1a", "line 2: there is a control character"),
    "tab": (b"trainer:\n\tmax_epochs: 1\n", "line 2: YAML doesn't allow a tab"),
    "later tab": (b"trainer:\r\n  a: 1\r\n  \tb: 1\r\n", "line 3: YAML doesn't allow a tab"),
    "indentation": (b"trainer:\n  a: 1\n b: 2\n", "line 3"),
    "open quote": (b'trainer:\n  a: "b\n  c: 1\n  d: 1\n', "line 2"),
    "no space": (b"trainer:\n  max_epochs:1\n  devices: 1\n", "line 2: YAML needs a space"),
    "two documents": (b"trainer: {}\n---\ndata: {}\n", "line 2: `---` starts a second"),
    "tag": (b"trainer:\n  devices: !!python/tuple [0]\n", "line 2"),
    "key twice": (b"trainer:\n  a: 1\n  a: 2\n", "line 3: 'a' is given twice, first on line 2"),
    "comma in braces": (b"trainer: {gradient_clip_val: 0,5}", "line 1: a comma splits a number"),
    "Latin-1": (b"trainer:\n  default_root_dir: r\xfcn\n", "line 2: this isn't UTF-8"),
    "UTF-16 without a mark": ("trainer: {}".encode("utf-16-le"), "isn't UTF-8"),
    "too large": (b"trainer: {}\n" + b"#\n" * 500_000, "over 1 MB"),
}


def own_main(*arguments, **options):
    return GuideCLI(PlainModule, PlainData, args=[*arguments], run=False, **options)


@pytest.mark.parametrize("content", AS_SAVED.values(), ids=AS_SAVED)
def test_it_trains_as_a_clean_file_does(content):
    trained = []
    for name, saved in [("my job (1).yaml", content), ("clean.yaml", CLEAN.encode())]:
        Path(name).write_bytes(saved)
        main(["fit", "--config", name])
        trained.append(weights(Spy.trainer.lightning_module))
        (group,) = Spy.trainer.optimizers[0].param_groups
        assert (group["lr"], group["eps"]) == (3e-4, 3e-4)
    assert torch.equal(*trained)
    assert ("my runs/café" / checkpoint(1)).exists()


@pytest.mark.parametrize(("content", "words"), BROKEN.values(), ids=BROKEN)
def test_a_broken_file_is_named(content, words, refusal):
    Path("job.txt").write_bytes(content)
    message = refusal(main, ["fit", "--config", "job.txt"])
    assert message.startswith("job.txt")
    assert words in message


@pytest.mark.parametrize("command", [["fit"], ["tune", "--out=tuned.yaml"], ["profile"]])
def test_each_command_names_a_broken_second_file(command, refusal):
    Path("job.yaml").write_bytes(AS_SAVED["PowerShell"])
    Path("more.yaml").write_text("trainer:\n\tmax_epochs: 1\n", encoding="utf-16")
    message = refusal(main, [*command, "--config=job.yaml", "--config=more.yaml"])
    assert message.startswith("more.yaml, line 2: YAML doesn't allow a tab")


def test_a_bare_trainer_heading_keeps_the_earlier_settings():
    Path("more.yaml").write_text("trainer:\n  # max_epochs: 5\n")
    assert parse_job(["--config", write(job()), "--config=more.yaml"])["trainer"]["max_epochs"] == 1


WAYS_IN = {
    "config": ("trainer:\n", ["--config=part.yaml"], {}),
    "section's flag": ("\n", ["--trainer=part.yaml"], {}),
    "section's key": ("\n", ["--config=outer.yaml"], {}),
    "default": ("trainer:\n", [], {"parser_kwargs": {"default_config_files": ["part.yaml"]}}),
}


@pytest.mark.parametrize(("heading", "arguments", "options"), WAYS_IN.values(), ids=WAYS_IN)
def test_an_own_main_reads_every_file_alike(heading, arguments, options, refusal):
    write({"trainer": "part.yaml"}, "outer.yaml")
    arguments = [*arguments, "--model.model", "tests.command.project.Net"]
    text = heading + "  default_root_dir: café\n"
    Path("part.yaml").write_text(text, encoding="utf-16", newline="\r\n")
    assert Path(own_main(*arguments, **options).trainer.default_root_dir).name == "café"

    Path("part.yaml").write_text(text + "  default_root_dir: b\n", encoding="utf-16")
    message = refusal(own_main, *arguments, **options)
    assert "part.yaml, line 3: 'default_root_dir' is given twice" in message


def test_another_parser_mode_is_not_read_as_yaml():
    Path("job.json").write_text(json.dumps({"model": {"model": named("Net")}}), encoding="utf-16")
    cli = own_main("--config=job.json", parser_kwargs={"parser_mode": "json"})
    assert type(cli.model.model) is Net


def test_other_parsers_in_the_process_are_left_alone():
    parse_job(["--config", write(job())])
    Path("other.yaml").write_text("size: 1\nsize: 2\n")
    parser = ArgumentParser()
    parser.add_argument("--size", type=int)
    assert parser.parse_path("other.yaml").size == 2


class Untyped(Net):
    def __init__(self, dropout=0.1, rate=None, devices=None):
        super().__init__()


def untyped(**arguments):
    return {"model": {"model": named("tests.command.test_saved_configs.Untyped", **arguments)}}


@pytest.mark.parametrize(
    ("parts", "words"),
    [
        ({"model": {"lr": "3,0e-4"}}, "lr: 3,0e-4 is not valid"),
        ({"model": {"optimizer": named("torch.optim.Adam", eps="0,1")}}, "eps: 0,1 is not valid"),
        ({"model": {"optimizer": named("torch.optim.Adam", betas=[0, 9, 0, 99])}}, "Give 2 values"),
        ({"trainer": {"val_check_interval": "0,5"}}, "val_check_interval: 0,5 is not valid"),
        (untyped(dropout="0,5"), "dropout: 0,5 is not valid"),
        (untyped(rate="0,001"), "rate: 0,001 is not valid"),
    ],
)
def test_a_decimal_comma_is_named(parts, words, refusal):
    message = refusal(parse_job, ["--config", write(job(**parts))])
    assert words in message
    assert "decimals with a point" in message


def test_a_list_of_devices_is_no_decimal():
    config = job(**untyped(devices="0,1"), trainer={"devices": "0,1"})
    assert parse_job(["--config", write(config)])["trainer"]["devices"] == "0,1"
