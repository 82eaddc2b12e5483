"""What all figures share. They are made without pyplot, so no window opens and no global state changes."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure

from torchmtl.report.lettering import letter

MOST_NAMES = 45  # along an axis
BLUE, GREY, ORANGE = "#0072b2", "#8c8c8c", "#d55e00"


def canvas(title: str, width: float, height: float) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(width, height), dpi=110, layout="constrained")
    figure.suptitle(title)
    axes = figure.subplots()
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes


def name_ticks(axis: Axis, names: Sequence[object]) -> None:
    """Name the positions 0, 1, ..., or evenly spaced ones where all would overlap."""
    positions = np.linspace(0, len(names) - 1, min(len(names), MOST_NAMES)).round().astype(int)
    axis.set_ticks(positions, [""] * len(positions), fontsize=9 if len(positions) < 25 else 7)
    labels = zip(axis.get_ticklabels(), positions, strict=True)
    axis.set_ticklabels([letter(label, names[position]) for label, position in labels])
