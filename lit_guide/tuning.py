"""`lit-guide tune` from Python."""

import os
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lit_guide._tuning.report import Tuning

__all__ = ["tune"]

DEFAULT_BUDGET_SECONDS = 180
_Config = str | os.PathLike[str] | Mapping[str, Any]


def tune(
    config: _Config | Sequence[_Config],
    out: str | os.PathLike[str] | None = None,
    *,
    overrides: Sequence[str] = (),
    budget: float = DEFAULT_BUDGET_SECONDS,
    techniques: Sequence[str] | None = None,
    allow_nondeterminism: bool = False,
    chart: str | os.PathLike[str] | None = None,
) -> "Tuning":
    """Measures the speed techniques on a job, prints the table, and keeps those that help.

    Args:
        config: The job, as for `lit-guide fit`: a YAML file, its content as a dict, or several.
        out: Where to write the overlay config. None writes nothing.
        overrides: Further arguments of `fit`, such as ["--data.batch_size", "64"].
        budget: The longest that it may take, in seconds.
        techniques: Those to try, of "workers", "precision", "channels_last", "fused", "tf32",
            "pin_memory", "cudnn_benchmark" and "compile". None is all of them.
        allow_nondeterminism: Also adopt what keeps a run from repeating exactly.
        chart: A .png, .svg or .pdf file for a chart of the table. It needs matplotlib.

    Returns:
        The `overlay` as a dict, the names of what was `adopted`, its `gain`, and the `rows`.

    Raises:
        ValueError: An argument or the config is not valid.
        RuntimeError: The job fails as it stands.
    """
    started = time.monotonic()

    from lit_guide._tuning.session import Request, run_tuning
    from lit_guide._tuning.techniques import FAMILIES

    with tempfile.TemporaryDirectory(prefix="lit-guide-") as folder:
        files = (
            _as_file(part, Path(folder, f"config_{n}.yaml"))
            for n, part in enumerate(_listed(config))
        )
        request = Request(
            args=[*(f"--config={file}" for file in files), *map(str, _listed(overrides))],
            out=None if out is None else Path(out),
            chart=None if chart is None else Path(chart),
            budget_seconds=budget,
            families=FAMILIES if techniques is None else _listed(techniques),
            allow_nondeterminism=allow_nondeterminism,
        )
        return run_tuning(request, started)


def _listed(given: Any) -> list[Any]:
    return list(given) if isinstance(given, list | tuple | set) else [given]


def _as_file(config: Any, path: Path) -> str:
    import yaml

    from lit_guide.callbacks._support.errors import InputError

    if isinstance(config, str | os.PathLike):
        return os.fspath(config)
    problem = f"config is a {type(config).__name__}"
    if isinstance(config, Mapping):
        try:
            path.write_text(yaml.safe_dump(dict(config), sort_keys=False), encoding="utf-8")
            return str(path)
        except yaml.representer.RepresenterError as error:
            problem = f"config holds a {type(error.args[1]).__name__}"
    raise InputError(
        f"{problem}, but each trial builds the job anew. Give a YAML file, or a dict of plain "
        "values that names classes by class_path."
    )
