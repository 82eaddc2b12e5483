"""One figure for a study: a panel of curves or of points for each comparison."""

from __future__ import annotations

import math
import textwrap
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.text import Text
from matplotlib.ticker import LogLocator, NullLocator

from experiments.study import Study
from torchmtl.report.lettering import letter

COLOURS = [*colormaps["tab10"](range(10)), *colormaps["Dark2"]([0, 3, 5, 2])]
MARKERS = "osP^vDX<>p*h"


def draw(summary: pd.DataFrame, study: Study, repeats: int) -> Figure:
    """Means over `repeats` repeats, with their standard errors. A method looks the same in every panel."""
    panels = summary.groupby("panel", sort=False)
    columns = min(len(panels), 2)
    rows = math.ceil(len(panels) / columns)
    figure = Figure(figsize=(max(6.4 * columns, 8), 3.5 * rows + 0.7), dpi=90, layout="constrained")
    styles = {
        method: {"color": COLOURS[at % len(COLOURS)], "marker": MARKERS[at % len(MARKERS)], "markerfacecolor": "none"}
        for at, method in enumerate(summary["method"].unique())
    }
    for at, (title, panel) in enumerate(panels, start=1):
        axes = figure.add_subplot(rows, columns, at)
        (_points if isinstance(panel["x"].iloc[0], str) else _curves)(axes, panel, styles)
        axes.set(xlabel=panel["x_is"].iloc[0], ylabel=panel["measure"].iloc[0])
        if study.logarithmic:
            axes.set_yscale("log")
            axes.yaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), minor_locator=NullLocator())
            axes.yaxis.set_major_formatter("{x:g}")
        axes.grid(alpha=0.25)
        letter(axes.set_title("", fontsize=10), title, longest=60)
        for label in axes.legend(fontsize=8, frameon=False, loc="upper left", bbox_to_anchor=(1, 1)).get_texts():
            letter(label, label.get_text(), longest=40)
    remark = f"Data: {study.origin}."
    remark += f" Mean and standard error of {repeats} repeats." * (repeats > 1)
    remark += " Dashed: the theory's shape, scaled to fit." * bool(summary["theory"].notna().any())
    figure.suptitle(study.title)
    figure.supxlabel(textwrap.fill(remark, int(13 * figure.get_figwidth())), fontsize=9)
    return figure


def _curves(axes: Axes, panel: pd.DataFrame, styles: dict[str, Any]) -> None:
    for method, curve in panel.groupby("method", sort=False):
        x, mean, theory = (curve[name].to_numpy(float) for name in ("x", "mean", "theory"))
        axes.errorbar(x, mean, curve["standard_error"], label=method, linewidth=1.2, elinewidth=0.6, **styles[method])
        if np.isfinite(theory).all():
            axes.plot(x, theory * np.median(mean / theory), "--", color=styles[method]["color"], linewidth=1)
    axes.set_xticks(panel["x"].unique().astype(int))


def _points(axes: Axes, panel: pd.DataFrame, styles: dict[str, Any]) -> None:
    names, methods = list(panel["x"].unique()), panel.groupby("method", sort=False)
    for at, (method, part) in enumerate(methods):
        x = [names.index(name) + 0.6 * ((at + 0.5) / len(methods) - 0.5) for name in part["x"]]
        axes.errorbar(x, part["mean"], part["standard_error"], label=method, linestyle="", **styles[method])
    axes.set_xticks(range(len(names)), [letter(Text(), name) for name in names])
    axes.set_xlim(-0.5, len(names) - 0.5)
    for label, name in zip(axes.get_xticklabels(), names, strict=True):
        letter(label, name)
