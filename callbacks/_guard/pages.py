"""Each rule's page, made from its check's docstring.

The docstring starts with one line that says what was seen. Its sections follow, each a heading on
a line of its own with an indented body: "Why it matters:", "Failing:", "Fixed:", "Stays quiet on:"
and "Known false alarms and misses:". The two examples continue `PREAMBLE`, and run as tests.

`python -m lit_guide.callbacks._guard.pages docs/rules` writes the pages.
"""

import inspect
import re
import sys
import textwrap
from importlib import import_module
from pathlib import Path

from lit_guide.callbacks._guard.check import Check
from lit_guide.callbacks._guard.selection import all_checks, known_rule

SECTIONS = (
    "Why it matters",
    "Failing",
    "Fixed",
    "Stays quiet on",
    "Known false alarms and misses",
)
PREAMBLE = """\
import lightning.pytorch as pl
import torch
import torchmetrics
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from lit_guide.callbacks import Guard


def samples(size):
    inputs = torch.randn(size, 4)
    return TensorDataset(inputs, inputs[:, :3].argmax(1))


class Base(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Dropout(0.2), nn.Linear(16, 3))

    def forward(self, x):
        return self.net(x)

    def loss(self, batch):
        return F.cross_entropy(self(batch[0]), batch[1])

    def training_step(self, batch):
        return self.loss(batch)

    def validation_step(self, batch):
        self.log("val_loss", self.loss(batch), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)


def fit(model, train=None, val=None, callbacks=(), **options):
    if train is None:
        train = DataLoader(samples(64), batch_size=8, shuffle=True)
    if val is None:
        val = DataLoader(samples(32), batch_size=8)
    options = {"max_epochs": 3, "accelerator": "cpu", "devices": 1, **options}
    pl.Trainer(callbacks=[Guard(), *callbacks], **options).fit(model, train, val)
"""


def sections(check: type[Check]) -> dict[str, str]:
    """The docstring's parts by heading. The text before the first is under ""."""
    headings = "|".join(SECTIONS)
    opening, *rest = re.split(rf"^({headings}):\n", inspect.getdoc(check) or "", flags=re.M)
    bodies = (textwrap.dedent(body).strip() for body in rest[1::2])
    return {"": opening.strip(), **dict(zip(rest[::2], bodies, strict=True))}


def page(rule: str) -> str:
    check = all_checks()[known_rule("explain", rule)]
    parts = sections(check)
    blocks = [f"# {rule} ({check.severity})", parts.pop("")]
    for heading, body in parts.items():
        is_code = heading in ("Failing", "Fixed")
        blocks += [f"## {heading}", f"```python\n{body}\n```" if is_code else body]
    blocks.append(
        "In the examples, `Base` is a small classifier and `fit` trains it under a `Guard`. "
        "The index of the rules has their code."
    )
    return "\n\n".join(blocks) + "\n"


def index() -> str:
    families: dict[str, list[str]] = {}
    for rule, check in all_checks().items():
        family = import_module(check.__module__.rpartition(".")[0]).__doc__ or ""
        row = f"| [{rule}]({rule}.md) | {check.severity} | {_summary(check)} |"
        families.setdefault(family.rstrip("."), []).append(row)
    blocks = ["# Rules", "`lit-guide explain RULE` prints a rule's page. `make docs` writes them."]
    for family, rows in families.items():
        header = "| rule | level | what was seen |\n| --- | --- | --- |"
        blocks += [f"## {family}", "\n".join([header, *rows])]
    blocks += ["## The code that the examples continue", f"```python\n{PREAMBLE}```"]
    return "\n\n".join(blocks) + "\n"


def listing() -> str:
    width = max(map(len, all_checks()))
    return "".join(f"{rule:{width}}  {_summary(check)}\n" for rule, check in all_checks().items())


def _summary(check: type[Check]) -> str:
    return sections(check)[""].splitlines()[0]


def all_pages() -> dict[str, str]:
    """The text of each page, by file name."""
    return {"README.md": index(), **{f"{rule}.md": page(rule) for rule in all_checks()}}


if __name__ == "__main__":
    for name, text in all_pages().items():
        Path(sys.argv[1], name).write_text(text, encoding="utf-8")
