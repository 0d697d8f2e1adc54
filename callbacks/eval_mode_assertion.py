"""Stops a run that evaluates in train mode or with gradients."""

from collections.abc import Sequence

from lit_guide.callbacks._guard.runner import CheckRunner


class EvalModeAssertion(CheckRunner):
    """Raises `GuardError` on the rules train-mode-in-eval and grad-in-eval.

    It covers Lightning's validation, test and predict, and evaluation loops written by hand in a
    hook or a callback. It doesn't take the place of a `Guard`.

    Args:
        ignore: What to let pass, each as "rule", or as "rule:module.glob" for some layers only.
    """

    def __init__(self, ignore: Sequence[str] = ()) -> None:
        super().__init__("warning", ("train-mode-in-eval", "grad-in-eval"), ignore)
