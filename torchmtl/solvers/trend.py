"""The global part of the large-data solver: which rows it is fitted to, how much each counts, and at what rank.

Near rows often err together, as the hours of one day do. A fit that took them for independent would follow each such
episode, so their weight is divided by the *design effect*: the number of rows that together tell as much as one
independent row. Such data have fine structure that the cells will take up, so a thinned sample serves the trend.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from torchmtl.kernels.blend import squared_distances
from torchmtl.solvers import lowrank
from torchmtl.solvers.partition import neighbourhoods, scaled
from torchmtl.solvers.posterior import Problem
from torchmtl.solvers.primal import PrimalPosterior
from torchmtl.solvers.team import Team

PILOT_ROWS = 6000
THINNED_ROWS = 60_000
_NEIGHBOURS = 150
_VARIANCE_ROWS = 20_000


def plan(problem: Problem, cell_rows: int) -> dict[str, Any]:
    """Plain state for `solve`. The problem is sorted by task."""
    z, task = scaled(problem.covariance, problem.points), problem.points.task
    counts = task.bincount(minlength=problem.covariance.num_tasks)
    (probe,), near = neighbourhoods(z, cell_rows, 1), neighbourhoods(z, 300, 10)
    planner = lowrank.Planner(problem, probe)
    ranks = planner.plan(problem.noise[probe])
    rows = _thinned(task, counts * len(problem) // counts.max() // PILOT_ROWS)
    pilot = PrimalPosterior(replace(problem, covariance=lowrank.low_rank(problem, ranks))[rows])
    effect = _design_effect(problem, pilot, z, near)
    # The rows of a small task are far apart, so each still counts in full.
    size = counts.to(problem.y) / counts.max()
    by_task, every = 1 + (effect - 1) * size, torch.ones_like(counts)
    if effect > 1:
        every = (size * len(problem) / THINNED_ROWS).ceil().long().clamp_min(1)
        by_task = by_task.maximum(every)
        ranks = planner.plan((problem.noise * by_task[task])[probe])
    return {"ranks": ranks, "rows": _thinned(task, every), "effect": by_task, "every": every}


def solve(problem: Problem, planned: dict[str, Any], state: dict[str, Any] | None, team: Team) -> PrimalPosterior:
    noise = problem.noise * (planned["effect"] / planned["every"])[problem.points.task]
    low = replace(problem, covariance=lowrank.low_rank(problem, planned["ranks"]), noise=noise)
    return PrimalPosterior(low[planned["rows"]] if len(planned["rows"]) < len(low) else low, state, team)


def variance_at_rows(trend: PrimalPosterior, problem: Problem) -> Tensor:
    """The trend's variance at each row. In a large task it is small, and the mean of a sample stands for most rows."""
    task = problem.points.task
    counts = task.bincount(minlength=problem.covariance.num_tasks)
    rows = _thinned(task, counts // max(200, _VARIANCE_ROWS // len(counts)))
    variance = trend.variance(problem.points[rows])
    means = variance.new_zeros(len(counts)).scatter_reduce(0, task[rows], variance, "mean", include_self=False)
    return means[task].index_put((rows,), variance)


def _thinned(task: Tensor, every: Tensor) -> Tensor:
    """One row in `every[t]` of each task t."""
    position = torch.arange(len(task), device=task.device) - torch.searchsorted(task, task)
    return (position % every.clamp_min(1)[task] == 0).nonzero()[:, 0]


def _design_effect(problem: Problem, pilot: PrimalPosterior, z: Tensor, near: list[Tensor]) -> float:
    """The largest sum of a residual's correlations with itself and its nearest rows; 1 if that could be chance."""
    together, alone = [], 0.0
    for rows in near:
        points, noise = problem.points[rows], problem.noise[rows]
        residual = ((problem.y[rows] - pilot.mean(points)) / noise.sqrt()).clamp(-4, 4)
        error = (pilot.variance(points) / noise).sqrt()  # the pilot's own error is shared by neighbours too
        nearest = squared_distances(z[rows], z[rows]).topk(min(_NEIGHBOURS, len(rows)), largest=False).indices
        together.append((residual @ residual[nearest] - error @ error[nearest]).cumsum(0))
        alone += float(residual @ residual)
    # A misfit far below the problem's stated noise calls for no more smoothing, however correlated it is.
    effect = float(torch.stack(together).sum(0).max()) / max(alone, sum(map(len, near)))
    return effect if effect > 1.6 else 1.0
