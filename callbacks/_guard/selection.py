"""Finds the checks, and turns `select` and `ignore` into those to run."""

import pkgutil
from collections.abc import Iterable, Sequence
from functools import cache
from importlib import import_module
from typing import Any

from lit_guide.callbacks import checks
from lit_guide.callbacks._guard.check import Check
from lit_guide.callbacks._support.errors import InputError, suggestion


@cache
def all_checks() -> dict[str, type[Check]]:
    """Every check under `checks/`, by its rule's id. Adding a rule takes no list to update."""
    found = {}
    for entry in pkgutil.walk_packages(checks.__path__, f"{checks.__name__}."):
        for value in vars(import_module(entry.name)).values():
            if isinstance(value, type) and issubclass(value, Check) and "rule" in vars(value):
                found[value.rule] = value
    return found


def choose_rules(select: Sequence[str] | None, ignore: Sequence[str]) -> dict[str, list[str]]:
    """Returns each rule to run, with the globs of the modules that it should let pass."""
    chosen: dict[str, list[str]] = {
        known_rule("select", rule): []
        for rule in (all_checks() if select is None else _as_list("select", select))
    }
    for entry in _as_list("ignore", ignore):
        rule, _, glob = entry.partition(":")
        known_rule("ignore", rule)
        if not glob:
            chosen.pop(rule, None)
        elif rule in chosen:
            chosen[rule].append(glob)
    return chosen


def _as_list(argument: str, entries: Any) -> list[str]:
    if entries is None:
        return []
    is_several = isinstance(entries, Iterable) and not isinstance(entries, str)
    listed = list(entries) if is_several else [entries]
    if not all(isinstance(entry, str) for entry in listed):
        raise InputError(
            f'{argument}={entries!r} is not valid. List ids of rules, such as ["grad-in-eval"].'
        )
    return listed


def known_rule(argument: str, rule: str) -> str:
    if rule not in all_checks():
        advice = suggestion(rule, all_checks()) or f" The rules are: {', '.join(all_checks())}."
        raise InputError(f"{argument} names the unknown rule {rule!r}.{advice}")
    return rule
