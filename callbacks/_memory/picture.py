"""Draws memory over time, and the breakdown."""

from importlib.util import find_spec
from typing import Any

import numpy as np

from lit_guide.callbacks._memory.breakdown import PARTS, Breakdown
from lit_guide.callbacks._memory.sizes import GIB, KIB, MIB, amount
from lit_guide.callbacks._memory.usage import Usage
from lit_guide.callbacks._support.errors import InputError

# Told apart with any kind of colour vision.
_PART_COLOURS = dict(zip(PARTS, ("#0072B2", "#56B4E9", "#009E73", "#E69F00"), strict=True))
_LINES = {
    "process": ("process", "#333333"),
    "workers": ("of that, loader workers", "#999999"),
    "allocated": ("device, allocated", "#0072B2"),
    "reserved": ("device, reserved", "#56B4E9"),
}
_MODULES_SHOWN = 8
_LONGEST_LABEL = 40


def draw(usage: Usage, breakdown: Breakdown, ax: Any) -> tuple[Any, Any]:
    if find_spec("matplotlib") is None:
        raise ModuleNotFoundError("MemoryReport.plot needs matplotlib. Run: pip install matplotlib")
    from matplotlib import pyplot
    from matplotlib.axes import Axes

    if ax is None:
        panels = 2 if breakdown.totals() else 1
        _, ax = pyplot.subplots(1, panels, figsize=(6.5 * panels, 4.5), layout="constrained")
    axes = list(np.ravel(np.array(ax, dtype=object)))
    if len(axes) not in (1, 2) or not all(isinstance(one, Axes) for one in axes):
        raise InputError(
            "ax must be one matplotlib Axes, for memory over time, or two, to add the breakdown. "
            "For example: _, ax = plt.subplots(1, 2)."
        )
    _draw_history(axes[0], usage)
    if len(axes) == 2 and breakdown.totals():
        _draw_breakdown(axes[1], breakdown)
    return axes[0].figure, ax


def _draw_history(ax: Any, usage: Usage) -> None:
    unit, name = _unit(max(max(sample.sizes.values()) for sample in usage.history))
    is_fit = "training" in usage.peaks
    # Outside `fit` there are no training batches to count.
    points = [(s.batches if is_fit else n, s.sizes) for n, s in enumerate(usage.history, 1)]
    for key, (label, colour) in _LINES.items():
        if any(key in sizes for _, sizes in points):
            heights = [sizes.get(key, 0) / unit for _, sizes in points]
            marker = "." if len(points) < 20 else None
            ax.plot([x for x, _ in points], heights, color=colour, label=label, marker=marker)
    key = "allocated" if "allocated" in usage.latest else "process"
    styles = (("--", "#D55E00"), (":", "#CC79A7"))
    for (phase, peaks), (style, colour) in zip(usage.peaks.items(), styles, strict=False):
        if key in peaks:
            label = f"peak in {phase}: {amount(peaks[key])}"
            ax.axhline(peaks[key] / unit, linestyle=style, color=colour, label=label)
    ax.set(title="Memory over time", xlabel="training batches" if is_fit else "sample", ylabel=name)
    ax.set_ylim(0, 1.05 * ax.get_ylim()[1])
    ax.locator_params(axis="x", integer=True)
    _finish(ax, grid="y")


def _draw_breakdown(ax: Any, breakdown: Breakdown) -> None:
    totals, ranked = breakdown.totals(), breakdown.by_module()
    rows = [[module] for module, _ in ranked[:_MODULES_SHOWN]]
    labels = [m if len(m) <= _LONGEST_LABEL else f"...{m[3 - _LONGEST_LABEL :]}" for (m,) in rows]
    if rest := [module for module, _ in ranked[_MODULES_SHOWN:]]:
        rows, labels = [*rows, rest], [*labels, f"{len(rest)} more"]
    sizes = {p: np.array([sum(breakdown.parts[p][m] for m in r) for r in rows]) for p in totals}
    unit, name = _unit(max(np.sum(list(sizes.values()), axis=0), default=0))
    ends = np.zeros(len(rows))
    for part, total in totals.items():
        label, widths = f"{part}: {amount(total)}", sizes[part] / unit
        ax.barh(range(len(rows)), widths, left=ends, color=_PART_COLOURS[part], label=label)
        ends = ends + widths
    # A module's name is the user's text, and no formula.
    ax.set_yticks(range(len(rows)), labels, parse_math=False)
    ax.invert_yaxis()
    ax.set(title=f"A training step: {amount(sum(totals.values()))}", xlabel=name)
    ax.set_xlim(0, 1.05 * max(ends, default=0) or 1)
    _finish(ax, grid="x")


def _finish(ax: Any, grid: str) -> None:
    ax.spines[["top", "right"]].set_visible(False)
    ax.grid(axis=grid, alpha=0.3)
    ax.set_axisbelow(True)
    ax.legend(loc="upper center", bbox_to_anchor=(0.5, -0.15), ncols=2, frameon=False)


def _unit(most_bytes: float) -> tuple[int, str]:
    units = ((GIB, "GiB"), (MIB, "MiB"))
    return next((unit for unit in units if most_bytes >= 2 * unit[0]), (KIB, "KiB"))
