"""The reports of the multi-task estimators."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from torchmtl.data.names import listing
from torchmtl.data.schema import Schema
from torchmtl.gp.warp import Warp
from torchmtl.kernels.covariance import Covariance, TaskMatrix, Term
from torchmtl.kernels.inputs import dense_part
from torchmtl.multitask.curves import Tracer
from torchmtl.multitask.fitted import Fitted
from torchmtl.multitask.held_out import Refits, trained_residuals
from torchmtl.report import BoundsTable, Correlations, Report, Residuals, UseRisk, Variation
from torchmtl.rows import Rows
from torchmtl.solvers.choose import solve
from torchmtl.solvers.merge import MergedPosterior, equal_rows
from torchmtl.solvers.posterior import Posterior, Problem
from torchmtl.validation.drift import Drift
from torchmtl.validation.groups import given_groups, named_groups
from torchmtl.validation.holdout import Split, leave_groups_out, leave_one_out
from torchmtl.validation.outcome import Outcome

MOST_CORRELATED = 200  # tasks in a report's correlation matrix
MOST_TASKS = 5000  # with more, the whole matrix is too large to form


@torch.inference_mode(False)
@torch.no_grad()
def regressor_report(fitted: Fitted, groups: Any, feature: str | int | None) -> Report:
    """See `MultiTaskRegressor.report`."""
    solution, rows, names, splits = fitted.solution, fitted.rows, fitted.labels.names, _splits(fitted, groups)
    split, tracer, posterior = splits[0], Tracer.of(fitted), solution.posterior
    curves = tracer.curves(feature)  # first, so that a wrong name is refused at once
    judged = not fitted.state["trained"]
    outcomes = [
        Outcome.of(rows, each, Refits(fitted, each), every_fold=each is split) if judged else Outcome.untried(rows)
        for each in splits
    ]
    alone = outcomes[0]
    if judged and (rows.task != rows.task[0]).any():
        alone = Outcome.of(rows, split, Refits(fitted, split, share=False), intervals=False)
    notes = [
        *_notes(posterior, fitted.state["missing"], names),
        *data_notes(fitted.schema, fitted.time_name, solution.tuned.warp),
        *trained_note(fitted.state),
        *refit_note(fitted.state),
    ]
    if gross := len(fitted.outliers):
        notes.append(f"Labels set aside as gross errors: {gross:,}. They count in full in the errors above.")
    again = ", with the model tuned again each time" * (Refits(fitted, split).retunes and len(rows) > 1)
    return Report.of_tasks(
        Residuals(rows.y, trained_residuals(fitted), outcomes[0].residual, alone.residual, rows.weight, split.ids),
        rows.task,
        names,
        BoundsTable.of(posterior.problem, names, solution.tuned.warp.scale),
        method=f"Estimated RMSE is from holding out {split.description()}{again}.",
        uses=[UseRisk.of(each.use, *outcome, rows.weight) for each, outcome in zip(splits, outcomes, strict=True)],
        correlations=_correlations(fitted.task_correlation(), names, rows.task) if len(names) <= MOST_TASKS else None,
        curves=curves,
        forecasts=tracer.forecasts(),
        importances=fitted.explainer.importances(),
        variation=Variation(*solution.variation().tolist()),
        notes=notes,
    )


@torch.inference_mode(False)
@torch.no_grad()
def krr_report(posterior: Posterior, schema: Schema, state: dict[str, Any], groups: Any) -> Report:
    """See `MultiTaskKRR.report`."""
    assert isinstance(posterior, MergedPosterior)
    problem, names = posterior.problem, list(range(posterior.problem.covariance.num_tasks))
    points, weight = problem.points, state["weight"]
    rows = Rows(points.x, problem.y, weight, points.task)
    ids = given_groups(groups, state["grouping"], len(problem))
    if ids is None and groups is not None:
        ids = named_groups(groups, schema, dense_part(points.x))
    split = Split.by_row(rows) if ids is None else Split.by_group(rows, ids)
    held_out = alone = Outcome.untried(rows).residual
    if not state["trained"]:
        held_out, alone = _fixed(problem, split, posterior), _fixed(unshared(problem), split, None)
    return Report.of_tasks(
        Residuals(problem.y, posterior.residuals(), held_out, alone, weight, split.ids),
        points.task,
        names,
        BoundsTable.of(problem, names),
        method=f"Estimated RMSE is from holding out {split.description()}, at the kernel's present parameters.",
        correlations=_correlations(_task_correlation(problem), names, points.task),
        notes=[*_notes(posterior, state["missing"], names), *trained_note(state)],
    )


def _fixed(problem: Problem, split: Split, posterior: MergedPosterior | None) -> Tensor:
    """Held-out residuals at fixed settings."""
    if split.use == "rows":
        return leave_one_out(posterior or solve(problem), split.ids).residual
    if not split.whole:
        return leave_groups_out(problem, split.ids, split.fold >= 0).residual
    residual = problem.y.clone()
    for train, test in split.folds(problem.points.task):
        residual[test] -= solve(problem[train.nonzero()[:, 0]], mean_only=True).mean(
            problem.points[test.nonzero()[:, 0]]
        )
    return residual


def _splits(fitted: Fitted, groups: Any) -> list[Split]:
    """Those that apply, the headline first."""
    rows, state, raw = fitted.rows, fitted.state, dense_part(fitted.columns)
    cells = len(fitted.labels) if state["wide"] else 1
    if (ids := given_groups(groups, state["grouping"], state["rows"] // cells)) is not None:
        ids = ids[state["index"].cpu() // cells]
    elif groups is not None:
        ids = named_groups(groups, fitted.schema, raw)
    grouped = None if ids is None else Split.by_group(rows, ids)
    time = None if fitted.encoding.time is None else raw[:, fitted.encoding.time]
    future, inputs = None if time is None else Split.by_time(rows, time), equal_rows(rows.x)
    by_input = time is None and len(inputs.first) > 1 and (cells > 1 or _is_panel(rows, len(inputs.first)))
    gaps = Split.by_group(rows, inputs.of_row, "inputs") if by_input else Split.by_row(rows)
    first = (future, grouped) if groups is None else (grouped, future)
    return [
        split for split in (*first, gaps, None if cells > 1 else Split.by_newcomer(rows, time)) if split is not None
    ]


def _is_panel(rows: Rows, inputs: int) -> bool:
    """Whether every task has one label at nearly every input. A new row then comes with no label of any task."""
    tasks, distinct = len(rows.task.unique()), len(rows.twins.first)
    return tasks > 1 and distinct >= 0.95 * tasks * inputs and bool(rows.repeats.sum() <= 0.1 * distinct)


def unshared(problem: Problem) -> Problem:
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
        f"Tasks without a labelled row: {listing(empty)}.": empty,
        f"The {posterior.name} solver's leave-one-out is approximate.": "leave_one_out" not in posterior.exact,
        f"The solve needed {posterior.jitter:.1e} added to its ridge.": posterior.jitter,
        f"Correlations are for the {MOST_CORRELATED} tasks with most rows.": MOST_CORRELATED < len(names) <= MOST_TASKS,
    }
    return unlabelled_note(missing) + [note for note, applies in notes.items() if applies]


def unlabelled_note(missing: int) -> list[str]:
    return [f"Rows left out for having no label: {missing:,}."] * bool(missing)


def refit_note(state: dict[str, Any]) -> list[str]:
    return list(filter(None, [Drift(*state["drift"]).reason]))


def trained_note(state: dict[str, Any]) -> list[str]:
    trained = (
        "The features come from a network that may have been trained on these labels, so holding rows out would "
        "flatter the error. Measure it with evaluate, on rows that the network has not seen. If it has seen none of "
        "these, fit on X.detach()."
    )
    return [trained] * state["trained"]


def data_notes(schema: Schema, time: str | None, warp: Warp) -> list[str]:
    """What was made of the user's columns."""
    notes = [f"Column {name!r} was ignored: it is {reason}." for name, reason in schema.ignored.items()]
    if time is not None:
        notes.append(f"Column {time!r} was taken as the time.")
    if (power := warp.exponent) is not None:
        scale = "a logarithmic scale" if abs(power) < 0.05 else f"the scale of their power {power:.2f}"
        modelled = "" if power == 1 else f", and are modelled on {scale}"
        notes.append(f"The labels are taken to be never negative{modelled}.")
    return notes
