"""The tables that `lit-guide profile` prints."""

from collections.abc import Iterator, Sequence

from rich.table import Table
from rich.text import Text

from lit_guide._practices.table import plain_text
from lit_guide._profiling.costs import Costs
from lit_guide._profiling.parts import PHASES
from lit_guide._profiling.setting import Setting
from lit_guide._profiling.split import Split
from lit_guide.callbacks._support.output import counted

_ROWS = 8
_SMALLEST_DETAIL = 0.03
_SMALLEST_OUTSIDE = 0.1

_Row = Sequence[str]


def render(split: Split, costs: Costs, setting: Setting, traced_steps: int) -> str:
    heading = (
        f"A step takes {_ms(split.total)} ms on {setting.device}, as the mean of "
        f"{counted(split.steps, 'step')}."
    )
    if setting.accumulated_batches > 1:
        heading += f" Each is a batch, and the optimizer runs every {setting.accumulated_batches}."
    unit = "ms of GPU time" if costs.on_gpu else "ms"
    traced = (
        f"Under torch.profiler, {counted(traced_steps, 'further step')} took "
        f"{_ms(costs.step_seconds)} {unit} each. No row includes what it calls."
    )
    blocks = (
        heading,
        _table(("Phase", "ms", "Share"), list(_phase_rows(split))),
        "\n".join(_notes(split)),
        traced,
        _table(("Operator", "Calls", "ms", "Share"), list(_operator_rows(costs))),
        _table(("Module", "Forward ms", "Backward ms", "Share"), list(_layer_rows(costs))),
    )
    return "\n\n".join(block for block in blocks if block)


def _phase_rows(split: Split) -> Iterator[_Row]:
    def row(name: str, seconds: float) -> _Row:
        return name, _ms(seconds), _share(seconds, split.total)

    for phase in PHASES:
        yield row(phase, split.of(phase))
        for part in split.parts(phase):
            if part.detail and split.seconds[part] >= _SMALLEST_DETAIL * split.total:
                yield row(f"  {part.detail}", split.seconds[part])


def _notes(split: Split) -> Iterator[str]:
    for part, seconds in split.pauses.items():
        yield f"Not counted: a single pause of {_ms(seconds)} ms in {part}."
    if split.outside_ratio >= _SMALLEST_OUTSIDE:
        yield (
            f"Not counted: {_ms(sum(split.outside.values()))} ms between these steps, which adds "
            f"{split.outside_ratio:.0%}. The largest part is {split.worst_outside}."
        )


def _operator_rows(costs: Costs) -> Iterator[_Row]:
    for cost in costs.operators[:_ROWS]:
        calls = f"{round(cost.calls, 1):g}"
        yield cost.name, calls, _ms(cost.seconds), _share(cost.seconds, costs.step_seconds)


def _layer_rows(costs: Costs) -> Iterator[_Row]:
    for cost in costs.layers[:_ROWS]:
        name = str(cost.layer) if cost.count == 1 else f"{cost.layer} x{cost.count}"
        times = _ms(cost.forward_seconds), _ms(cost.backward_seconds)
        yield name, *times, _share(cost.seconds, costs.step_seconds)


def _table(header: _Row, rows: list[_Row]) -> str:
    if not rows:
        return ""
    table = Table(box=None, pad_edge=False)
    for index, title in enumerate(header):
        table.add_column(title, justify="right" if index else "left")
    for row in rows:
        # As Text, so that brackets in users' names aren't taken for markup.
        table.add_row(*map(Text, row))
    return plain_text(table)


def _ms(seconds: float) -> str:
    return f"{1e3 * seconds:,.{2 if seconds < 0.1 else 0}f}"


def _share(seconds: float, total: float) -> str:
    return f"{seconds / total:.0%}" if total else "0%"
