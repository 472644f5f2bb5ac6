"""The benchmark's rows as a table and a plot."""

import os
import platform
import re
import sqlite3
import statistics
from importlib import metadata
from pathlib import Path

DOCS = Path(__file__).resolve().parents[2] / "docs"
_PACKAGES = ["numpy", "cpprb", "stable-baselines3", "torchrl", "torch", "ray", "TransferQueue", "trinity-rft"]


def _figure(values, unit):
    value = statistics.median(values)
    return f"{float(f'{value:.3g}'):,g} {unit}".replace(" records/s", "/s")


def table(rows):
    lines = [
        "| Work | Rollstore | Beside | Their figure | Ratio (range) | Target |",
        "|---|--:|---|--:|--:|---|",
    ]
    for row, previous in zip(rows, [None, *rows], strict=False):
        ours = ["", ""] if previous and previous.work == row.work else [row.work, _figure(row.ours, row.unit)]
        if row.failure:
            cells = [f"cannot run: {row.failure}", "", ""]
        else:
            spread = f" ({min(row.ratios):.2f}-{max(row.ratios):.2f})" if len(row.ratios) > 1 else ""
            bound = f"{'at most' if row.is_cost else 'at least'} {row.target:g}" if row.target else ""
            verdict = bound and f"{bound}: {'met' if row.met else '**missed**'}"
            cells = [_figure(row.theirs, row.unit), f"{row.ratio:.2f}{spread}", verdict]
        lines.append(f"| {' | '.join([*ours, row.beside, *cells])} |")
    return "\n".join(lines)


def machine():
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in _PACKAGES)
    return (
        f"Measured on {os.cpu_count()} cores ({model[1] if model else platform.machine()}), "
        f"{platform.system()}, Python {platform.python_version()}, SQLite {sqlite3.sqlite_version}, "
        f"{versions}."
    )


def plot(rows, path):
    from matplotlib.figure import Figure

    rows = [row for row in rows if not row.is_cost and not row.failure][::-1]
    figure = Figure(figsize=(10, 0.3 * len(rows) + 1), layout="constrained")
    axes = figure.subplots()
    for place, row in enumerate(rows):
        colour = "#2a78b5" if row.ratio >= 1 else "#d9822b"
        axes.barh(place, row.ratio - 1, left=1, color=colour, height=0.6)
        axes.plot([min(row.ratios), max(row.ratios)], [place, place], color="#333333", linewidth=1)
        if row.target:
            axes.plot(row.target, place, marker="D", markersize=5, color="black", markerfacecolor="white")
    axes.set_xscale("log")
    ticks = [0.25, 0.5, 1, 2, 4, 8, 16]
    axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    axes.minorticks_off()
    axes.set_yticks(range(len(rows)), [f"{row.work}: {row.beside}" for row in rows], fontsize=9)
    axes.set_ylim(-0.7, len(rows) - 0.3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xlabel("Rollstore's speed over theirs (line: range, diamond: target)")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def update_docs(part, rows):
    page = DOCS / "performance.md"
    for name, text in (("machine", machine()), (part, table(rows))):
        mark = f"<!-- {name} -->"
        before, _, after = page.read_text().split(mark)
        page.write_text(f"{before}{mark}\n\n{text}\n\n{mark}{after}")
    if part == "loops":
        plot(rows, DOCS / "performance.png")
