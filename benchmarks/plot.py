"""Plots memory against time from a benchmark's JSON: `python -m benchmarks.plot FILE.json`."""

import argparse
import json
import math
from collections import defaultdict
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

_STYLES = {
    "autochunk": {"label": "AutoChunk", "color": "#0b6e99", "marker": "o", "linestyle": "-"},
    "eager": {"label": "PyTorch eager", "color": "#c0392b", "marker": "s"},
    "torch.compile": {"label": "torch.compile", "color": "#e08e0b", "marker": "^"},
    "switch": {"label": "the library's own switch", "color": "#6c757d", "marker": "D"},
}


def _draw(axes: Any, rows: list[dict[str, Any]]) -> None:
    for runner, style in _STYLES.items():
        points = sorted((r["peak_bytes"] / 2**20, r["ms"]) for r in rows if r["runner"] == runner)
        if points:
            axes.plot(*zip(*points, strict=True), **{"linestyle": "none"} | style)
    sizes = [max(row["peak_bytes"], 1) / 2**20 for row in rows]
    axes.set_xscale("log")
    axes.set_xlim(min(sizes) / 1.6, max(sizes) * 1.6)
    axes.set_ylim(0, 1.15 * max(row["ms"] for row in rows))
    steps = (1, 2, 5) if max(sizes) < 30 * min(sizes) else (1,)
    axes.xaxis.set_major_locator(LogLocator(subs=steps))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda size, _: f"{size:,g}"))
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.grid(alpha=0.3)


def plot(path: Path) -> None:
    """Writes a PNG beside `path`, with a panel for each workload."""
    stored = json.loads(path.read_text())
    panels = defaultdict(list)
    for row in stored["rows"]:
        if "ms" in row:
            panels[f"{row['name']} {row['size']} {row['dtype']}"].append(row)
    if not panels:
        return
    columns = min(len(panels), 4)
    lines = math.ceil(len(panels) / columns)
    figure = Figure(figsize=(max(3.2 * columns, 6.4), 2.6 * lines + 1), layout="constrained")
    legend: dict[str, Any] = {}
    for number, (title, rows) in enumerate(panels.items(), start=1):
        axes = figure.add_subplot(lines, columns, number, title=title)
        _draw(axes, rows)
        handles, labels = axes.get_legend_handles_labels()
        legend |= dict(zip(labels, handles, strict=True))
    figure.supxlabel(f"activation memory (MiB), {stored['system']['device']}")
    figure.supylabel("time (ms)")
    figure.legend(legend.values(), legend.keys(), loc="outside upper center", ncols=len(legend))
    figure.savefig(path.with_suffix(".png"), dpi=110)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    plot(parser.parse_args().results)
