"""A report whose errors are measured, on rows that the model has not seen."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from torchmtl.report import Report, Residuals, UseRisk
from torchmtl.rows import Rows
from torchmtl.validation.distribution import Distribution, interval
from torchmtl.validation.outcome import COVERAGE


def measured_report(
    given: Rows,
    answer: Distribution | Tensor,
    alone: Tensor,
    trained: Rows,
    names: Sequence[str | int],
    groups: Tensor | None,
    **parts: Any,
) -> Report:
    """A line for each task among the `given` rows. `parts` are further arguments of `Report.of_tasks`.

    Args:
        answer: What the model says of their labels, or just its predictions.
        alone: The predictions of a model that shares nothing.
        trained: The training rows, with their residuals for labels.
        groups: Ids of the given rows that are not independent.
    """
    residual = given.y - (answer if isinstance(answer, Tensor) else answer.mean())
    uses = []
    if not isinstance(answer, Tensor):
        lower, upper = interval(answer, COVERAGE)
        uses = [UseRisk.of("given", residual, ((lower <= given.y) & (given.y <= upper)).to(given.y), given.weight)]
    mine = torch.isin(trained.task, given.task)
    blank, none = torch.full_like(given.y, torch.nan), torch.full_like(trained.y[mine], torch.nan)
    pairs = (given.y, none), (blank, trained.y[mine]), (residual, none), (given.y - alone, none)
    groups = None if groups is None else torch.cat([groups, trained.task[mine]])
    y, fitted, held_out, unshared = map(torch.cat, pairs)
    residuals = Residuals(y, fitted, held_out, unshared, torch.cat([given.weight, trained.weight[mine]]), groups)
    method = f"RMSE is measured on the {len(given):,} rows given, which the model must not have seen."
    task = torch.cat([given.task, trained.task[mine]])
    report = Report.of_tasks(residuals, task, names, method=method, uses=uses, measured=True, **parts)
    counts = given.task.unique(return_counts=True)[1].tolist()
    lines = [line._replace(rows=count) for line, count in zip(report.tasks, counts, strict=True)]
    return replace(report, tasks=lines, overall=report.overall._replace(rows=len(given)))
