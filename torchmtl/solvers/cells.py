"""The large-data solver: a low-rank fit to all rows, then exact fits to its residuals in cells of input space.

Time and memory are linear in the rows. Only one weight per row is kept; a cell is factorised again when a variance
needs it.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from torchmtl.kernels.covariance import Points
from torchmtl.solvers import trend
from torchmtl.solvers.local import LocalFits
from torchmtl.solvers.memory import keep_freed_memory
from torchmtl.solvers.partition import Partition, scaled
from torchmtl.solvers.posterior import LeaveOneOut, Posterior, Problem
from torchmtl.solvers.team import ALONE, Team

CELL_ROWS = (400, 3200)  # the least and the most


class CellsPosterior(Posterior):
    """Approximate. Predictions are blended across the cells' borders, so they are continuous.

    It tunes nothing: both parts have the problem's own covariance.
    """

    name = "cells"
    exact = frozenset()

    def __init__(self, problem: Problem, state: dict[str, Any] | None = None, team: Team = ALONE) -> None:
        super().__init__(problem)
        keep_freed_memory()  # also in a process that has not tuned
        self._state, self._team = dict(state or {}), team
        planned = self._kept("trend", lambda: self._plan(trend.Pilot(problem, CELL_ROWS[0])))
        self.base = trend.Trend(problem, planned, self._prior_mean(planned), self._state.get("base"), team)
        if not state:
            self._state |= {"base": self.base.primal.state(), "residual": self.base.residuals()}
        self.local = self._local_problem(replace(problem, y=self._state["residual"]))
        self.fits = LocalFits(self.local, Partition(**self._kept("partition", self._divide)))
        if not state:
            alpha = self.fits.weights(team)
            self._state |= {"alpha": alpha, "jitter": max(self.fits.jitter, self.base.primal.jitter)}
        self.alpha, self.jitter = self._state["alpha"], self._state["jitter"]

    def _plan(self, pilot: trend.Pilot) -> dict[str, Any]:
        return trend.plan(pilot)

    def _prior_mean(self, planned: dict[str, Any]) -> trend.Mean | None:
        return None

    def _local_problem(self, residuals: Problem) -> Problem:
        return residuals

    def _kept(self, name: str, choose: Callable[[], Any]) -> Any:
        """A choice from the saved state; or else made now, by the team's first process, and added to the state."""
        if name not in self._state:
            self._state[name] = self._team.from_first(choose)
        return self._state[name]

    def _divide(self) -> dict[str, Any]:
        return vars(Partition.of(scaled(self.local.covariance, self.local.points), cell_rows(len(self.local))))

    def mean(self, points: Points) -> Tensor:
        return self.base.mean(points) + self.fits.mean(points, self.alpha, self._state.get("fading"))

    def variance(self, points: Points) -> Tensor:
        local = self.fits.variance(points, self._state.get("fading"))
        return self._joint(points, self.base.primal.variance(points), local)

    def _joint(self, points: Points, of_trend: Tensor, local: Tensor) -> Tensor:
        """Both variances together. The cells mend the trend's error as far as they settle their own function."""
        prior = self.local.covariance.diagonal(points).clamp_min(torch.finfo(local.dtype).tiny)
        return local + of_trend * local / prior

    def leave_one_out(self) -> LeaveOneOut:
        """Within each row's own cell, plus what the row's label did to the global part at that row."""
        return self._left_out

    @cached_property
    @torch.inference_mode(False)
    @torch.no_grad()
    def _left_out(self) -> LeaveOneOut:
        noise, local = self.problem.noise, self.fits.left_out_variance()
        growth, variance = self.base.left_out()
        residual = self.alpha * local + self.local.y * growth
        variance = self._joint(self.local.points, variance, (local - self.local.noise).clamp_min(0))
        return LeaveOneOut(residual, variance + noise)

    def residuals(self) -> Tensor:
        """Within each row's own cell."""
        return self.alpha * self.local.noise

    def rough_scores(self) -> Tensor:
        return self.local.y / self.problem.noise.sqrt()

    def log_evidence(self) -> Tensor:
        """The cells' likelihood of the residuals, less what the global part's evidence charges for its weights."""
        logdet = self.fits.by_row(lambda factor, _: factor.diagonal(0, -2, -1).log()).sum()
        return -(self.local.y @ self.alpha + len(self.alpha) * math.log(2 * math.pi)) / 2 - logdet - self.base.charge()

    def state(self) -> dict[str, Any]:
        return self._state


def cell_rows(rows: int) -> int:
    """Larger cells are more accurate, and cost little while the rows are few."""
    return min(max(CELL_ROWS[0], int(CELL_ROWS[1] * (2 * CELL_ROWS[1] / rows) ** 0.7)), CELL_ROWS[1])
