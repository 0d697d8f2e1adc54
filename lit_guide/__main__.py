"""The `lit-guide` command. It imports torch only once it knows that it needs it."""

import argparse
import os
import sys
from collections.abc import Sequence

_COMMANDS = {
    "fit": "train a module on a data module",
    "validate": "score a checkpoint on the validation data",
    "test": "score a checkpoint on the test data",
    "predict": "save a checkpoint's predictions to a file",
    "demo": "train on handwritten digits, and test the best checkpoint",
}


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

    # As with `python -m`, so that a config can name classes from the working folder.
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    if command == "demo":
        from lit_guide.demo import run_demo

        run_demo(args[1:])
    else:
        from lit_guide.cli import GuideCLI

        GuideCLI(args=args, parser_kwargs={"prog": "lit-guide"})
    return 0


if __name__ == "__main__":
    sys.exit(main())
