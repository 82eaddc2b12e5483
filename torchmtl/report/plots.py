"""A report's figures of errors and shares."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from torchmtl.report.canvas import BLUE, GREY, MOST_NAMES, ORANGE, canvas, name_ticks
from torchmtl.report.explanation import draw_explanation as draw_explanation
from torchmtl.report.records import Correlations, HeldOut, TaskRisk

MOST_SHARES = 24
COLOURS = {"helped": BLUE, "no clear difference": GREY, "hurt": ORANGE}


def _task_canvas(title: str, lines: Sequence[TaskRisk]) -> tuple[Figure, Axes]:
    """Axes with a row for each task, from the top."""
    figure, axes = canvas(title, 6.5, 2.4 + 0.14 * min(len(lines), MOST_NAMES))
    axes.set_ylim(len(lines) - 0.3, -0.7)
    if len(lines) > MOST_NAMES:
        axes.set_ylabel(f"{len(lines):,} tasks, {MOST_NAMES} of them named")
    name_ticks(axes.yaxis, [line.task for line in lines])
    return figure, axes


def draw_errors(tasks: Sequence[TaskRisk], label: str, *, foreseen: bool) -> Figure:
    lines = sorted(tasks, key=lambda line: -np.nan_to_num(line.estimated_rmse))
    figure, axes = _task_canvas("How wrong will each task be?" if foreseen else "How wrong is each task?", lines)
    values = np.array([(line.empirical_rmse, line.estimated_rmse, line.alone_rmse) for line in lines])
    size, at = 7 if len(lines) <= MOST_NAMES else 3, range(len(lines))
    styles: list[tuple[int, str, dict[str, Any]]] = [
        (1, "o", {"color": BLUE, "label": label}),
        (2, "x", {"color": ORANGE, "label": "learning alone"}),
        (0, "o", {"color": GREY, "fillstyle": "none", "label": "on training rows"}),
    ]
    for column, marker, style in styles:
        if np.isfinite(values[:, column]).any():
            axes.plot(values[:, column], at, marker, markersize=size, **style)
    if (values[:, 1] > 0).all() and values[:, 1].max() > 30 * values[:, 1].min():
        axes.set_xscale("log")
    else:
        axes.set_xlim(left=0)
    axes.set_xlabel("RMSE")
    axes.grid(color="#e8e8e8")
    figure.legend(loc="outside lower center", ncols=3, frameon=False, columnspacing=0.8, handletextpad=0.1)
    return figure


def draw_gain(lines: Sequence[TaskRisk]) -> Figure:
    figure, axes = _task_canvas("Did sharing help?", lines)
    value, low, high = np.array([(line.gain, line.gain_low, line.gain_high) for line in lines]).T.clip(min=-1)
    few = len(lines) <= MOST_NAMES
    for verdict, colour in COLOURS.items():
        at = np.flatnonzero([line.verdict == verdict for line in lines])
        axes.hlines(at, low[at], high[at], color=colour, linewidth=1.5 if few else 0.6)
        axes.plot(value[at], at, "o", color=colour, markersize=5 if few else 2, label=f"{verdict} ({len(at):,})")
    axes.axvline(0, color="black", linewidth=0.8)
    cut = ", cut at -100%" if (np.fmin(low, value) == -1).any() else ""
    axes.set_xlabel(f"RMSE saved over learning alone, with 90% interval{cut}")
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    return figure


def draw_scatter(held_out: HeldOut, label: str) -> Figure:
    figure, axes = canvas("Predicted against observed", 5.2, 5.2)
    many = len(held_out.observed) > 200
    axes.scatter(held_out.observed, held_out.predicted, s=7 if many else 25, alpha=0.4 if many else 0.9, c=BLUE, lw=0)
    limits = min(axes.get_xlim()[0], axes.get_ylim()[0]), max(axes.get_xlim()[1], axes.get_ylim()[1])
    axes.plot(limits, limits, color="black", linewidth=0.8)
    axes.set(xlim=limits, ylim=limits, xlabel="observed", ylabel=label)
    return figure


def draw_correlations(correlations: Correlations) -> Figure:
    names, matrix = correlations.tasks, correlations.matrix.cpu().numpy()
    side = 4.2 + 0.08 * min(len(names), MOST_NAMES)
    figure, axes = canvas("Learned task correlations", side + 1, side)
    figure.colorbar(axes.imshow(matrix, cmap="RdBu", vmin=-1, vmax=1, interpolation="nearest"), shrink=0.8)
    axes.tick_params("x", labelrotation=90)
    name_ticks(axes.xaxis, names)
    name_ticks(axes.yaxis, names)
    if len(names) <= 12:
        for (row, column), value in np.ndenumerate(matrix):
            colour = "white" if abs(value) > 0.6 else "black"
            size = 9 if len(names) <= 7 else 6
            axes.text(column, row, f"{value:z.2f}", ha="center", va="center", color=colour, fontsize=size)
    return figure


def draw_shares(title: str, shares: Mapping[Any, float]) -> Figure:
    names = sorted(shares, key=lambda name: -shares[name])[:MOST_SHARES]
    cut = f"\nthe largest {len(names)} of {len(shares):,}" * (len(names) < len(shares))
    figure, axes = canvas(title + cut, 6, 1.4 + 0.2 * len(names))
    bars = axes.barh(range(len(names)), [float(shares[name]) for name in names], color=BLUE)
    axes.bar_label(bars, fmt="{:.0%}", padding=3, fontsize=8)
    axes.set(xlim=(0, 1.12 * max(*shares.values(), 0.25)), ylim=(len(names) - 0.4, -0.6))
    axes.xaxis.set_visible(False)
    axes.spines["bottom"].set_visible(False)
    name_ticks(axes.yaxis, names)
    return figure
