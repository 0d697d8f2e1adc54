"""The `lit-guide` command. It imports torch only once it knows that it needs it."""

import argparse
import os
import sys
from collections.abc import Sequence
from importlib import import_module

_COMMANDS = {
    "fit": "train a module on a data module",
    "validate": "score a checkpoint on the validation data",
    "test": "score a checkpoint on the test data",
    "predict": "save a checkpoint's predictions to a file",
    "demo": "train on handwritten digits, and test the best checkpoint",
    "check": "name the mistakes in an unedited training script",
    "explain": "print the page of one of the guard's rules",
    "tune": "measure the speed techniques on a job, and keep those that help",
    "profile": "show where a training step's time goes",
}
# These parse their own arguments, in the `main` of their package's `command` module.
_PACKAGES = {"check": "_checking", "tune": "_tuning", "profile": "_profiling"}
_DEMO_USAGE = "lit-guide demo [--print_config] [--KEY VALUE ...]"
_DEMO_HELP = (
    "Trains a small CNN on scikit-learn's handwritten digits, tests the best checkpoint, and "
    "prints its test_accuracy. The run is saved under lightning_logs. It takes the options of "
    "`lit-guide fit`, such as --trainer.max_epochs 3. --print_config shows the config, as a start "
    "for your own."
)


def main(args: Sequence[str] | None = None) -> int:
    """Runs a command. Exits with 1 if the run fails, and with 2 on bad usage or a bad config."""
    args = list(sys.argv[1:] if args is None else args)
    parser = argparse.ArgumentParser(
        prog="lit-guide",
        description="Train with PyTorch Lightning, with the best practices on by default.",
        epilog="Each command lists its options with --help.",
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in _COMMANDS.items():
        commands.add_parser(name, help=summary)
    command = parser.parse_args(args[:1]).command
    if command == "demo" and {"-h", "--help"}.intersection(args):
        argparse.ArgumentParser(usage=_DEMO_USAGE, description=_DEMO_HELP).parse_args(["--help"])

    if command == "explain":
        return _explain(args[1:])

    # As with `python -m`, so that a config can name classes from the working folder. A checked
    # script gets the path that Python would give it.
    if command != "check" and os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    if command in _PACKAGES:
        return import_module(f"lit_guide.{_PACKAGES[command]}.command").main(args[1:])
    if command == "demo":
        from lit_guide.demo import run_demo

        run_demo(args[1:])
    else:
        from lit_guide.cli import _run_command

        _run_command(args)
    return 0


def _explain(args: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(prog="lit-guide explain", description=_COMMANDS["explain"])
    parser.add_argument("rule", nargs="?", help="a rule's id; without one, the rules are listed")
    rule = parser.parse_args(args).rule

    from lit_guide._command import messages
    from lit_guide.callbacks._guard import pages

    with messages.short_errors():
        print(pages.listing() if rule is None else pages.page(rule), end="")
    return 0


if __name__ == "__main__":
    sys.exit(main())
