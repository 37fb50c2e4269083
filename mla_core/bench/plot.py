"""Results as a picture: a panel for each table."""

import statistics
from collections.abc import Sequence
from pathlib import Path

from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine

from mla_core.bench import report
from mla_core.bench.results import Results, Row

COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00")  # Distinct to the colour-blind too.
INK, FAINT = "#222222", "#777777"
BACKING = {"facecolor": "white", "edgecolor": "none", "pad": 0.5}


def draw(results: Results, path: Path) -> None:
    panels = [
        (title, rows, name) for title, rows in report.tables(results).items() for name in report.names(rows, "ours")
    ]
    figure = Figure(figsize=(11, 0.3 + 3.1 * len(panels)), dpi=130, layout=ConstrainedLayoutEngine(h_pad=0.1))
    figure.supxlabel(report.headline(results), fontsize=8, color=FAINT)
    for axes, panel in zip(figure.subplots(len(panels), squeeze=False)[:, 0], panels, strict=True):
        _panel(axes, *panel)
    figure.savefig(path)


def _panel(axes: Axes, title: str, rows: Sequence[Row], name: str) -> None:
    """Bars grouped by the first label and coloured by the others: speed-ups from 1x, or times if there is no peer."""
    peers = report.names(rows, "peer")
    measure, base = (report.speedup, 1) if peers else (report.time, 0)
    heights = {_place(row): height for row in rows if (height := measure(row, name))}
    groups, kinds = (list(dict.fromkeys(place[part] for place in heights)) for part in (0, 1))
    width = 0.84 / max(len(kinds), 2)
    for index, kind in enumerate(kinds):
        own = {groups.index(group): height for (group, other), height in heights.items() if other == kind}
        centres = [group + (index - (len(kinds) - 1) / 2) * width for group in own]
        lengths = [height - base for height in own.values()]
        bars = axes.bar(centres, lengths, width * 0.9, base, color=COLOURS[index % len(COLOURS)], label=kind)
        texts = [f"{height:.2f}" if peers else f"{height:.1f}" for height in own.values()]
        axes.bar_label(bars, texts, fontsize=7, padding=3, color=INK, rotation=90 * (len(heights) > 30), bbox=BACKING)

    if peers:
        mean = statistics.geometric_mean(heights.values())
        axes.axhline(1, color=INK, linewidth=0.8)
        axes.axhline(mean, color=FAINT, linewidth=0.8, linestyle="--", zorder=0)
        axes.set_title(f"geometric mean {mean:.2f}x (dashed)", loc="right", fontsize=9, color=INK)
        axes.yaxis.set_major_formatter(ticker.StrMethodFormatter("{x:g}x"))
        axes.use_sticky_edges = False
        title = f"{rows[0].suite}: {rows[0].table}. {name} against {peers[0] if len(peers) == 1 else 'the best peer'}"
    axes.set_title(title, loc="left", fontsize=11, fontweight="bold")
    axes.set_ylabel("speed-up (higher is better)" if peers else f"{rows[0].unit} (lower is better)", fontsize=9)
    keys = list(rows[0].labels) or [""]
    axes.set_xlabel(keys[0], fontsize=9)
    axes.set_xticks(range(len(groups)), groups)
    axes.tick_params(labelsize=9, length=0)
    axes.set_xlim(-0.55, len(groups) - 0.45)
    axes.margins(y=0.18)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    if any(kinds):
        kind = " ".join(keys[1:])
        axes.legend(title=kind, loc="center left", bbox_to_anchor=(1, 0.5), frameon=False, fontsize=9, title_fontsize=9)


def _place(row: Row) -> tuple[str, str]:
    first, *others = list(row.labels.values()) or [""]
    return first, " ".join(others)
