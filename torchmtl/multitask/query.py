"""Rows that are shown to a fitted `MultiTaskRegressor`, with their labels or without."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import torch
from torch import Tensor

from torchmtl.data.arguments import are_columns, column_values, resolve, task_labels
from torchmtl.data.labels import Labels
from torchmtl.data.names import listing
from torchmtl.data.rows import count_rows, every_task, is_wide, long_form, observed
from torchmtl.data.task_columns import TaskColumns
from torchmtl.kernels.inputs import Inputs
from torchmtl.multitask.fitted import Fitted
from torchmtl.questions.asked import Asked, new_groups
from torchmtl.questions.explanation import as_frame
from torchmtl.rows import Rows
from torchmtl.solvers.ragged import shuffled
from torchmtl.validation.groups import group_ids

if TYPE_CHECKING:
    import pandas as pd

Unknown = Literal["error", "shared"]

_BASELINE_ROWS = 1000  # whose tasks a baseline is averaged over


class Query(NamedTuple):
    """A row for each entry of a prediction, which has that `shape`.

    Attributes:
        task: The model's ids, in which all unseen tasks are one.
        labels: The tasks as they were given, if they were.
    """

    raw: Inputs
    task: Tensor
    shape: tuple[int, ...]
    labels: Any

    @classmethod
    def of(cls, fitted: Fitted, X: Any, task: Any, unknown: Unknown) -> Query:
        task, several = _tasks(fitted, X, task, unknown)
        raw, tasks, device = fitted.read(X), len(fitted.labels), fitted.recipe.device
        if task is not None:
            ids = fitted.labels.encode(task, len(raw), unknown="shared" if several else unknown)
            return cls(raw, ids.to(device), (len(raw),), task)
        row, ids = every_task(len(raw), tasks, device)
        return cls(raw[row], ids, (len(raw), tasks) if tasks > 1 or fitted.state["wide"] else (len(raw),), None)

    def asked(self, fitted: Fitted, X: Any, groups: Any) -> Asked:
        raw, task, shape, labels = self
        who = task if task.max() < len(fitted.labels) else fitted.labels.extended(labels).encode(labels, len(task))
        ids = new_groups(X, groups, fitted.state["grouping"]["column"], shape[0])
        who, ids = who.to(task), ids.to(task).repeat_interleave(len(task) // shape[0])
        return Asked(who, lambda rows: fitted.joint(raw[rows], task[rows], who[rows], ids[rows]), shape)

    def explained(self, fitted: Fitted, X: Any) -> pd.DataFrame:
        """See `MultiTaskRegressor.explain`."""
        if len(self.task) > self.shape[0]:
            raise ValueError("explain needs each row's task. Give task, with a label per row or one for all.")
        explainer, known = fitted.explainer, fitted.rows.task
        tasks = torch.cat([self.task, known[shuffled(len(known), known)[:_BASELINE_ROWS]]])
        typical, place = explainer.typical_rows(self.raw, tasks)
        start, usual = fitted.predictive(*typical, fitted.solution).mean()[place].tensor_split([len(self.task)])
        effects = explainer.effects(self.raw, self.task, fitted.predictive(self.raw, self.task).mean() - start)
        ours = {"baseline": usual.mean().expand_as(start), "task": start - usual.mean()}
        return as_frame(ours, explainer.owners.names, effects, X)


class Labelled(NamedTuple):
    """The usable ones of some rows that come with labels.

    Attributes:
        rows: As the schema encodes them, with the user's weights, and with tasks numbered by `labels`.
        labels, columns: The fit's, with any new ones after them.
        row: The position in X of each.
        count, missing: The number of rows of X, and of labels that were missing.
        groups: An id for each row of X, if they have groups.
        weighted: Whether weights were given.
    """

    rows: Rows
    labels: Labels
    columns: TaskColumns | None
    row: Tensor
    count: int  # type: ignore[assignment]
    missing: int
    groups: Tensor | None
    weighted: bool

    @classmethod
    def of(
        cls, fitted: Fitted, X: Any, y: Any, task: Any, groups: Any, weight: Any, unknown: Unknown = "shared"
    ) -> Labelled:
        """The arguments are those of `MultiTaskRegressor.fit`."""
        count, known, device = count_rows(X), fitted.labels, fitted.recipe.device
        groups = column_values(X, groups, fitted.state["grouping"]["column"])
        y, weight, _ = resolve(X, {"y": y, "sample_weight": weight, "groups": groups}).values.values()
        weighted, (task, columns) = weight is not None, _tasks(fitted, X, task, unknown)
        if task is None and is_wide(y):
            row, column, y, weight, given = long_form(y, count, weight)
            if (by_position := given.names == list(range(len(given)))) and len(given) != len(known):
                raise ValueError(f"y has {len(given)} columns, but the model has {len(known)} tasks. Give each one.")
            task, size = known.names if by_position else given.names, len(given)
        elif task is None and len(known) > 1:
            raise ValueError("Give task, with a label per row or one for all.")
        else:
            row = column = torch.arange(count, device="cpu")
            task, size = known.names[0] if task is None else task, count
        labels = known.extended(task) if unknown == "shared" or columns else known
        ids, seen = labels.encode(task, size).to(device)[column.to(device)], observed(y, weight, len(row))
        index, y, weight = (part.detach().to(device) for part in seen[:3])
        row = row.to(device)[index]
        rows = Rows(fitted.read(X)[row], y, weight, ids[index])
        groups = None if groups is None else group_ids(groups, count).to(device)
        return cls(rows, labels, columns, row, count, seen.missing, groups, weighted)


def _tasks(fitted: Fitted, X: Any, task: Any, unknown: Unknown) -> tuple[Any, TaskColumns | None]:
    """The labels that `task` gives or names; and the task columns, if several gave them."""
    several, one = fitted.task_columns, fitted.state["task_column"]
    if several and (task is None or are_columns(X, task)):
        if task is not None and set(column_values(X, task)) != set(column_values(X, several.names)):
            raise ValueError(f"This model's task columns are {listing(several.names)}. Leave task out to use them.")
        columns, labels = several.tasks(X, unknown)
        return labels, columns
    if are_columns(X, task) and len(task) == 1:
        return column_values(X, task[0]), None
    return task_labels(X, task, one, fitted.labels.names), None
