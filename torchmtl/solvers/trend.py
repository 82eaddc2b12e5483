"""The global part of the large-data solver: which rows it is fitted to, how much each counts, and at what rank.

Near rows often err together, as the hours of one day do. A fit that took them for independent would follow each such
episode, so their weight is divided by the *design effect*: the number of rows that together tell as much as one
independent row. Such data have fine structure that the cells will take up, so a thinned sample serves the trend.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any, TypeAlias

import torch
from torch import Tensor

from torchmtl.kernels.blend import squared_distances
from torchmtl.kernels.covariance import Points
from torchmtl.solvers import lowrank
from torchmtl.solvers.partition import neighbourhoods, scaled
from torchmtl.solvers.posterior import Problem
from torchmtl.solvers.primal import PrimalPosterior
from torchmtl.solvers.team import ALONE, Team

PILOT_ROWS = 6000
THINNED_ROWS = 60_000
_NOISE_FREE = 1e-5  # of the labels' variance
_MEAN_WIDTH = 64  # numbers that a prior mean is taken to hold for each row
_NEIGHBOURS = 150
_VARIANCE_ROWS = 20_000

Mean: TypeAlias = Callable[[Points], Tensor]


class Trend:
    """A low-rank kernel's fit to what the `prior` mean, if there is one, leaves of the labels."""

    def __init__(
        self, problem: Problem, planned: dict[str, Any], prior: Mean | None, state: dict[str, Any] | None, team: Team
    ) -> None:
        self.problem = problem = _solvable(problem)
        self.planned, self.prior = planned, prior
        noise = problem.noise * (planned["effect"] / planned["every"])[problem.points.task]
        self._low = replace(problem, covariance=lowrank.low_rank(problem, planned["ranks"]), noise=noise)
        self._team = team
        self.primal = self._solve(problem.y if state else self.labels, state, team)  # only a new solve reads y

    @cached_property
    def labels(self) -> Tensor:
        """Less the prior mean."""
        return self.problem.y - self._prior_mean(self.problem.points, self._team)

    def _solve(self, y: Tensor, state: dict[str, Any] | None, team: Team = ALONE) -> PrimalPosterior:
        low, rows = replace(self._low, y=y), self.planned["rows"]
        return PrimalPosterior(low[rows] if len(rows) < len(low) else low, state, team)

    @property
    def in_episodes(self) -> bool:
        """Whether near rows err together."""
        return bool(self.planned["effect"].max() > 1)

    def mean(self, points: Points) -> Tensor:
        return self.primal.mean(points) + self._prior_mean(points, ALONE)

    def _prior_mean(self, points: Points, team: Team) -> Tensor | float:
        if self.prior is None:
            return 0.0
        parts = [points[rows] for rows in points.blocks(_MEAN_WIDTH)]
        return torch.cat(list(team.map(self.prior, parts, self.problem.y)))

    def residuals(self) -> Tensor:
        return self.labels - self.primal.mean(self.problem.points, self._team)

    def residuals_without(self, rows: Tensor) -> Tensor:
        """At those rows, had the kernel been fitted to the others alone."""
        others = self.planned["rows"][~torch.isin(self.planned["rows"], rows)]
        if not len(others):
            return self.labels[rows]
        rest = PrimalPosterior(replace(self._low, y=self.labels)[others])
        return self.labels[rows] - rest.mean(self.problem.points[rows])

    def charge(self) -> Tensor:
        """What the kernel's log evidence loses for its weights, misfit aside."""
        primal = self.primal if self.prior is None else self._solve(self.labels, self.primal.state())
        low = primal.problem
        misfit = ((low.y - primal.fitted).square() / low.noise + (2 * math.pi * low.noise).log()).sum() / 2
        return -primal.log_evidence() - misfit

    def left_out(self) -> tuple[Tensor, Tensor]:
        """For each row, the share by which its residual would grow if it were left out, and the variance then."""
        problem, variance = self.problem, self._variance_at_rows()
        leverage = (variance / (problem.noise * self.planned["effect"][problem.points.task])).clamp(max=1 - 1e-9)
        growth = 1 / (1 - leverage)
        flattery = torch.ones_like(growth)
        if self.prior is not None:
            flattery.mul_(self.planned["flattery"]).index_fill_(0, self.planned["unseen"], 1)
        return growth * flattery - 1, variance * growth

    def _variance_at_rows(self) -> Tensor:
        """In a large task it is small, and the mean of a sample stands for most rows."""
        points, tasks = self.problem.points, self.problem.covariance.num_tasks
        task = points.task
        rows = _thinned(task, task.bincount(minlength=tasks) // max(200, _VARIANCE_ROWS // tasks))
        variance = self.primal.variance(points[rows])
        means = variance.new_zeros(tasks).scatter_reduce(0, task[rows], variance, "mean", include_self=False)
        return means[task].index_put((rows,), variance)


class Pilot:
    """A first fit to a sample of the rows, from which a `Trend` is planned. The problem is sorted by task.

    Attributes:
        noisy: Without noise the kernel explains everything, so what is left over wants a higher rank and nothing else.
        rows, fit: The sample, and the fit to it.
    """

    def __init__(self, problem: Problem, cell_rows: int) -> None:
        self.noisy = bool(problem.noise.median() > _NOISE_FREE * problem.y.var(correction=0))
        self.problem = problem = _solvable(problem)
        self.z, task = scaled(problem.covariance, problem.points), problem.points.task
        self.counts = task.bincount(minlength=problem.covariance.num_tasks)
        (self.probe,), self.near = neighbourhoods(self.z, cell_rows, 1), neighbourhoods(self.z, 300, 10)
        self.rows = _thinned(task, self.counts * len(problem) // self.counts.max() // PILOT_ROWS)
        self.planner = lowrank.Planner(problem, self.probe, lowrank.SHARED_RANKS[0])
        self.fit = self.fitted_by(self.planner)

    def fitted_by(self, planner: lowrank.Planner) -> PrimalPosterior:
        covariance = lowrank.low_rank(self.problem, planner.plan(self.problem.noise[self.probe]))
        return PrimalPosterior(replace(self.problem, covariance=covariance)[self.rows])


def plan(pilot: Pilot, prior: Mean | None = None) -> dict[str, Any]:
    """Plain state for a `Trend` with that prior mean."""
    problem, planner, first, probe, counts = pilot.problem, pilot.planner, pilot.fit, pilot.probe, pilot.counts
    task = problem.points.task
    if prior:  # it takes up what a higher rank would
        touched = torch.cat([pilot.rows, *pilot.near]).unique()
        problem = replace(problem, y=problem.y.index_add(0, touched, -prior(problem.points[touched])))
        first = PrimalPosterior(replace(first.problem, y=problem.y[pilot.rows]))
    elif (most := lowrank.highest_rank(len(problem))) > lowrank.SHARED_RANKS[0]:
        planner = lowrank.Planner(problem, probe, most)
        first = pilot.fitted_by(planner)
    effect = _design_effect(problem, first, pilot.z, pilot.near) if pilot.noisy else 1.0
    # The rows of a small task are far apart, so each still counts in full.
    size = counts.to(problem.y) / counts.max()
    by_task, every = 1 + (effect - 1) * size, torch.ones_like(counts)
    if effect > 1:
        power = 2 if prior else 1  # what a prior mean leaves of such rows is mostly episodes
        every = (power * size * len(problem) / THINNED_ROWS).ceil().long().clamp_min(1)
        by_task = by_task.maximum(every) ** power
        if prior:
            planner = lowrank.Planner(problem, probe, lowrank.SHARED_RANKS[0] // 2)
    ranks = planner.plan(problem.noise[probe] * by_task[task[probe]])
    return {"ranks": ranks, "rows": _thinned(task, every), "effect": by_task, "every": every}


def _solvable(problem: Problem) -> Problem:
    """With no less noise than normal equations can resolve. The cells recover what this smooths away."""
    least = 10 * torch.finfo(problem.y.dtype).eps * problem.covariance.diagonal(problem.points).sum()
    return replace(problem, noise=problem.noise.clamp_min(least.detach()))


def _thinned(task: Tensor, every: Tensor) -> Tensor:
    """One row in `every[t]` of each task t."""
    position = torch.arange(len(task), device=task.device) - torch.searchsorted(task, task)
    return (position % every.clamp_min(1)[task] == 0).nonzero()[:, 0]


def _design_effect(problem: Problem, pilot: PrimalPosterior, z: Tensor, near: list[Tensor]) -> float:
    """The largest sum of a residual's correlations with itself and its nearest rows; 1 if that could be chance."""
    together, alone, sizes, sample = [], 0.0, [len(rows) for rows in near], problem[torch.cat(near)]
    residuals = ((sample.y - pilot.mean(sample.points)) / sample.noise.sqrt()).clamp(-4, 4)
    errors = (pilot.variance(sample.points) / sample.noise).sqrt()  # the pilot's own error is shared by neighbours too
    for rows, residual, error in zip(near, residuals.split(sizes), errors.split(sizes), strict=True):
        nearest = squared_distances(z[rows], z[rows]).topk(min(_NEIGHBOURS, len(rows)), largest=False).indices
        together.append((residual @ residual[nearest] - error @ error[nearest]).cumsum(0))
        alone += float(residual @ residual)
    # A misfit far below the problem's stated noise calls for no more smoothing, however correlated it is.
    effect = float(torch.stack(together).sum(0).max()) / max(alone, len(sample))
    return effect if effect > 1.6 else 1.0
