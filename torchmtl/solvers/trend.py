"""The global part of the large-data solver: which rows it is fitted to, and how much each counts.

Near rows often err together, as the hours of one day do. A fit that took them for independent would follow each such
episode, so their weight is divided by the *design effect*: the number of rows that together tell as much as one
independent row. Such data have fine structure that the cells will take up, so a thinned sample serves the trend.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from torchmtl.kernels.blend import squared_distances
from torchmtl.kernels.covariance import Points
from torchmtl.progress import stage
from torchmtl.solvers import basis
from torchmtl.solvers.basis import Basis, Weights
from torchmtl.solvers.lowrank import LowRank
from torchmtl.solvers.partition import neighbourhoods, scaled
from torchmtl.solvers.posterior import Problem
from torchmtl.solvers.ragged import spaced
from torchmtl.solvers.team import ALONE, Team

WHOLE_ROWS = 40_000  # up to here, the pilot has every row
PILOT_ROWS = 15_000  # beyond, about so many
THINNED_ROWS = 30_000
_NEIGHBOURS = 150
_SPREAD_ROWS = 100  # of a large task: their mean variance stands for that of its other rows
_NOISE_FREE = 1e-5  # of the labels' variance
_MOSTLY_MISSED = 0.9  # see `AtRows.missed`
_ROWS_A_LANDMARK = 16
_CHANCE_EFFECT = 1.6

Mean: TypeAlias = Callable[[Points], Tensor]


class AtRows(NamedTuple):
    """What a trend leaves at the problem's rows.

    Attributes:
        residual: The labels less the trend.
        growth: The factor by which a residual would grow if its row were left out.
        variance: That of the function at a row that is left out.
        missed: The mean share of the residuals' variance that is of the function, and not noise.
    """

    residual: Tensor
    growth: Tensor
    variance: Tensor
    missed: Tensor


class Trend:
    """A low-rank fit to some `rows` of a problem that is sorted by task.

    Args:
        state: As `planned` gives it, or an earlier trend's `state` once it has been solved.
    """

    def __init__(self, problem: Problem, state: dict[str, Any]) -> None:
        self.problem, self.state, self.rows = problem, state, state["rows"]
        self.sample = problem if len(self.rows) == len(problem) else problem[self.rows]
        self.basis = Basis(self.sample, state["basis"])
        self._equations: LowRank | None = None

    @classmethod
    def planned(cls, problem: Problem, rows: Tensor, effect: Tensor | None = None, size: float = 1.0) -> Trend:
        """`effect` is for each task, among all its rows. Among fewer it is smaller, and is the state's "inflation"."""
        task, tasks = problem.points.task, problem.covariance.num_tasks
        sample, inflation = problem if len(rows) == len(problem) else problem[rows], None
        if effect is not None:
            inflation = effect * task[rows].bincount(minlength=tasks) / task.bincount(minlength=tasks).clamp_min(1)
            sample = replace(sample, noise=sample.noise * inflation[sample.points.task])
        return cls(problem, {"rows": rows, "basis": basis.plan(sample, size), "inflation": inflation})

    @property
    def equations(self) -> LowRank:
        if self._equations is None:
            self._equations = LowRank(self.basis, self.sample, self.state["inflation"], self.state.get("factor"))
        return self._equations

    @stage("the trend")
    def solve(self, y: Tensor, team: Team = ALONE) -> Tensor:
        """For those labels of the problem's rows. Returns what is left of them."""
        weights, charge, fitted = self.equations.solve(y[self.rows], team)
        solved = {"weights": list(weights), "charge": charge, "factor": self.equations.factor}
        self.state = self.state | solved | {"jitter": self.equations.jitter}
        mean = torch.full_like(y, torch.nan).index_put_((self.rows,), fitted)
        if len(rest := mean.isnan().nonzero()[:, 0]):
            mean[rest] = self.mean(self.problem.points if len(rest) == len(y) else self.problem.points[rest], team)
        return y - mean

    def mean(self, points: Points, team: Team = ALONE) -> Tensor:
        return self.basis.mean(points, Weights(*self.state["weights"]), team)

    def variance(self, points: Points) -> Tensor:
        within, missed = self.equations.spread(points)
        return within + missed.maximum(self.state["missed"][points.task])

    def left_out(self) -> tuple[Tensor, Tensor, Tensor]:
        """The parts of `AtRows` that do not depend on the labels. It completes the `state`."""
        points, task, ((within, missed), noise) = self.sample.points, self.problem.points.task, self.equations.at_rows()
        if len(lacking := within.isnan().nonzero()[:, 0]):
            lacking = lacking[spaced(points.task[lacking], _SPREAD_ROWS)]
            within[lacking], missed[lacking] = self.equations.spread(points[lacking])
        some = within.isfinite().nonzero()[:, 0]
        within, missed, leverage = within[some], missed[some], (within / noise)[some].clamp(max=1 - 1e-9)
        growth, variance, missed = (
            self._task_means(values, points.task[some])[task].index_put((self.rows[some],), values)
            for values in (1 / (1 - leverage), within / (1 - leverage), missed)
        )
        growth = torch.ones_like(growth).index_put((self.rows,), growth[self.rows])
        self.state = self.state | {"missed": self._task_means(missed, task)}
        missed = missed.maximum(self.state["missed"][task])
        return growth, variance + missed, (missed / (missed + self.problem.noise)).mean()

    def _task_means(self, values: Tensor, task: Tensor) -> Tensor:
        means = values.new_zeros(self.problem.covariance.num_tasks)
        return means.scatter_reduce(0, task, values, "mean", include_self=False)


