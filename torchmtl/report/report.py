"""The report of a fitted model: how wrong each task will be, and whether sharing helped."""

from __future__ import annotations

import io
import json
import math
import os
import textwrap
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import Tensor

from torchmtl.files import replacing
from torchmtl.progress import stage
from torchmtl.report.records import Correlations, Curves, HeldOut, Residuals, TaskRisk, UseRisk
from torchmtl.report.text import aligned, number, one_line, percent
from torchmtl.risk.bounds import Bound

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

MOST_PRINTED = 50  # tasks
HEADER = ["task", "rows", "training RMSE", "estimated RMSE", "RMSE alone", "gain", "90% interval", "sharing"]
USES_HEADER = ["use", "rows tried", "estimated RMSE", "labels in 90% intervals"]
USES = {
    "future": "later times",
    "groups": "new groups",
    "rows": "new rows among known ones",
    "inputs": "new inputs to all tasks",
    "newcomer": "a new task with two labels",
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
    """

    tasks: list[TaskRisk]
    overall: TaskRisk
    held_out: HeldOut
    method: str = "Estimated RMSE is from leaving out one row at a time."
    correlations: Correlations | None = None
    source_weights: dict[str | int, float] = field(default_factory=dict)
    curves: Curves | None = None
    notes: list[str] = field(default_factory=list)
    uses: list[UseRisk] = field(default_factory=list)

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
            residuals[rows].summary(name, bounds and bounds.tasks[name])
            for name, rows in zip(names, members, strict=True)
            if len(rows)
        ]
        return cls(lines, residuals.summary("(all)", bounds and bounds.overall), residuals.sample(), **parts)

    @property
    def verdict(self) -> str:
        """Over all rows: "helped", "no clear difference" or "hurt"."""
        return self.overall.verdict

    @property
    def subject(self) -> str:
        """What the estimated errors are for, such as "later times"."""
        return USES[self.uses[0].use] if self.uses and self.uses[0].use != "rows" else "new rows"

    def cells(self, most: int) -> list[list[str]]:
        """The table as text: its header, up to `most` tasks (those of least and greatest gain), and the total."""
        lines = [_cells(line) for line in self.tasks] if len(self.tasks) <= most else self._extremes(most)
        return [HEADER, *lines, *([_cells(self.overall)] if len(self.tasks) > 1 else [])]

    def use_cells(self) -> list[list[str]]:
        """The table of `uses` as text, with its header. Empty if none was tried."""
        lines = [
            [USES[u.use], f"{u.rows:,}", number(u.estimated_rmse), f"{u.coverage:.0%}"] for u in self.uses if u.rows
        ]
        return [USES_HEADER, *lines] if lines else []

    def _extremes(self, most: int) -> list[list[str]]:
        ranked = self.by_gain()
        rest = [f"({len(ranked) - most // 2 * 2:,} more)", *[""] * (len(HEADER) - 1)]
        return [*map(_cells, ranked[: most // 2]), rest, *map(_cells, ranked[-(most // 2) :])]

    def by_gain(self) -> list[TaskRisk]:
        """The tasks, from the most helped to the most hurt."""
        return sorted(self.tasks, key=lambda line: 0 if math.isnan(line.gain) else -line.gain)

    def remarks(self) -> list[str]:
        """The sentences that go under the table."""
        sentences = []
        if len(self.tasks) > 1:
            counts = Counter(line.verdict for line in self.tasks)
            sentences.append(
                f"Of {len(self.tasks):,} tasks, sharing helped {counts['helped']:,}, hurt {counts['hurt']:,} and made "
                f"no clear difference to {counts['no clear difference']:,}."
            )
        if self.source_weights:
            ranked = sorted(self.source_weights.items(), key=lambda item: -item[1])
            shares = ", ".join(f"{name} {weight:.0%}" for name, weight in ranked[:MOST_PRINTED])
            sentences.append(
                f"Source weights: {shares}{', ...' * (len(ranked) > MOST_PRINTED)}. The rest is the target's own."
            )
        sentences.append(f"{self.method} Gain is the share of the RMSE alone that sharing removes.")
        return [one_line(sentence) for sentence in (*sentences, *self.notes)]

    def __repr__(self) -> str:
        table = aligned(self.cells(MOST_PRINTED), left=(0, len(HEADER) - 1))
        uses = [aligned(self.use_cells()), ""] if self.use_cells() else []
        title = [f"Errors are for {self.subject}.", ""] if self.uses and self.uses[0].use != "rows" else []
        return "\n".join([*title, table, "", *uses, *(textwrap.fill(sentence, 110) for sentence in self.remarks())])

    def to_frame(self) -> pd.DataFrame:
        """A row per task, with the fields of `TaskRisk` as columns."""
        import pandas as pd

        return pd.DataFrame(self.tasks)

    def to_dict(self) -> dict[str, Any]:
        """The numbers and notes as plain values, with None for what cannot be told."""
        learned = self.correlations
        content = {
            "overall": self.overall._asdict(),
            "tasks": [line._asdict() for line in self.tasks],
            "uses": [line._asdict() for line in self.uses],
            "correlations": learned and {"tasks": learned.tasks, "matrix": learned.matrix.tolist()},
            "source_weights": {str(name): float(weight) for name, weight in self.source_weights.items()},
            "method": self.method,
            "notes": self.notes,
        }
        return _finite(content)

    def to_json(self) -> str:
        """`to_dict` as strict JSON text."""
        return json.dumps(self.to_dict(), indent=1, ensure_ascii=False, allow_nan=False)

    def figures(self) -> dict[str, Figure]:
        """Matplotlib figures by name.

        They are "errors", "gain", "predicted_vs_observed" and, where they apply, "task_correlations",
        "source_weights" and "response_curves".
        """
        from torchmtl.report import plots

        figures = {"errors": plots.draw_errors(self.tasks, self.subject), "gain": plots.draw_gain(self.by_gain())}
        figures["predicted_vs_observed"] = plots.draw_scatter(self.held_out, self.subject)
        if self.correlations is not None and len(self.correlations.tasks) > 1:
            figures["task_correlations"] = plots.draw_correlations(self.correlations)
        if self.source_weights:
            figures["source_weights"] = plots.draw_weights(self.source_weights)
        if self.curves is not None:
            figures["response_curves"] = plots.draw_curves(self.curves)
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


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
