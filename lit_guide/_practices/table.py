"""The table of settings that a run starts with."""

import io
from dataclasses import dataclass

from rich.console import Console
from rich.table import Table
from rich.text import Text


@dataclass(frozen=True)
class Row:
    """One setting, its value, and where that came from."""

    name: str
    value: str
    source: str


def render(rows: list[Row]) -> str:
    table = Table("Setting", "Value", "From", box=None, pad_edge=False, padding=(0, 1))
    for row in rows:
        # As Text, so that brackets in users' names aren't taken for markup.
        table.add_row(Text(row.name), Text(row.value), Text(row.source))
    return plain_text(table)


def plain_text(table: Table) -> str:
    # Wide enough never to wrap: a row stays one line, for a terminal to fold or for grep to find.
    buffer = io.StringIO()
    Console(file=buffer, width=1000, color_system=None, force_jupyter=False).print(table)
    return "\n".join(line.rstrip() for line in buffer.getvalue().splitlines())