class Pilot:
    """A first trend, on all rows if they are few and else on a sample. It shows what the final one needs.

    Attributes:
        rows, sample: The positions of its rows, and those rows.
        left: What it leaves at them.
        noisy: Without noise the kernel explains everything, so what is left over wants a higher rank and nothing else.
    """

    def __init__(self, problem: Problem) -> None:
        self.problem, self.is_whole, task = problem, len(problem) <= WHOLE_ROWS, problem.points.task
        every = torch.arange(len(task), device=task.device)
        self.rows = every if self.is_whole else _sample(task)
        self.sample = problem if self.is_whole else problem[self.rows]
        self.trend = Trend.planned(self.sample, every[: len(self.rows)])
        self.left = AtRows(self.trend.solve(self.sample.y), *self.trend.left_out())
        self._solved = self.trend.state
        self.noisy = bool(problem.noise.median() > _NOISE_FREE * problem.y.var(correction=0))

    @property
    def suffices(self) -> bool:
        """Whether it has every row, and every shared feature that they can resolve."""
        return self.is_whole and not self.trend.state["basis"]["full"]

    def plan(self, prior: Mean | None = None) -> tuple[dict[str, Any], AtRows | None]:
        """The state of a `Trend` with that prior mean. If the pilot itself serves, it is solved."""
        problem, task, sample = self.problem, self.problem.points.task, self.sample
        self.trend.state, left = self._solved, self.left
        if prior:
            left = left._replace(residual=self.trend.solve(sample.y - prior(sample.points)))
        effect = self._design_effect(prior, left) if self.noisy else 1.0
        # With few rows to a feature, the trend would follow their noise and leave the cells nothing to go by.
        richer = left.missed > _MOSTLY_MISSED and (len(problem) > _ROWS_A_LANDMARK * basis.LANDMARKS or not self.noisy)
        size = 0.5 if prior else 2.0 if richer else 1.0  # a prior mean does the work of a higher rank
        if effect == 1 and size <= 1 and self.is_whole:
            self.trend.equations.forget_rows()
            return self.trend.state, left
        if effect == 1:
            return Trend.planned(problem, torch.arange(len(task), device=task.device), None, size).state, None
        # The rows of a small task are far apart, so each still counts in full.
        counts = task.bincount(minlength=problem.covariance.num_tasks)
        crowding = (counts - basis.ANCHORS).clamp_min(0).to(problem.y) / counts.max()
        every = (crowding * len(problem) / THINNED_ROWS).clamp_min(1)
        by_task = (1 + (effect - 1) * crowding).maximum(every)
        return Trend.planned(problem, spaced(task, (counts / every).ceil().long()), by_task, size).state, None

    def _design_effect(self, prior: Mean | None, left: AtRows) -> float:
        """The largest sum of a residual's correlations with itself and its nearest rows; 1 if that could be chance."""
        z = scaled(self.problem.covariance, self.problem.points)
        near = neighbourhoods(z, 300, 10)
        chosen, sizes, together = torch.cat(near), [len(rows) for rows in near], []
        sample = self.problem[chosen]
        if self.is_whole:
            residuals, variance = (left.residual * left.growth)[chosen], left.variance[chosen]
            within = (variance + sample.noise) * (1 - 1 / left.growth[chosen])
        else:
            residuals = sample.y - self.trend.mean(sample.points) - (prior(sample.points) if prior else 0)
            within, missed = self.trend.equations.spread(sample.points)
            variance = within + missed
        residuals = (residuals / (variance + sample.noise).sqrt()).clamp(-4, 4)
        errors = (within / (variance + sample.noise)).sqrt()  # the pilot's own error is shared by neighbours too
        for rows, residual, error in zip(near, residuals.split(sizes), errors.split(sizes), strict=True):
            nearest = squared_distances(z[rows], z[rows]).topk(min(_NEIGHBOURS, len(rows)), largest=False).indices
            together.append((residual @ residual[nearest] - error @ error[nearest]).cumsum(0))
        # A misfit far below the problem's stated noise calls for no more smoothing, however correlated it is.
        effect = float(torch.stack(together).sum(0).max()) / float(
            (residuals @ residuals).maximum((sample.noise / (variance + sample.noise)).sum())
        )
        return effect if effect > _CHANCE_EFFECT else 1.0


def _sample(task: Tensor) -> Tensor:
    """About `PILOT_ROWS` rows: a share of each large task's, and small tasks whole or not at all."""
    counts = task.bincount()
    most = (counts * PILOT_ROWS // len(task)).clamp_min(basis.ANCHORS)
    every = int(most.minimum(counts).sum()) / PILOT_ROWS
    if every > 1.5:
        most = most * (torch.arange(len(counts), device=task.device) % round(every) == 0).logical_or(
            most > basis.ANCHORS
        )
    return spaced(task, most)
