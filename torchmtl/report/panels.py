"""Figures with a panel for each task: its fitted curve, or its forecast."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.figure import Figure
from torch import Tensor

from torchmtl.report.canvas import BLUE, ORANGE
from torchmtl.report.lettering import letter
from torchmtl.report.records import Curve, Curves, Forecast, Forecasts


def draw_curves(curves: Curves) -> Figure:
    figure, panels = _panels("Fitted curves with 90% intervals", curves.remark, curves.feature, curves.curves)
    for axes, curve in zip(panels, curves.curves, strict=True):
        _band(axes, curves.grid.cpu().numpy(), curve, BLUE)
        if curve.x is not None and curve.y is not None:
            _dots(axes, curve.x.cpu().numpy(), curve.y)
    return figure


def draw_forecasts(forecasts: Forecasts) -> Figure:
    def times(values: Tensor) -> np.ndarray:
        days = values.cpu().numpy()
        return (days * 86_400e3).round().astype("datetime64[ms]") if forecasts.dated else days

    title = "Labels, the fit (blue) and the forecast with 90% intervals (orange)"
    figure, panels = _panels(title, forecasts.remark, forecasts.time, forecasts.forecasts)
    for axes, forecast in zip(panels, forecasts.forecasts, strict=True):
        distinct, position, counts = forecast.x.cpu().unique(return_inverse=True, return_counts=True)
        fit = position.bincount(forecast.fit.cpu()) / counts
        axes.plot(times(distinct), fit, color=BLUE, linewidth=1.2 if len(distinct) <= 100 else 0.6)
        _dots(axes, times(forecast.x), forecast.y)
        _band(axes, times(forecast.ahead), forecast, ORANGE)
        if forecasts.dated:
            axes.xaxis.set_major_locator(locator := AutoDateLocator(minticks=2, maxticks=6))
            axes.xaxis.set_major_formatter(ConciseDateFormatter(locator))
    return figure


def _panels(title: str, remark: str, along: str, tasks: Sequence[Curve | Forecast]) -> tuple[Figure, list[Axes]]:
    columns = math.ceil(math.sqrt(len(tasks)))
    rows, width = math.ceil(len(tasks) / columns), 4.6 + 1.8 * columns
    figure = Figure(figsize=(width, 2.6 + 1.4 * rows), dpi=110, layout="constrained")
    lines = [line for clause in remark.split("; ") for line in textwrap.wrap(clause, int(11 * width))]
    figure.suptitle("\n".join([title, *lines]), parse_math=False, fontsize=11)
    letter(figure.supxlabel(""), along)
    figure.supylabel("label")
    panels = [figure.add_subplot(rows, columns, position + 1) for position in range(len(tasks))]
    for axes, each in zip(panels, tasks, strict=True):
        axes.spines[["top", "right"]].set_visible(False)
        axes.tick_params(labelsize=8)
        letter(axes.set_title("", fontsize=10), each.task)
    return figure, panels


def _band(axes: Axes, grid: np.ndarray, band: Curve | Forecast, colour: str) -> None:
    axes.fill_between(grid, band.lower.cpu(), band.upper.cpu(), color=colour, alpha=0.18, linewidth=0)
    axes.plot(grid, band.mean.cpu(), color=colour)


def _dots(axes: Axes, x: np.ndarray, y: Tensor) -> None:
    size, alpha = (5, 0.8) if len(x) <= 100 else (3, 0.4)
    axes.plot(x, y.cpu(), ".", color="black", markersize=size, markeredgewidth=0.5, alpha=alpha)
