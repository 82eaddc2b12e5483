"""The report of a fitted model: how wrong each task will be, and whether sharing helped."""

from __future__ import annotations

import io
import json
import math
import os
import textwrap
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import compress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import Tensor

from torchmtl.files import replacing
from torchmtl.progress import stage
from torchmtl.report.records import (
    UNASSESSED,
    Correlations,
    Curves,
    Forecast,
    Forecasts,
    HeldOut,
    Residuals,
    TaskRisk,
    UseRisk,
    Variation,
)
from torchmtl.report.text import aligned, number, one_line, percent
from torchmtl.risk.bounds import Bound

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

MOST_PRINTED = 50  # tasks
MOST_FEATURES = 5  # printed
VARIATION = ("shared", "each task's own", "noise")
USES = {
    "future": "later times",
    "groups": "new groups",
    "rows": "new rows among known ones",
    "inputs": "new inputs to all tasks",
    "newcomer": "a new task with two labels",
    "given": "the rows given",
}


@dataclass(frozen=True, repr=False, eq=False)
class Report:
    """A plain record, which prints as a table. Errors are root mean squares, in the units of y.

    Attributes:
        tasks: A line for each task that has rows. A transfer model has one, for its target.
        overall: The line for all rows together.
        held_out: A sample of labels with their held-out predictions.
        method: A sentence on how the true risk was estimated.
        correlations: The learned task correlations.
        source_weights: Each source's share in a transfer model.
        curves: The fitted curves along one feature.
        uses: The error and coverage in each use that applies. The first is the one that the other figures are for.
        notes: Sentences on what the user should know: missing labels, ignored columns and the like.
        measured: Whether `estimated_rmse` was measured on rows that the model has not seen.
        importances: Each feature's share in what moves the predictions.
        variation: How the labels' variation divides.
        forecasts: Each task's labels in time, and its predictions for a stretch ahead.
    """

    tasks: list[TaskRisk]
    overall: TaskRisk
    held_out: HeldOut
    method: str = ""
    correlations: Correlations | None = None
    source_weights: dict[str | int, float] = field(default_factory=dict)
    curves: Curves | None = None
    notes: list[str] = field(default_factory=list)
    uses: list[UseRisk] = field(default_factory=list)
    measured: bool = False
    importances: dict[str, float] = field(default_factory=dict)
    variation: Variation | None = None
    forecasts: Forecasts | None = None

    def __post_init__(self) -> None:
        if not self.assessed:  # the record is frozen, so its fields are set directly
            overall, *tasks = (
                line._replace(alone_rmse=math.nan, verdict=UNASSESSED) for line in (self.overall, *self.tasks)
            )
            vars(self).update(
                overall=overall, tasks=tasks, method="No row was held out, so the error on new rows is unknown."
            )
        elif not self.method:
            source = "rows that the model has not seen" if self.measured else "leaving out one row at a time"
            vars(self).update(method=f"{self.basis.capitalize()} RMSE is from {source}.")

    @classmethod
    def of_target(cls, residuals: Residuals, *, name: str = "target", gap: Bound | None = None, **parts: Any) -> Report:
        """The report on one task, with the bound on its gap R - R_emp. `parts` are the optional attributes."""
        line = residuals.summary(name, gap)
        return cls([line], line, residuals.sample(), **parts)

    @classmethod
    def of_tasks(
        cls, residuals: Residuals, task: Tensor, names: Sequence[str | int], bounds: Any = None, **parts: Any
    ) -> Report:
        """The report on rows whose `task` ids index `names`, with a `BoundsTable` if there is one."""
        members = task.argsort(stable=True).split(task.bincount(minlength=len(names)).tolist())
        lines = [
            residuals[rows].summary(name, bounds and bounds.tasks.get(name))
            for name, rows in zip(names, members, strict=True)
            if len(rows)
        ]
        return cls(lines, residuals.summary("(all)", bounds and bounds.overall), residuals.sample(), **parts)

    @property
    def verdict(self) -> str:
        """Over all rows: "helped", "no clear difference" or "hurt"; "not assessed" if no row was held out."""
        return self.overall.verdict

    @property
    def assessed(self) -> bool:
        """Whether any row was held out. If none was, the report claims no error on new rows and no verdict."""
        return not math.isnan(self.overall.estimated_rmse)

    @property
    def compared(self) -> bool:
        """Whether there are errors of learning alone to compare with."""
        return self.assessed and not math.isnan(self.overall.alone_rmse)

    @property
    def basis(self) -> str:
        """The word for the errors on new rows: "measured" or "estimated"."""
        return "measured" if self.measured else "estimated"

    @property
    def subject(self) -> str:
        """What the errors on new rows are for, such as "later times"."""
        return USES[self.uses[0].use] if self.uses and self.uses[0].use != "rows" else "new rows"

    def cells(self, most: int) -> list[list[str]]:
        """The table as text: its header, up to `most` tasks (those of least and greatest gain), and the total."""
        known = {"task": True, "rows": True, "training RMSE": not math.isnan(self.overall.empirical_rmse)}
        known[f"{self.basis} RMSE"] = self.assessed
        known |= dict.fromkeys(["RMSE alone", "gain", "90% interval", "sharing"], self.compared)
        lines = [_cells(line) for line in self.tasks] if len(self.tasks) <= most else self._extremes(most)
        table = [list(known), *lines, *([_cells(self.overall)] if len(self.tasks) > 1 else [])]
        return [list(compress(row, known.values())) for row in table]

    def use_cells(self) -> list[list[str]]:
        """The table of `uses` as text, with its header. Empty if none was tried."""
        lines = [
            [USES[u.use], f"{u.rows:,}", number(u.estimated_rmse), f"{u.coverage:.0%}"] for u in self.uses if u.rows
        ]
        return [["use", "rows tried", f"{self.basis} RMSE", "labels in 90% intervals"], *lines] if lines else []

    def _extremes(self, most: int) -> list[list[str]]:
        ranked = [_cells(line) for line in self.by_gain()]
        rest = [f"({len(ranked) - most // 2 * 2:,} more)", *[""] * (len(ranked[0]) - 1)]
        return [*ranked[: most // 2], rest, *ranked[-(most // 2) :]]

    def by_gain(self) -> list[TaskRisk]:
        """The tasks, from the most helped to the most hurt."""
        return sorted(self.tasks, key=lambda line: 0 if math.isnan(line.gain) else -line.gain)

    def remarks(self) -> list[str]:
        """The sentences that go under the table."""
        sentences = []
        if len(self.tasks) > 1 and self.compared:
            counts = Counter(line.verdict for line in self.tasks)
            sentences.append(
                f"Of {len(self.tasks):,} tasks, sharing helped {counts['helped']:,}, hurt {counts['hurt']:,} and made "
                f"no clear difference to {counts['no clear difference']:,}."
            )
        if self.source_weights:
            sentences.append(
                f"Source weights: {_largest(self.source_weights, MOST_PRINTED)}. The rest is the target's own."
            )
        if len(self.importances) > 1:
            sentences.append(f"What moves the predictions: {_largest(self.importances, MOST_FEATURES)}.")
        if self.variation is not None:
            shares = ", ".join(f"{name} {share:.0%}" for name, share in zip(VARIATION, self.variation, strict=True))
            sentences.append(f"The labels' variation: {shares}.")
        sentences.append(self.method + " Gain is the share of the RMSE alone that sharing removes." * self.compared)
        return [one_line(sentence) for sentence in (*sentences, *self.notes)]

    def __repr__(self) -> str:
        table = aligned(self.cells(MOST_PRINTED), left=(0, -1) if self.compared else (0,))
        uses = [aligned(self.use_cells()), ""] if self.use_cells() else []
        title = [f"Errors are for {self.subject}.", ""] if self.assessed and self.subject != "new rows" else []
        return "\n".join([*title, table, "", *uses, *(textwrap.fill(sentence, 110) for sentence in self.remarks())])

    def to_frame(self) -> pd.DataFrame:
        """A row per task, with the fields of `TaskRisk` as columns."""
        import pandas as pd

        return pd.DataFrame(self.tasks)

    def to_dict(self) -> dict[str, Any]:
        """The numbers and notes as plain values, with None for what cannot be told."""
        learned, ahead = self.correlations, self.forecasts
        content = {
            "overall": self.overall._asdict(),
            "tasks": [line._asdict() for line in self.tasks],
            "uses": [line._asdict() for line in self.uses],
            "correlations": learned and {"tasks": learned.tasks, "matrix": learned.matrix.tolist()},
            "source_weights": {str(name): float(weight) for name, weight in self.source_weights.items()},
            "importances": {str(name): float(share) for name, share in self.importances.items()},
            "variation": self.variation and self.variation._asdict(),
            "forecasts": ahead and ahead._asdict() | {"forecasts": [_ahead(each) for each in ahead.forecasts]},
            "measured": self.measured,
            "method": self.method,
            "notes": self.notes,
        }
        return _finite(content)

    def to_json(self) -> str:
        """`to_dict` as strict JSON text."""
        return json.dumps(self.to_dict(), indent=1, ensure_ascii=False, allow_nan=False)

    def figures(self) -> dict[str, Figure]:
        """Matplotlib figures by name.

        They are "errors" and, where they apply, "gain", "predicted_vs_observed", "task_correlations",
        "source_weights", "response_curves", "forecasts", "importances" and "variation".
        """
        from torchmtl.report import panels, plots

        foreseen = self.assessed and not self.measured
        figures = {"errors": plots.draw_errors(self.tasks, f"{self.basis}, for {self.subject}", foreseen=foreseen)}
        if self.compared:
            figures["gain"] = plots.draw_gain(self.by_gain())
        if self.assessed:
            subject = "predicted" if self.measured else f"predicted, as for {self.subject}"
            figures["predicted_vs_observed"] = plots.draw_scatter(self.held_out, subject)
        if self.correlations is not None and len(self.correlations.tasks) > 1:
            figures["task_correlations"] = plots.draw_correlations(self.correlations)
        if self.source_weights:
            figures["source_weights"] = plots.draw_shares("Source weights", self.source_weights)
        if self.curves is not None:
            figures["response_curves"] = panels.draw_curves(self.curves)
        if self.forecasts is not None:
            figures["forecasts"] = panels.draw_forecasts(self.forecasts)
        if len(self.importances) > 1:
            figures["importances"] = plots.draw_shares("What moves the predictions?", self.importances)
        if self.variation is not None:
            shares = dict(zip(VARIATION, self.variation, strict=True))
            figures["variation"] = plots.draw_shares("Where does the labels' variation lie?", shares)
        return figures

    def pictures(self) -> dict[str, bytes]:
        """Each of `figures` as the bytes of a PNG file. They are drawn once."""
        return dict(self._pictures)

    @cached_property
    @stage("drawing the plots")
    def _pictures(self) -> dict[str, bytes]:
        drawn = {}
        for name, figure in self.figures().items():
            figure.savefig(buffer := io.BytesIO(), format="png", pil_kwargs={"compress_level": 3})
            drawn[name] = buffer.getvalue()
        return drawn

    def save_plots(self, folder: str | os.PathLike[str]) -> list[Path]:
        """Write each figure to `folder` as `<name>.png`, and return the paths."""
        paths = []
        for name, picture in self.pictures().items():
            paths.append(Path(folder) / f"{name}.png")
            with replacing(paths[-1]) as file:
                file.write(picture)
        return paths


def _cells(line: TaskRisk) -> list[str]:
    interval = "too few rows" if math.isnan(line.gain_low) else f"{percent(line.gain_low)} to {percent(line.gain_high)}"
    errors = map(number, (line.empirical_rmse, line.estimated_rmse, line.alone_rmse))
    return [one_line(line.task), f"{line.rows:,}", *errors, percent(line.gain), interval, line.verdict]


def _largest(shares: Mapping[Any, float], most: int) -> str:
    ranked = sorted(shares, key=lambda name: -shares[name])
    return ", ".join(
        [*(f"{name} {shares[name]:.0%}" for name in ranked[:most]), *["and others"] * (len(ranked) > most)]
    )


def _ahead(forecast: Forecast) -> dict[str, Any]:
    """Without the training rows."""
    parts = {name: getattr(forecast, name).tolist() for name in ("ahead", "mean", "lower", "upper")}
    return {"task": forecast.task, **parts}


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
