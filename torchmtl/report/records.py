"""The parts of a report. Everything is in the units of y."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from torchmtl.risk.bounds import Bound
from torchmtl.risk.verdict import gain

MOST_POINTS = 3000  # in a scatter plot
UNASSESSED = "not assessed"  # the verdict of a report in which no row was held out


class TaskRisk(NamedTuple):
    """One line of a report. A value that cannot be told is NaN.

    Attributes:
        empirical_rmse: On the rows that the model was fitted to: the root of the empirical risk.
        estimated_rmse: To expect on new rows: the root of the estimated true risk.
        alone_rmse: The same, had the task been learned from its own rows alone.
        gain: 1 - `estimated_rmse` / `alone_rmse`, with a 90% confidence interval from `gain_low` to `gain_high`.
        verdict: "helped", "no clear difference" or "hurt"; "not assessed" if the report has no held-out row.
        bound_rmse: The root of the empirical risk plus the papers' bound on the gap. It is no error bar.
        bound_vacuous: Whether that bound exceeds the largest possible loss.
    """

    task: str | int
    rows: int
    empirical_rmse: float
    estimated_rmse: float
    alone_rmse: float
    gain: float
    gain_low: float
    gain_high: float
    verdict: str
    bound_rmse: float
    bound_vacuous: bool | None


class UseRisk(NamedTuple):
    """The error to expect in one use, and the share of labels that 90% intervals held, on so many held-out rows.

    Attributes:
        use: "future", "groups", "rows", "inputs", "newcomer" or "given".
    """

    use: str
    rows: int
    estimated_rmse: float
    coverage: float

    @classmethod
    def of(cls, use: str, residual: Tensor, covered: Tensor, weight: Tensor) -> UseRisk:
        """The first two are NaN for a row that was not tried."""
        tried = residual.isfinite()
        rmse = math.sqrt((weight * residual.square())[tried].sum() / weight[tried].sum())
        return cls(use, int(tried.sum()), rmse, float(covered.nanmean()))


class HeldOut(NamedTuple):
    """Labels beside their held-out predictions, for a sample of the rows."""

    observed: Tensor
    predicted: Tensor


class Correlations(NamedTuple):
    """The learned correlations between the named tasks."""

    tasks: list[str | int]
    matrix: Tensor


class Variation(NamedTuple):
    """Shares of the labels' variation, which sum to 1: what the tasks share, what is each task's own, and noise."""

    shared: float
    own: float
    noise: float


class Curve(NamedTuple):
    """One task's prediction and 90% interval along a grid, NaN far from its rows, and rows to draw beside it."""

    task: str | int
    mean: Tensor
    lower: Tensor
    upper: Tensor
    x: Tensor | None = None
    y: Tensor | None = None


class Curves(NamedTuple):
    """Fitted curves along one feature. `remark` says what was done with the other features, if there are any."""

    feature: str
    grid: Tensor
    curves: list[Curve]
    remark: str = ""


class Forecast(NamedTuple):
    """One task's recent labels `y` and their `fit` at the times `x`; its prediction and 90% interval `ahead`."""

    task: str | int
    x: Tensor
    y: Tensor
    fit: Tensor
    ahead: Tensor
    mean: Tensor
    lower: Tensor
    upper: Tensor


class Forecasts(NamedTuple):
    """Forecasts along the column `time`. If it is `dated`, times are days since 1970. `remark` says what is assumed."""

    time: str
    dated: bool
    forecasts: list[Forecast]
    remark: str = ""


@dataclass(frozen=True)
class Residuals:
    """What a report is computed from: vectors with one entry per training row.

    Attributes:
        y: The labels.
        fitted: Label minus the model's own prediction.
        held_out: Label minus a prediction that did not use it; NaN for a row that was not assessed.
        alone: The same, from a model that sees no other task; NaN where there is none.
        weight: The rows' weights, if they differ.
        groups: Integer ids of the groups that were held out whole, if any.
    """

    y: Tensor
    fitted: Tensor
    held_out: Tensor
    alone: Tensor
    weight: Tensor | None = None
    groups: Tensor | None = None

    def __getitem__(self, index: Tensor) -> Residuals:
        return Residuals(**{name: None if part is None else part[index] for name, part in vars(self).items()})  # type: ignore[arg-type]

    def summary(self, name: str | int, gap: Bound | None) -> TaskRisk:
        """The line of the report for these rows, given the bound on their gap R - R_emp."""
        empirical = self._rmse(self.fitted)
        paired = self[(self.held_out + self.alone).isfinite()]
        change = gain(paired.held_out, paired.alone, weight=paired.weight, groups=paired.groups)
        risks = empirical, self._rmse(self.held_out), self._rmse(self.alone)
        bound = (math.nan, None) if gap is None else (math.sqrt(empirical**2 + gap.value), gap.vacuous)
        return TaskRisk(name, len(self.y), *risks, *change, change.verdict, *bound)

    def sample(self) -> HeldOut:
        known = self[self.held_out.isfinite()]
        shown = known[spread_sample(len(known.y), MOST_POINTS)]
        return HeldOut(shown.y.cpu(), (shown.y - shown.held_out).cpu())

    def _rmse(self, residual: Tensor) -> float:
        weight = residual.isfinite() * (1 if self.weight is None else self.weight)
        return math.sqrt((weight * residual.square()).nansum() / weight.sum())


def spread_sample(size: int, most: int) -> Tensor:
    """Up to `most` of the positions below `size`: sorted, pseudo-random and always the same."""
    return torch.randperm(size, device="cpu", generator=torch.Generator().manual_seed(0))[:most].sort().values
