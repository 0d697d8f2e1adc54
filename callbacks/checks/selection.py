"""Turns `select` and `ignore` into the checks to run."""

from collections.abc import Sequence

from lit_guide.callbacks._support.errors import InputError, suggestion
from lit_guide.callbacks.checks.mode import GradInEval, TrainModeInEval
from lit_guide.callbacks.checks.rule import Check

CHECKS: dict[str, type[Check]] = {check.rule: check for check in (TrainModeInEval, GradInEval)}


def choose_rules(select: Sequence[str] | None, ignore: Sequence[str]) -> dict[str, list[str]]:
    """Returns each rule to run, with the globs of the modules that it should let pass."""
    chosen: dict[str, list[str]] = {
        _known("select", rule): [] for rule in (CHECKS if select is None else _as_list(select))
    }
    for entry in _as_list(ignore):
        rule, _, glob = entry.partition(":")
        _known("ignore", rule)
        if not glob:
            chosen.pop(rule, None)
        elif rule in chosen:
            chosen[rule].append(glob)
    return chosen


def _as_list(entries: Sequence[str]) -> list[str]:
    return [entries] if isinstance(entries, str) else list(entries)


def _known(argument: str, rule: str) -> str:
    if rule not in CHECKS:
        advice = suggestion(rule, CHECKS) or f" The rules are: {', '.join(CHECKS)}."
        raise InputError(f"{argument} names the unknown rule {rule!r}.{advice}")
    return rule
