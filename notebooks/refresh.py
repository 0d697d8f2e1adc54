"""Runs notebooks and stores their outputs: `python notebooks/refresh.py [FILE ...]`."""

import os
import sys
import tempfile
from pathlib import Path

import nbformat
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import AsyncKernelManager
from nbclient import NotebookClient

NOTEBOOKS = sorted(Path(__file__).parent.glob("*.ipynb"))


def client_for(notebook: nbformat.NotebookNode) -> NotebookClient:
    """A client whose kernel is this Python, whatever kernels are installed."""
    manager = AsyncKernelManager(kernel_spec_manager=KernelSpecManager(kernel_dirs=[]))
    client = NotebookClient(notebook, km=manager, timeout=240, record_timing=False)
    client.owns_km = True
    return client


def kernel_options(folder: str | Path) -> dict:
    """Keeps what a kernel writes in the folder, and the user's IPython profile out of it."""
    return {"cwd": str(folder), "env": {**os.environ, "IPYTHONDIR": str(Path(folder, ".ipython"))}}


def execute(path: Path) -> nbformat.NotebookNode:
    """The notebook with new outputs, from a run in a temporary folder."""
    with tempfile.TemporaryDirectory() as folder:
        notebook = client_for(nbformat.read(path, as_version=4)).execute(**kernel_options(folder))
    for cell in notebook.cells:
        _join_prints(cell.get("outputs", []))
    return notebook


def _join_prints(outputs: list[nbformat.NotebookNode]) -> None:
    """As Jupyter does. nbclient's own option would put stdout before earlier stderr."""
    for place in range(len(outputs) - 1, 0, -1):
        if "name" in outputs[place] and outputs[place].name == outputs[place - 1].get("name"):
            outputs[place - 1].text += outputs.pop(place).text


if __name__ == "__main__":
    for path in map(Path, sys.argv[1:] or NOTEBOOKS):
        nbformat.write(execute(path), path)
