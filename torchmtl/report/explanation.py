"""The figure of what `explain` returns."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from torchmtl.report.canvas import BLUE, GREY, ORANGE, canvas, name_ticks
from torchmtl.report.lettering import letter
from torchmtl.report.records import spread_sample
from torchmtl.report.text import number

if TYPE_CHECKING:
    import pandas as pd

MOST_COLUMNS = 12  # named; the others are summed
MOST_STEPPED = 6  # rows with a panel each
MOST_DOTS = 1000  # for each column


def draw_explanation(frame: pd.DataFrame) -> Figure:
    """Draw a frame from `explain`, with the columns that contribute most at the top.

    Up to six rows are each drawn as steps from the baseline to the prediction. More are drawn as a dot for each row
    and column.
    """
    if list(getattr(frame, "columns", [])[:1]) != ["baseline"] or not len(frame):
        raise ValueError(
            "draw_explanation takes a frame from explain, with a row or more. For one row, pass frame[:1]."
        )
    values = frame.to_numpy(float)
    baseline, parts = values[:, 0], values[:, 1:]
    order = np.argsort(-np.abs(parts).mean(0), kind="stable")
    names, parts = list(frame.columns[1:][order]), parts[:, order]
    if len(names) > MOST_COLUMNS + 1:
        names[MOST_COLUMNS:] = [f"({len(names) - MOST_COLUMNS:,} other columns)"]
        parts = np.column_stack([parts[:, :MOST_COLUMNS], parts[:, MOST_COLUMNS:].sum(1)])
    if len(frame) > MOST_STEPPED:
        return _spread(names, parts)
    columns = len(frame) if len(frame) <= 3 else math.ceil(len(frame) / 2)
    rows = math.ceil(len(frame) / columns)
    figure = Figure(figsize=(3.5 + 3 * columns, 0.6 + rows * (1.4 + 0.25 * len(names))), dpi=110, layout="constrained")
    figure.suptitle("From the baseline to the prediction")
    for position, row in enumerate(frame.index):
        axes = figure.add_subplot(rows, columns, position + 1, sharex=figure.axes[0] if position else None)
        _steps(axes, baseline[position], parts[position])
        name_ticks(axes.yaxis, ["baseline", *names, "prediction"])
        axes.tick_params(labelleft=position % columns == 0)
        letter(axes.set_title("", fontsize=10), f"row {row}")
    return figure


def _steps(axes: Axes, baseline: float, parts: np.ndarray) -> None:
    levels, last = baseline + np.append(0, parts.cumsum()), len(parts) + 1
    axes.use_sticky_edges = False
    axes.barh(range(1, last), parts, 0.7, levels[:-1], color=np.where(parts > 0, ORANGE, BLUE))
    axes.vlines(levels, range(last), range(1, last + 1), color=GREY, linewidth=0.6)
    axes.plot(levels[[0, -1]], [0, last], "o", color="black")
    texts = [number(baseline), *("+" * bool(part > 0) + number(part) for part in parts), number(levels[-1])]
    ends = np.maximum(np.append(levels, levels[-1]), np.append(baseline, levels))
    for at, (text, end) in enumerate(zip(texts, ends, strict=True)):
        axes.annotate(text, (end, at), (6, 0), textcoords="offset points", va="center", fontsize=8)
    axes.spines[["top", "right"]].set_visible(False)
    axes.locator_params("x", nbins=4)
    axes.margins(x=0.2)
    axes.set_ylim(last + 0.6, -0.6)


def _spread(names: list[object], parts: np.ndarray) -> Figure:
    shown = parts[spread_sample(len(parts), MOST_DOTS).numpy()]
    sample = f"{len(shown):,} of " * (len(shown) < len(parts))
    figure, axes = canvas(f"What moves the predictions of {sample}{len(parts):,} rows?", 7, 1.6 + 0.36 * len(names))
    height = np.arange(len(names)) + np.random.default_rng(0).uniform(-0.3, 0.3, (len(shown), 1))
    size, alpha = (18, 0.8) if len(shown) <= 100 else (5, 0.35)
    axes.scatter(shown, height, size, np.where(shown > 0, ORANGE, BLUE).ravel(), alpha=alpha, linewidths=0)
    axes.axvline(0, color="black", linewidth=0.8)
    axes.set(xlabel="contribution, relative to a typical row", ylim=(len(names) - 0.4, -0.6))
    name_ticks(axes.yaxis, names)
    return figure
