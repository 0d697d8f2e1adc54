"""The manual's code runs as it stands, in a project that has the names which it leaves open."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
import yaml

import lit_guide
from lit_guide import callbacks, testing
from lit_guide.__main__ import _COMMANDS, main
from lit_guide.callbacks._guard import pages
from tests.command.jobs import job, named, write
from tests.command.project import Blobs, Net
from tests.helpers import REPOSITORY, process_environment

PAGES = {path.name: path.read_text(encoding="utf-8") for path in (REPOSITORY / "docs").glob("*.md")}
# These install things, or need data that test_examples.py stands in for, or take minutes.
NOT_RUN = ("sudo ", "pip ", "python examples/", "python benchmarks/")
SCRIPT = """
from tests.callbacks.jobs import Plain, fit
fit(Plain())
"""


class MyModule(lit_guide.GuideModule):
    def __init__(self, **options):
        super().__init__(**options)
        self.net = Net()

    def step(self, batch):
        return torch.nn.functional.cross_entropy(self.net(batch[0]), batch[1])


class MyData(lit_guide.GuideDataModule):
    def load(self, split):
        return None if split == "val" else Blobs(seed=len(split))


class Network(Net):
    def __init__(self):
        super().__init__()
        self.layers[-1] = torch.nn.Linear(8, 10)


class ShortTrainer(pl.Trainer):
    def __init__(self, **options):
        super().__init__(**{"max_epochs": 1, **options})


def blocks(page):
    return re.findall(r"```(python|sh|bash|yaml)\n(.*?)```", PAGES[page], flags=re.DOTALL)


@pytest.fixture
def names(monkeypatch):
    """Sets up the project, and returns what a page takes for granted."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "argv", ["main.py", "fit", "--trainer.max_epochs=1"])
    config = job(model={"model": named("tests.test_docs.Network"), "num_classes": 10})
    del config["trainer"]["callbacks"]
    write(config)
    Path("train.py").write_text(SCRIPT)
    main(["fit", "--config", "job.yaml", "--trainer.default_root_dir=earlier"])
    next(Path("earlier").rglob("best.ckpt")).rename("best.ckpt")
    return {
        **{name: getattr(lit_guide, name) for name in lit_guide.__all__},
        "__name__": "__main__",
        "Trainer": ShortTrainer,
        "MyModule": MyModule,
        "MyData": MyData,
        "MyDataModule": MyData,
        "PhotoFolder": lambda folder: Blobs(),
        "build_network": Network,
        "network": Network(),
        "model": MyModule(),
        "data": MyData(),
    }


def run_python_block(code, names):
    # tune's own tests run its trials; here one is enough.
    code = code.replace("overrides=", "techniques=['fused'], budget=60, overrides=")
    before = set(names)
    exec(code, names)
    for name in names.keys() - before:
        if name.startswith("test_"):
            names[name]()
        elif isinstance(names[name], type) and issubclass(names[name], pl.LightningDataModule):
            assert len(names[name]().train_dataloader())


def run_shell_block(code):
    """Has the shell expand the block, and runs the commands in this process, which is quicker."""
    if any(line.startswith(NOT_RUN) for line in code.splitlines()):
        return
    if code.startswith("LIT_GUIDE=1"):
        path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        environment = {**process_environment(), "PATH": path}
        done = subprocess.run(code, shell=True, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        assert "Guard" in done.stdout
        return
    code = re.sub(
        r"srun |torchrun .* -m lit_guide \\\n", lambda m: "lit-guide" * ("-m" in m[0]), code
    )
    echoed = subprocess.check_output(["bash", "-c", code.replace("lit-guide", "echo")], text=True)
    for arguments in map(shlex.split, echoed.splitlines()):
        extra = ["--techniques=fused", "--budget=60"] if arguments[0] == "tune" else []
        one_process = ["--trainer.num_nodes=1", "--trainer.devices=1", "--trainer.max_epochs=1"]
        assert main([*arguments, *extra, *one_process]) == 0, arguments


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", sorted(page for page in PAGES if blocks(page) and page != "examples.md")
)
def test_a_pages_code_runs(page, names):
    for language, code in blocks(page):
        if language == "python":
            run_python_block(code, names)
        elif language == "yaml":
            write(yaml.safe_load(code), "page.yaml")
            assert main(["fit", "--config", "page.yaml", "--trainer.max_epochs=1"]) == 0
        else:
            run_shell_block(code)


def test_the_api_page_lists_exactly_the_public_names():
    first_cells = re.findall(r"^\| \[(.*?)\]", PAGES["api.md"], flags=re.MULTILINE)
    listed = {name for cell in first_cells for name in re.findall(r"`(.*?)`", cell)}
    assert listed == {*lit_guide.__all__, *callbacks.__all__, *testing.__all__, *_COMMANDS}


def test_the_practices_name_rules_that_exist():
    rows = [line.split("|") for line in PAGES["practices.md"].split("\n## ")[0].splitlines()]
    rules = {rule for row in rows if len(row) > 3 for rule in re.findall(r"`([a-z-]+)`", row[3])}
    assert len(rules) > 10
    assert [rule for rule in rules if rule not in pages.listing()] == []


def test_links_lead_to_files_and_headings():
    def headings(text):
        titles = re.findall(r"^#+ (.*)", text, flags=re.MULTILINE)
        return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}

    for page in (REPOSITORY / "README.md", *(REPOSITORY / "docs").glob("*.md")):
        links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8"))
        for file, heading in links:
            target = page.parent / file if file else page
            assert target.exists(), f"{page.name} links to {file}"
            if heading:
                assert heading in headings(target.read_text(encoding="utf-8")), (page.name, heading)
