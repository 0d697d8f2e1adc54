"""Each rule's page is complete and current, and its examples do what it says."""

import re
import textwrap
from pathlib import Path

import pytest
import torch

from lit_guide.callbacks import Guard
from lit_guide.callbacks._guard import pages
from lit_guide.callbacks._guard.selection import all_checks
from tests.helpers import REPOSITORY, run_python

QUIET = "logger=False, enable_progress_bar=False, enable_model_summary=False"
NEED_PROCESSES = [rule for rule, c in all_checks().items() if "devices=2" in c.__doc__]


def program(example):
    return pages.PREAMBLE.replace("**options).fit", f"{QUIET}, **options).fit") + example


@pytest.mark.parametrize("rule", all_checks())
def test_a_page_has_every_section(rule):
    assert list(pages.sections(all_checks()[rule])) == ["", *pages.SECTIONS]


def test_the_pages_in_the_docs_are_current():
    written = {p.name: p.read_text(encoding="utf-8") for p in (REPOSITORY / "docs/rules").iterdir()}
    assert written == pages.all_pages(), "run: make docs"


@pytest.mark.parametrize("section", ["Failing", "Fixed"])
@pytest.mark.parametrize("rule", [rule for rule in all_checks() if rule not in NEED_PROCESSES])
def test_only_the_failing_example_draws_the_finding(rule, section, monkeypatch):
    guard = Guard(raise_on=None)
    monkeypatch.setattr("lit_guide.callbacks.Guard", lambda: guard)
    torch.manual_seed(0)
    Path("example.py").write_text(program(pages.sections(all_checks()[rule])[section]))
    code = compile(Path("example.py").read_text(), "example.py", "exec")
    if (rule, section) == ("device-mismatch", "Failing"):
        with pytest.raises(RuntimeError, match="device"):
            exec(code, {"__name__": "example"})
    else:
        exec(code, {"__name__": "example"})
    found = {finding.rule for finding in guard.findings if finding.severity != "hint"}
    assert rule in found if section == "Failing" else not found, guard.findings


@pytest.mark.slow
def test_the_examples_that_need_two_processes():
    cases = [(rule, section) for rule in NEED_PROCESSES for section in ("Failing", "Fixed")]
    examples = (
        f'print("== {rule} {section}", flush=True)\n{pages.sections(all_checks()[rule])[section]}\n'
        for rule, section in cases
    )
    body = textwrap.indent("".join(examples), "    ")
    # Forking starts each pair of ranks without importing torch again.
    body = body.replace("devices=2", 'devices=2, strategy="ddp_fork"')
    Path("examples.py").write_text(program(f'\nif __name__ == "__main__":\n    pass\n{body}'))
    done = run_python("examples.py")
    assert done.returncode == 0, done.stderr
    for (rule, section), output in zip(cases, done.stdout.split("== ")[1:], strict=True):
        found = set(re.findall(r"(?:warning|error)\[([\w-]+)\]", output))
        assert rule in found if section == "Failing" else not found, output
