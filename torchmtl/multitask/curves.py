"""A fitted regressor's predictions along one feature, for plotting."""

from __future__ import annotations

import torch
from torch import Tensor

from torchmtl.data.names import find_columns
from torchmtl.kernels.covariance import Points
from torchmtl.kernels.inputs import SparseRows, dense_part
from torchmtl.multitask.fitted import Fitted
from torchmtl.report.records import Curve, Curves, spread_sample
from torchmtl.validation.distribution import interval
from torchmtl.validation.outcome import COVERAGE

MOST_TASKS = 9
MOST_DOTS = 500  # per task
MOST_TRIED = 100  # features, in looking for the strongest
STEPS = 150


def fitted_curves(fitted: Fitted, feature: str | int | None) -> Curves | None:
    """The curves of the tasks with most rows, with other features as in the most central training row.

    Args:
        feature: A numeric feature's name or position in X. By default, the one that moves the predictions most.
    """
    sample, raw = fitted.rows, dense_part(fitted.columns)
    counts = sample.task.bincount()
    tasks = counts.argsort(descending=True, stable=True)[: min(MOST_TASKS, int((counts > 0).sum()))].sort().values
    central = (dense_part(sample.x)[:, : fitted.encoding.layout.linear].square().sum(1) + raw.isnan().sum(1)).argmin()

    def sweep(column: int, steps: int, tasks: Tensor) -> tuple[Tensor, Points]:
        known = raw[:, column][~raw[:, column].isnan()]
        grid = known.min() + (known.max() - known.min()) * torch.linspace(0, 1, steps).to(raw)
        rows = fitted.columns[central.repeat(len(tasks) * steps)]
        dense_part(rows)[:, column] = grid.repeat(len(tasks))
        return grid, Points(fitted.encoding(rows), tasks.repeat_interleave(steps))

    def effect(column: int) -> tuple[bool, float]:
        """Whether the feature is more than a flag, and the spread of the predictions over the values it takes."""
        grid, points = sweep(column, 9, tasks[:3])
        values = raw[:: len(raw) // 200 + 1, column].contiguous()
        taken = torch.bucketize(values, (grid[1:] + grid[:-1]) / 2)
        spread = fitted.solution.posterior.mean(points).reshape(-1, 9)[:, taken].var(1, correction=0).sum().item()
        return len(values.unique()) > 2, spread

    if not (candidates := curve_columns(fitted, feature)):
        return None
    column = max(candidates[:: len(candidates) // MOST_TRIED + 1], key=effect)
    grid, points = sweep(column, STEPS, tasks)
    predictive = fitted.solution.predictive(points)
    bands = (values.reshape(-1, STEPS) for values in (predictive.mean(), *interval(predictive, COVERAGE)))
    lone, curves = raw.shape[1] == 1 and not isinstance(fitted.columns, SparseRows), []
    for task, mean, low, high in zip(tasks.tolist(), *bands, strict=True):
        rows = (sample.task == task).nonzero()[:, 0]
        rows = rows[spread_sample(len(rows), MOST_DOTS)]
        dots = (raw[rows, column], sample.y[rows]) if lone else ()
        curves.append(Curve(fitted.labels.names[task], mean, low, high, *dots))
    remarks = {
        f"{len(tasks)} of {int((counts > 0).sum()):,} tasks": (counts > 0).sum() > len(tasks),
        "other features held at typical values": not lone,
    }
    return Curves(fitted.schema.names[column], grid, curves, "; ".join(text for text, on in remarks.items() if on))


def curve_columns(fitted: Fitted, feature: str | int | None) -> list[int]:
    """The dense columns that hold a numeric feature which varies, or the one that is asked for."""
    schema, varying = fitted.schema, set(fitted.encoding.scaler.source.tolist())
    columns = [column for column, numeric in enumerate(schema.numeric) if numeric and column in varying]
    if feature is None:
        return columns
    named = {schema.names[column]: column for column in columns}
    if not isinstance(feature, str):
        feature = next((name for name, column in named.items() if schema.groups[column] == feature), str(feature))
    return [named[find_columns([feature], list(named), "The set of numeric features that vary")[0]]]
