"""`lit-guide check`. The script gets a process of its own, so this one needs no torch."""

import argparse
import json
import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import psutil

CLEAN, FOUND, FAILED, INTERRUPTED = 0, 1, 2, 130
RESULT = "result.json"

_USAGE = "lit-guide check [--json FILE] (SCRIPT | -m MODULE) [ARGS ...]"
_DESCRIPTION = (
    "Runs an unedited Lightning script for a few short epochs, and names its mistakes. It stops "
    "when the first fit ends. Lightning writes no checkpoints or logs, but files that the script "
    "itself writes are not intercepted. Everything after SCRIPT or MODULE goes to the script."
)
_EPILOG = "Exit status: 0 clean, 1 error or warning, 2 the script failed or started no Trainer."
# With these, the script would take itself for one rank of a job that is already running.
_RANK_VARIABLES = ("RANK", "LOCAL_RANK", "NODE_RANK", "GROUP_RANK", "WORLD_SIZE")
_ADDRESS_VARIABLES = ("MASTER_ADDR", "MASTER_PORT")


def main(args: Sequence[str]) -> int:
    """Checks the script that the arguments name, and returns the exit status."""
    json_path, target = _parse(args)
    name = target[1] if target[0] == "-m" else target[0]
    if sys.stderr.isatty():
        print(f"Running {name} for a few short epochs.", file=sys.stderr)
    try:
        with TemporaryDirectory(prefix="lit-guide-", ignore_cleanup_errors=True) as scratch:
            result = _run(scratch, target)
    except KeyboardInterrupt:
        return INTERRUPTED
    if text := result["text"]:
        encoding = sys.stdout.encoding or "utf-8"
        print(text.encode(encoding, errors="replace").decode(encoding), flush=True)
    if result["problem"]:
        print(f"error: {name} {result['problem']}.", file=sys.stderr)
    if json_path is not None:
        try:
            json_path.write_text(json.dumps(result["findings"], indent=2) + "\n", encoding="utf-8")
        except OSError as error:
            print(f"error: can't write {json_path}: {error.strerror}.", file=sys.stderr)
            return FAILED
    return result["status"]


def python_command(scratch: str) -> list[str]:
    """What takes the place of `python` in front of the script."""
    start = f"from {__name__} import start_script; start_script()"
    return [sys.executable, "-P", "-c", start, scratch]


def start_script() -> None:
    """Runs in the script's process."""
    _, scratch, *target = sys.argv
    # Before Lightning is imported, so that the project's modules win as they normally do.
    is_module = target[0] == "-m"
    sys.path.insert(0, os.getcwd() if is_module else os.path.dirname(os.path.realpath(target[0])))
    from lit_guide._checking import process

    process.run(scratch, target)


def _parse(args: Sequence[str]) -> tuple[Path | None, list[str]]:
    parser = argparse.ArgumentParser(
        "lit-guide check", _USAGE, _DESCRIPTION, _EPILOG, allow_abbrev=False
    )
    parser.add_argument("--json", metavar="FILE", type=Path, help="also write the findings here")
    # Split by hand, since argparse would look into the script's arguments and drop their "--".
    own = 0
    while own < len(args) and args[own].startswith("-") and args[own] not in ("-m", "--"):
        own += 2 if args[own] == "--json" else 1
    json_path, target = parser.parse_args(args[:own]).json, list(args[own:])
    if target[:1] == ["--"]:
        del target[0]
    if target in ([], ["-m"]):
        parser.error("name a script, as in `lit-guide check train.py`, or a module after -m")
    if target[0] != "-m" and not _is_runnable(target[0]):
        advice = " Leave out the interpreter." if target[0].startswith("python") else ""
        parser.error(f"there is no script {target[0]}.{advice}")
    if target[0].endswith(".ipynb"):
        parser.error("a notebook can't be run. Convert it with `jupyter nbconvert --to script`")
    if json_path is not None:
        if json_path.suffix == ".py":
            parser.error(f"--json would overwrite {json_path}. Give it a file for the findings")
        if json_path.is_dir() or not json_path.parent.is_dir():
            parser.error(f"--json {json_path} must name a file in a folder that exists")
    return json_path, target


def _is_runnable(path: str) -> bool:
    return os.path.isfile(path) or os.path.isfile(os.path.join(path, "__main__.py"))


def _run(scratch: str, target: list[str]) -> dict[str, Any]:
    dropped = (*_RANK_VARIABLES, *_ADDRESS_VARIABLES)
    environment = {name: value for name, value in os.environ.items() if name not in dropped}
    # The second is for scripts that call wandb.init() themselves.
    environment |= {"PYTHONDONTWRITEBYTECODE": "1", "WANDB_MODE": "disabled"}
    sys.stdout.flush()
    child = subprocess.Popen([*python_command(scratch), *target], env=environment)
    earlier = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        child.wait()
    finally:
        signal.signal(signal.SIGTERM, earlier)
        if child.poll() is None:
            kill_children(child.pid)
            child.kill()
            child.wait()
    try:
        return json.loads(Path(scratch, RESULT).read_text(encoding="utf-8"))
    except (OSError, ValueError):
        problem = f"ended abruptly, with status {child.returncode}"
        return {"status": FAILED, "problem": problem, "text": "", "findings": []}


def kill_children(pid: int) -> None:
    """Ends a script's other ranks and loader workers, which would keep its pipes open."""
    with suppress(psutil.Error):
        for child in psutil.Process(pid).children(recursive=True):
            with suppress(psutil.Error):
                child.kill()
