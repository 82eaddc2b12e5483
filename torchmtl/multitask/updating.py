"""A fit with more rows, at the same hyperparameters."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchmtl.data.labels import Labels
from torchmtl.data.names import listing
from torchmtl.data.rows import Weighing
from torchmtl.gp.new_tasks import placed, with_tasks
from torchmtl.gp.solution import Solution
from torchmtl.gp.warp import require_taken
from torchmtl.kernels.inputs import Inputs, inputs_state, stack
from torchmtl.multitask.fitted import Fitted, judged
from torchmtl.multitask.query import Labelled
from torchmtl.multitask.unknowns import unseen_levels
from torchmtl.rows import Rows
from torchmtl.solvers.choose import solution_state
from torchmtl.validation.drift import Drift
from torchmtl.validation.groups import with_new_groups
from torchmtl.validation.outliers import gross_among_new


def updated(fitted: Fitted, given: Labelled) -> Fitted:
    """See `MultiTaskRegressor.update`."""
    state, labels, known, raw = fitted.state, given.labels, len(fitted.labels), given.rows.x
    if len(labels) > known and "relation" in fitted.recipe.templates:
        raise ValueError(f"The relation has no row for {listing(labels.names[known:])}. Fit again with one that does.")
    groups = with_new_groups(state["grouping"]["ids"], given.groups, given.count)
    members = None if groups is None or state["group"] is None else groups[-given.count :].to(given.row)[given.row]
    weight = Weighing(*state["weighing"]).of(given.rows.weight, given=given.weighted)
    new = Rows(fitted.encoding(raw, members), given.rows.y, weight, given.rows.task)
    as_before = replace(new, task=new.task.clamp(max=known))
    require_taken(fitted.solution.tuned.warp, new.y, as_before.task)
    scores = fitted.solution.new_scores(as_before) / fitted.solution.tuned.widening[as_before.task]
    solve = partial(_solved, fitted, len(labels), new.task)
    sound = fitted.solution.rows + new
    solution, kept = gross_among_new(sound, scores, solve, None if fitted.recipe.keep_outliers else judged)
    rows, columns, cells = fitted.rows + new, stack(fitted.columns, raw), _cells(fitted, given)
    state = state | {
        "labels": labels.names,
        "task_columns": given.columns._asdict() if given.columns else state["task_columns"],
        "grouping": state["grouping"] | {"ids": groups, "order": None},
        "drift": list(Drift(*state["drift"]).after(scores, unseen_levels(fitted.schema, raw))),
        "group": None if members is None else torch.cat([state["group"], members]),
        "trust": torch.cat([state["trust"], kept.to(new.y)]),
        "missing": state["missing"] + given.missing,
        **cells,
    }
    return _conditioned(fitted, state, columns, rows, solution, labels)


def relabelled(fitted: Fitted, X: Any, y: Tensor, weight: Tensor, groups: Tensor | None) -> Fitted:
    """A fit of one task, with no warp and no gross errors, for other rows in place of its own."""
    state, raw, index = fitted.state, fitted.read(X), torch.arange(len(y), device=y.device)
    members = None if state["group"] is None else groups
    rows = Rows.of_one_task(fitted.encoding(raw, members), y, Weighing(*state["weighing"]).of(weight, given=True))
    state = state | {"grouping": state["grouping"] | {"ids": groups}, "group": members, "trust": torch.ones_like(y)}
    state |= {"index": index, "rows": len(y)}
    return _conditioned(fitted, state, raw, rows, _solved(fitted, 1, rows.task, rows), fitted.labels)


def _conditioned(
    fitted: Fitted, state: dict[str, Any], columns: Inputs, rows: Rows, solution: Solution, labels: Labels
) -> Fitted:
    state = state | {"x": inputs_state(columns), "task": rows.task, "y": rows.y, "weight": rows.weight}
    state |= {"tuned": solution.tuned.state(), "solution": solution_state(solution.posterior), "calibration": None}
    return Fitted(fitted.recipe, state, fitted.encoding, labels, columns, rows, solution)


def _solved(fitted: Fitted, tasks: int, touched: Tensor, rows: Rows) -> Solution:
    """A task that came after the tuning starts again from the unseen one whenever it gets rows."""
    solution, every = fitted.solution, torch.arange(tasks + 1, device=touched.device)
    new = (every >= fitted.state["tuned_tasks"]) & torch.isin(every, touched)
    like = every.clamp(max=len(fitted.labels)).masked_fill(new, len(fitted.labels))
    tuned = solution.tuned
    if new.any() or tasks > len(fitted.labels):
        tuned = replace(fitted.tuner(), tasks=tasks + 1).restore(placed(with_tasks(tuned, like), rows, new).state())
    return solution.again(tuned, like, rows, fitted.recipe.solver)


def _cells(fitted: Fitted, given: Labelled) -> dict[str, Any]:
    """The state's "index" and "rows". After a wide y, each row counts as a cell for every task."""
    index, count = fitted.state["index"], fitted.state["rows"]
    if not fitted.state["wide"]:
        return {"index": torch.cat([index, count + given.row]), "rows": count + given.count}
    before, width = len(fitted.labels), len(given.labels)
    added = (count // before + given.row) * width + given.rows.task
    return {
        "index": torch.cat([index // before * width + index % before, added]),
        "rows": (count // before + given.count) * width,
    }
