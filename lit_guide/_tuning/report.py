"""The result of tuning, as a table, an overlay config and a chart."""

import io
import math
import sys
import textwrap
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from lit_guide._tuning.gains import Gain
from lit_guide._tuning.search import Row
from lit_guide.callbacks._support.errors import SaveError
from lit_guide.callbacks._support.output import encodable
from lit_guide.callbacks._support.writing import write_whole

_COLUMNS = ("technique", "gain (95% range)", "step", "memory", "pays back", "verdict")


@dataclass(frozen=True)
class Tuning:
    """What `tune` found.

    Attributes:
        overlay: The adopted settings, as a config to give after the job's.
        adopted: Their names.
        gain: Their speed-up, with `ratio`, `low` and `high`. None if nothing was adopted.
        rows: The table.
        conditions: The hardware and the versions that it was measured with.
    """

    overlay: dict[str, Any]
    adopted: tuple[str, ...]
    gain: Gain | None
    rows: tuple[Row, ...] = field(repr=False)
    conditions: str

    @property
    def summary(self) -> str:
        if self.gain is None:
            return "Nothing was measurably faster than the job as it is."
        return f"Adopted {' + '.join(self.adopted)}: {self.gain} the job's training speed."


def print_table(tuning: Tuning) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for name in _COLUMNS:
        is_text = name in ("technique", "verdict")
        table.add_column(name, justify="left" if is_text else "right", no_wrap=not is_text)
    for row in tuning.rows:
        table.add_row(*map(_printable, _cells(row)), style="bold" if row.is_adopted else None)
    # A log file has no width, and a verdict should stay on one line there.
    width = None if sys.stdout.isatty() else 400
    console = Console(width=width, highlight=False, force_jupyter=False)
    with console.capture() as drawn:
        console.print(table)
    print("\n".join(line.rstrip() for line in drawn.get().splitlines()))
    notes = [tuning.conditions, tuning.summary]
    if any(row.technique.startswith(f"{row.over} + ") for row in tuning.rows):
        notes.insert(0, "The gain of A + B is over A.")
    console.print(_printable("\n".join(["", *notes])), soft_wrap=True)


def overlay_text(tuning: Tuning) -> str:
    lines = ["Written by lit-guide tune. Give it after the job's own config.", tuning.conditions]
    lines += [tuning.summary, ""]
    for row in tuning.rows:
        name, gain, step, memory, payback, verdict = _cells(row)
        is_added = gain and row.over != "the job"
        parts = [f"{gain} over {row.over}" if is_added else gain, step, memory]
        parts += [payback and f"pays back {payback}", verdict]
        lines.append(f"{name}: {', '.join(filter(None, parts))}")
    wrapped = (
        part
        for line in lines
        for part in textwrap.wrap(_plain(line), 98, subsequent_indent="  ") or [""]
    )
    comments = "".join(f"# {line}".rstrip() + "\n" for line in wrapped)
    return comments + yaml.safe_dump(tuning.overlay, sort_keys=False)


def chart_bytes(tuning: Tuning, suffix: str) -> bytes:
    from matplotlib.figure import Figure

    rows = [row for row in tuning.rows if not row.verdict.startswith("not tried")]
    figure = Figure(figsize=(9, 1.6 + 0.4 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for place, row in enumerate(rows):
        end = 0.0
        if row.measurement is not None:
            gain = row.measurement.gain
            errors = [[gain.ratio - gain.low], [gain.high - gain.ratio]]
            colour = "tab:green" if row.is_adopted else "silver"
            axes.barh(place, gain.ratio, xerr=errors, color=colour, capsize=3)
            end = gain.high
        note = textwrap.shorten(_plain(row.verdict), 60)
        axes.text(end, place, f"  {note}", va="center", fontsize="small", parse_math=False)
    axes.axvline(1, color="black", linewidth=0.8, zorder=0)
    axes.set_yticks(range(len(rows)), [row.technique for row in rows])
    axes.set(xlim=(0, 1.5 * axes.get_xlim()[1]), ylim=(len(rows) - 0.5, -0.5))
    axes.set_xlabel("speed-up, with its 95% range; that of A + B is over A")
    axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(f"{tuning.summary}\n{tuning.conditions}", fontsize="small", parse_math=False)
    content = io.BytesIO()
    figure.savefig(content, format=suffix.removeprefix(".").lower(), dpi=150)
    return content.getvalue()


def replace_file(path: Path, content: bytes) -> None:
    """An earlier file stays whole until the new one is."""
    try:
        if path.exists() and not path.is_file():
            # A device or a pipe, such as /dev/stdout.
            path.write_bytes(content)
        else:
            write_whole(str(path.absolute()), lambda file: file.write(content))
    except OSError as error:
        raise SaveError(
            f"Can't write {path}: {error.__cause__ or error}. The table shows what was adopted."
        ) from error


def _cells(row: Row) -> list[str]:
    figures = ["", "", ""]
    if (measured := row.measurement) is not None:
        milliseconds = 1e3 * measured.step_seconds
        step = f"{milliseconds:.0f} ms" if milliseconds >= 100 else f"{milliseconds:#.3g} ms"
        figures = [str(measured.gain), step, f"{measured.memory_bytes / 2**20:,.0f} MiB"]
    payback = ""
    if row.payback_steps is not None:
        payback = "never" if row.payback_steps == math.inf else f"in {row.payback_steps:,} steps"
    return [row.technique, *figures, payback, row.verdict]


def _plain(text: str) -> str:
    """An error's message may hold anything, and a line break would end a comment."""
    return "".join(character if character.isprintable() else " " for character in text)


def _printable(text: str) -> Text:
    lines = "\n".join(map(_plain, text.split("\n")))
    return Text(encodable(lines, sys.stdout))
