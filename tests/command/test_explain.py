"""`lit-guide explain`."""

import pytest

from lit_guide.__main__ import main
from tests.helpers import REPOSITORY


def test_it_prints_the_rules_page(capsys):
    assert main(["explain", "grad-in-eval"]) == 0
    page = (REPOSITORY / "docs/rules/grad-in-eval.md").read_text(encoding="utf-8")
    assert capsys.readouterr().out == page


def test_without_a_rule_it_lists_them(capsys):
    assert main(["explain"]) == 0
    listed = {line.split()[0] for line in capsys.readouterr().out.splitlines()}
    assert listed == {page.stem for page in (REPOSITORY / "docs/rules").iterdir()} - {"README"}


def test_an_unknown_rule_is_bad_usage_and_gets_the_nearest(capsys):
    with pytest.raises(SystemExit) as stopped:
        main(["explain", "grad-in-evel"])
    assert stopped.value.code == 2
    assert "Did you mean 'grad-in-eval'" in capsys.readouterr().err
