"""The reports of the multi-task estimators."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from torchmtl.data.names import listing
from torchmtl.data.schema import Schema
from torchmtl.kernels.covariance import Covariance, TaskMatrix, Term
from torchmtl.kernels.inputs import dense_part
from torchmtl.multitask.curves import fitted_curves
from torchmtl.multitask.fitted import Fitted
from torchmtl.multitask.sample import Sample
from torchmtl.report import BoundsTable, Correlations, Report, Residuals
from torchmtl.solvers.merge import MergedPosterior, equal_rows
from torchmtl.solvers.posterior import Posterior, Problem
from torchmtl.validation.groups import given_groups, named_groups
from torchmtl.validation.holdout import FOLDS, Plan, Scaled

MOST_CORRELATED = 200  # tasks in a report's correlation matrix
MOST_TASKS = 5000  # with more, the whole matrix is too large to form


@torch.inference_mode(False)
@torch.no_grad()
def regressor_report(fitted: Fitted, groups: Any, feature: str | int | None) -> Report:
    """See `MultiTaskRegressor.report`."""
    solution, names = fitted.solution, fitted.labels.names
    sample, posterior, task = solution.sample, solution.posterior, solution.sample.points.task
    ids, unit = _groups(fitted, groups)
    plan, curves = Plan.of(posterior, ids, fitted.recipe.solver), fitted_curves(fitted, feature)
    held_out, again = fitted.held_out(plan)
    alone = fitted.held_out(plan, share=False)[0] if (task != task[0]).any() else held_out
    residuals = Residuals(
        sample.y, posterior.residuals() * solution.tuned.scale[task], held_out, alone, sample.weight, plan.ids
    )
    return Report.of_tasks(
        residuals,
        task,
        names,
        BoundsTable.of(posterior.problem, names, solution.tuned.scale),
        method=_method(plan, unit, ", with the model tuned again without it" if again else ""),
        correlations=_correlations(fitted.task_correlation(), names, task) if len(names) <= MOST_TASKS else None,
        curves=curves,
        notes=[*_notes(posterior, fitted.state["missing"], names), *_data_notes(fitted)],
    )


@torch.inference_mode(False)
@torch.no_grad()
def krr_report(posterior: Posterior, schema: Schema, state: dict[str, Any], solver: str, groups: Any) -> Report:
    """See `MultiTaskKRR.report`."""
    assert isinstance(posterior, MergedPosterior)
    problem, names = posterior.problem, list(range(posterior.problem.covariance.num_tasks))
    points, ones = problem.points, torch.ones_like(problem.y)
    ids = given_groups(groups, state["grouping"], len(problem))
    if ids is None and groups is not None:
        ids = named_groups(groups, schema, dense_part(points.x))
    plan = Plan.of(posterior, ids, solver)
    held_out = plan.fixed(Scaled(problem, ones), posterior)
    alone = replace(plan, solver="auto").fixed(Scaled(_unshared(problem), ones))
    weight = state["weight"]
    return Report.of_tasks(
        Residuals(problem.y, posterior.residuals(), held_out, alone, weight, plan.ids),
        points.task,
        names,
        BoundsTable.of(problem, names),
        method=_method(plan, "row" if ids is None else "group", ", at the kernel's present parameters"),
        correlations=_correlations(_task_correlation(problem), names, points.task),
        notes=_notes(posterior, state["missing"], names),
    )


def _groups(fitted: Fitted, groups: Any) -> tuple[Tensor | None, str]:
    """The ids of the training rows' groups, and what to call a group."""
    cells = len(fitted.labels) if fitted.state["wide"] else 1
    if (ids := given_groups(groups, fitted.state["grouping"], fitted.state["rows"] // cells)) is not None:
        return ids[fitted.state["index"].cpu() // cells], "group"
    if groups is not None:
        return named_groups(groups, fitted.schema, dense_part(fitted.columns)), "group"
    inputs = equal_rows(fitted.solution.sample.points.x)
    if len(inputs.first) > 1 and (cells > 1 or _is_panel(fitted.solution.sample, len(inputs.first))):
        return inputs.of_row, "input"
    return None, "row"


def _is_panel(sample: Sample, inputs: int) -> bool:
    """Whether every task has one label at nearly every input. A new row then comes with no label of any task."""
    tasks, distinct = len(sample.points.task.unique()), len(sample.groups.first)
    return tasks > 1 and distinct >= 0.95 * tasks * inputs and bool(sample.repeats.sum() <= 0.1 * distinct)


def _method(plan: Plan, unit: str, tuning: str) -> str:
    count = int(plan.ids.max()) + 1
    what = f"one {unit} at a time" if not plan.by_fold or count <= FOLDS else f"a third of the {unit}s at a time"
    extent = {"row": "", "group": f" (there are {count:,})", "input": " (from all tasks at once)"}[unit]
    return f"Estimated RMSE is from holding out {what}{extent}{tuning}."


def _unshared(problem: Problem) -> Problem:
    terms = tuple(Term(kernel, TaskMatrix(own=tasks.diagonal())) for kernel, tasks in problem.covariance.terms)
    return replace(problem, covariance=Covariance(terms))


def _task_correlation(problem: Problem) -> Tensor:
    ids, x = torch.arange(problem.covariance.num_tasks, device=problem.y.device), problem.points.x
    total = torch.stack([k.diagonal(x).mean() * tasks.cross(ids, ids) for k, tasks in problem.covariance.terms]).sum(0)
    spread = total.diagonal().sqrt()
    return (total / spread / spread[:, None]).nan_to_num(0.0)


def _correlations(matrix: Tensor, names: list[Any], task: Tensor) -> Correlations:
    shown = task.bincount(minlength=len(names)).argsort(descending=True, stable=True)[:MOST_CORRELATED].sort().values
    return Correlations([names[position] for position in shown.tolist()], matrix[shown][:, shown].cpu())


def _notes(posterior: Posterior, missing: int, names: list[Any]) -> list[str]:
    counts = posterior.problem.points.task.bincount(minlength=len(names)).tolist()
    empty = [name for name, count in zip(names, counts, strict=True) if not count]
    notes = {
        f"Rows left out for having no label: {missing:,}.": missing,
        f"Tasks without a labelled row: {listing(empty)}.": empty,
        f"The {posterior.name} solver's leave-one-out is approximate.": "leave_one_out" not in posterior.exact,
        f"The solve needed {posterior.jitter:.1e} added to its ridge.": posterior.jitter,
        f"Correlations are for the {MOST_CORRELATED} tasks with most rows.": MOST_CORRELATED < len(names) <= MOST_TASKS,
    }
    return [note for note, applies in notes.items() if applies]


def _data_notes(fitted: Fitted) -> list[str]:
    notes = [f"Column {name!r} was ignored: it is {reason}." for name, reason in fitted.schema.ignored.items()]
    if outliers := len(fitted.outliers):
        notes.append(f"Labels down-weighted as gross errors: {outliers:,}. They count in full in the errors above.")
    return notes
