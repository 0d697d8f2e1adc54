"""The closing report."""

from lit_guide.callbacks._memory.breakdown import PARTS, Breakdown
from lit_guide.callbacks._memory.sizes import MIB, amount
from lit_guide.callbacks._memory.usage import Usage

_MODULES_SHOWN = 5


def closing_report(usage: Usage, breakdown: Breakdown) -> str:
    most = max(peaks.get("process", 0) for peaks in usage.peaks.values())
    headline = (
        f"Memory: process {usage.latest['process'] / MIB:,.0f} MiB "
        f"({usage.first['process'] / MIB:,.0f} at the start, "
        f"{max(most, usage.first['process']) / MIB:,.0f} at most){_device(usage)}"
    )
    return "\n  ".join([headline, *usage_lines(usage), *breakdown_lines(breakdown)])


def usage_lines(usage: Usage) -> list[str]:
    lines = []
    for key, name in (("process", "the process"), ("allocated", str(usage.device))):
        peaks = [f"{phase} {amount(p[key])}" for phase, p in usage.peaks.items() if key in p]
        if peaks:
            lines.append(f"Peaks of {name}: {', '.join(peaks)}")
    if usage.most_workers:
        size = amount(usage.most_worker_bytes)
        lines.append(f"Loader workers ({usage.most_workers}) are included, with up to {size}")
    return lines


def breakdown_lines(breakdown: Breakdown) -> list[str]:
    """A table with the totals in its first row, and the modules that hold most below."""
    totals = breakdown.totals()
    if not totals:
        return []
    title = "A training step"
    if breakdown.batch_size is not None:
        title += f", batch size {breakdown.batch_size}"
    parts = [part for part in PARTS if part in totals]
    rows = [[title, *parts, "total"], ["  all", *map(amount, totals.values())]]
    rows[1].append(amount(sum(totals.values())))
    for module, size in breakdown.by_module()[:_MODULES_SHOWN]:
        sizes = [breakdown.parts[part][module] for part in parts]
        rows.append([f"  {module}", *(amount(s) if s else "-" for s in sizes), amount(size)])
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = ["  ".join([name.ljust(first), *map(str.rjust, row, widths)]) for name, *row in rows]
    if breakdown.buffer_bytes > 0.01 * sum(totals.values()):
        lines.append(f"Buffers hold another {amount(breakdown.buffer_bytes)}")
    return lines


def _device(usage: Usage) -> str:
    keys = [key for key in usage.latest if key not in ("process", "workers")]
    sizes = ", ".join(f"{key} {usage.latest[key] / MIB:,.0f} MiB" for key in keys)
    return f"; {usage.device} {sizes}" if keys else ""
