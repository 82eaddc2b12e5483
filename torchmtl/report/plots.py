"""A report's figures. They are made without pyplot, so no window opens and no global state changes."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from torchmtl.report.lettering import letter
from torchmtl.report.records import Correlations, Curves, HeldOut, TaskRisk

MOST_NAMES = 45  # along an axis
BLUE = "#0072b2"
COLOURS = {"helped": BLUE, "no clear difference": "#8c8c8c", "hurt": "#d55e00"}


def _canvas(title: str, width: float, height: float) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(width, height), dpi=110, layout="constrained")
    figure.suptitle(title)
    axes = figure.subplots()
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes


def _name_ticks(axis: Axis, names: Sequence[object]) -> None:
    """Name the positions 0, 1, ..., or evenly spaced ones where all would overlap."""
    positions = np.linspace(0, len(names) - 1, min(len(names), MOST_NAMES)).round().astype(int)
    axis.set_ticks(positions, [""] * len(positions), fontsize=9 if len(positions) < 25 else 7)
    labels = zip(axis.get_ticklabels(), positions, strict=True)
    axis.set_ticklabels([letter(label, names[position]) for label, position in labels])


def _task_canvas(title: str, lines: Sequence[TaskRisk]) -> tuple[Figure, Axes]:
    """Axes with a row for each task, from the top."""
    figure, axes = _canvas(title, 6.5, 2.4 + 0.14 * min(len(lines), MOST_NAMES))
    axes.set_ylim(len(lines) - 0.3, -0.7)
    if len(lines) > MOST_NAMES:
        axes.set_ylabel(f"{len(lines):,} tasks, {MOST_NAMES} of them named")
    _name_ticks(axes.yaxis, [line.task for line in lines])
    return figure, axes


def draw_errors(tasks: Sequence[TaskRisk], subject: str) -> Figure:
    lines = sorted(tasks, key=lambda line: -np.nan_to_num(line.estimated_rmse))
    figure, axes = _task_canvas("How wrong will each task be?", lines)
    values = np.array([(line.empirical_rmse, line.estimated_rmse, line.alone_rmse) for line in lines])
    size, at = 7 if len(lines) <= MOST_NAMES else 3, range(len(lines))
    axes.plot(values[:, 1], at, "o", color=BLUE, markersize=size, label=f"estimated, for {subject}")
    axes.plot(values[:, 2], at, "x", color=COLOURS["hurt"], markersize=size, label="learning alone")
    axes.plot(values[:, 0], at, "o", color="#8c8c8c", fillstyle="none", markersize=size, label="on training rows")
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


def draw_scatter(held_out: HeldOut, subject: str) -> Figure:
    figure, axes = _canvas("Predicted against observed", 5.2, 5.2)
    many = len(held_out.observed) > 200
    axes.scatter(held_out.observed, held_out.predicted, s=7 if many else 25, alpha=0.4 if many else 0.9, c=BLUE, lw=0)
    limits = min(axes.get_xlim()[0], axes.get_ylim()[0]), max(axes.get_xlim()[1], axes.get_ylim()[1])
    axes.plot(limits, limits, color="black", linewidth=0.8)
    axes.set(xlim=limits, ylim=limits, xlabel="observed", ylabel=f"predicted, as for {subject}")
    return figure


def draw_correlations(correlations: Correlations) -> Figure:
    names, matrix = correlations.tasks, correlations.matrix.cpu().numpy()
    side = 4.2 + 0.08 * min(len(names), MOST_NAMES)
    figure, axes = _canvas("Learned task correlations", side + 1, side)
    figure.colorbar(axes.imshow(matrix, cmap="RdBu", vmin=-1, vmax=1, interpolation="nearest"), shrink=0.8)
    axes.tick_params("x", labelrotation=90)
    _name_ticks(axes.xaxis, names)
    _name_ticks(axes.yaxis, names)
    if len(names) <= 12:
        for (row, column), value in np.ndenumerate(matrix):
            colour = "white" if abs(value) > 0.6 else "black"
            size = 9 if len(names) <= 7 else 6
            axes.text(column, row, f"{value:z.2f}", ha="center", va="center", color=colour, fontsize=size)
    return figure


def draw_weights(weights: dict[str | int, float]) -> Figure:
    names = sorted(weights, key=lambda name: -weights[name])[:MOST_NAMES]
    figure, axes = _canvas("Source weights", 6, 1.4 + 0.2 * len(names))
    bars = axes.barh(range(len(names)), [float(weights[name]) for name in names], color=BLUE)
    axes.bar_label(bars, fmt="{:.0%}", padding=3, fontsize=8)
    axes.set(xlim=(0, 1.08), ylim=(len(names) - 0.4, -0.6))
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    _name_ticks(axes.yaxis, names)
    return figure


def draw_curves(curves: Curves) -> Figure:
    columns = math.ceil(math.sqrt(len(curves.curves)))
    rows = math.ceil(len(curves.curves) / columns)
    figure = Figure(figsize=(4 + 1.6 * columns, 2.6 + 1.3 * rows), dpi=110, layout="constrained")
    figure.suptitle(f"Fitted curves with 90% intervals\n{curves.remark}".strip(), parse_math=False)
    letter(figure.supxlabel(""), curves.feature)
    figure.supylabel("prediction")
    grid = curves.grid.cpu()
    for position, curve in enumerate(curves.curves, 1):
        axes = figure.add_subplot(rows, columns, position)
        axes.spines[["top", "right"]].set_visible(False)
        axes.fill_between(grid, curve.lower.cpu(), curve.upper.cpu(), color=BLUE, alpha=0.18, linewidth=0)
        axes.plot(grid, curve.mean.cpu(), color=BLUE)
        if curve.x is not None and curve.y is not None:
            axes.plot(curve.x.cpu(), curve.y.cpu(), ".", color="black", markersize=4, alpha=0.7)
        letter(axes.set_title("", fontsize=10), curve.task)
    return figure
