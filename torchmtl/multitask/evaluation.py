"""The multi-task estimators' reports on rows that they have not seen."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from torchmtl.multitask.assessment import refit_note, unlabelled_note, unshared
from torchmtl.multitask.fitted import Fitted
from torchmtl.multitask.held_out import trained_residuals
from torchmtl.multitask.query import Labelled
from torchmtl.questions.evaluation import measured_report
from torchmtl.report import BoundsTable, Report
from torchmtl.rows import Rows
from torchmtl.solvers.choose import solve
from torchmtl.solvers.posterior import Posterior


def regressor_evaluation(fitted: Fitted, given: Labelled) -> Report:
    """See `MultiTaskRegressor.evaluate`."""
    rows, task = given.rows, given.rows.task.clamp(max=len(fitted.labels))
    answer, alone = (fitted.predictive(rows.x, task, solution) for solution in (None, fitted.alone))
    groups = None if given.groups is None else given.groups[given.row]
    notes = unlabelled_note(given.missing) + refit_note(fitted.state)
    trained = fitted.rows.labelled(trained_residuals(fitted))
    return measured_report(rows, answer, alone.mean(), trained, given.labels.names, groups, notes=notes)


def krr_evaluation(
    posterior: Posterior, state: dict[str, Any], given: Rows, groups: Tensor | None, missing: int
) -> Report:
    """See `MultiTaskKRR.evaluate`."""
    problem, names = posterior.problem, range(posterior.problem.covariance.num_tasks)
    answer, alone = (one.mean(given.points) for one in (posterior, solve(unshared(problem), mean_only=True)))
    trained = Rows(problem.points.x, posterior.residuals(), state["weight"], problem.points.task)
    parts = {"bounds": BoundsTable.of(problem, names), "notes": unlabelled_note(missing)}
    return measured_report(given, answer, alone, trained, names, groups, **parts)
