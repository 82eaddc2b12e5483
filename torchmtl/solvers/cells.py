"""The large-data solver: a low-rank fit to all rows, then exact fits to its residuals in cells of input space.

Time and memory are linear in the rows. A few numbers per row are kept; a cell is factorised again when a variance
needs it.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from torchmtl.kernels.covariance import Points
from torchmtl.solvers.earlier import upgraded
from torchmtl.solvers.local import LocalFits
from torchmtl.solvers.memory import keep_freed_memory
from torchmtl.solvers.partition import Partition, scaled, too_many_levels
from torchmtl.solvers.posterior import LeaveOneOut, Posterior, Problem
from torchmtl.solvers.team import ALONE, Team
from torchmtl.solvers.trend import AtRows, Mean, Pilot, Trend

CELL_ROWS = (250, 750)  # the least and the most
_MEAN_WIDTH = 64  # numbers that a prior mean is taken to hold for each row


class CellsPosterior(Posterior):
    """Approximate. Predictions are blended across the cells' borders, so they are continuous.

    It tunes nothing: both parts have the problem's own covariance.

    Attributes:
        fits: The cells; None if there is no fine structure for them to find.
        spreading: The same, unless the error bars are the trend's alone.
    """

    name = "cells"
    exact = frozenset()

    def __init__(self, problem: Problem, state: dict[str, Any] | None = None, team: Team = ALONE) -> None:
        super().__init__(problem)
        keep_freed_memory()  # also in a process that has not tuned
        self._state, self._team = upgraded(problem, state) if state and "trend" in state else dict(state or {}), team
        piloted: list[Trend] = []

        def plan() -> dict[str, Any]:
            planned = self._plan(pilot := Pilot(problem))
            piloted.extend([pilot.trend] if planned["left"] else [])  # with its equations, which spare a variance time
            return planned

        planned = self._kept("plan", plan)
        self.prior, self.trend = self._prior_mean(planned), piloted[0] if piloted else Trend(problem, planned["trend"])
        if planned["left"] is None:
            self._state["plan"] = planned = planned | self._solve_trend()
        self.left = AtRows(*planned["left"])
        local = self._local_problem(replace(problem, y=self.left.residual))
        self.fits = (
            None if local is None else LocalFits(local, Partition(**self._kept("partition", lambda: _cut(local))))
        )
        if self.fits and "left_out" not in self._state:
            alpha, left_out = self.fits.solve(team)
            self._state = {"alpha": alpha, "left_out": left_out, "jitter": self.fits.jitter} | self._state
        self.jitter, self.spreading = max(self._state.get("jitter", 0.0), planned["trend"]["jitter"]), self.fits

    def _plan(self, pilot: Pilot) -> dict[str, Any]:
        trend, left = pilot.plan()
        return {"trend": trend, "left": left and list(left)}

    def _prior_mean(self, planned: dict[str, Any]) -> Mean | None:
        return None

    def _local_problem(self, residuals: Problem) -> Problem | None:
        return residuals

    def _kept(self, name: str, choose: Callable[[], Any]) -> Any:
        """A choice from the saved state; or else made now, by the team's first process, and added to the state."""
        if name not in self._state:
            self._state[name] = self._team.from_first(choose)
        return self._state[name]

    def _solve_trend(self) -> dict[str, Any]:
        points, trend, team = self.problem.points, self.trend, self._team
        residual = trend.solve(self.problem.y - self._prior_at(points, team), team)

        def rest() -> tuple[list[Tensor], Tensor]:
            return list(trend.left_out()), trend.state["missed"]

        left, missed = team.from_first(rest)
        trend.state = trend.state | {"missed": missed}
        return {"trend": trend.state, "left": [residual, *left]}

    def _prior_at(self, points: Points, team: Team = ALONE) -> Tensor | float:
        if self.prior is None:
            return 0.0
        parts = [points[rows] for rows in points.blocks(_MEAN_WIDTH)]
        return torch.cat(list(team.map(self.prior, parts, self.problem.y)))

    def mean(self, points: Points) -> Tensor:
        mean = self.trend.mean(points) + self._prior_at(points)
        return mean + self.fits.mean(points, self._state["alpha"], self._state.get("fading")) if self.fits else mean

    def variance(self, points: Points) -> Tensor:
        of_trend = self.trend.variance(points)
        if (fits := self.spreading) is None:
            return of_trend
        local = fits.variance(points, self._state.get("fading"))
        return local + of_trend * self._unsettled(fits, points, local)[1]

    def joint(self, points: Points, who: Tensor) -> Tensor:
        """The cells' errors are as correlated as their prior where they settle nothing, and ever less elsewhere."""
        gram = self.trend.equations.joint(points, who)
        gram = gram + torch.diag(self.trend.variance(points) - gram.diagonal())
        if (fits := self.spreading) is None:
            return gram
        local = fits.variance(points, self._state.get("fading"))
        share, kept = self._unsettled(fits, points, local)
        fine = fits.problem.covariance.among(points, who) * share * share[:, None]
        return gram * (kept * kept[:, None]).sqrt() + fine + torch.diag(local - fine.diagonal())

    def _unsettled(self, fits: LocalFits, points: Points, local: Tensor) -> tuple[Tensor, Tensor]:
        """The shares left of the cells' prior variance, and of the trend's: they mend its error as they go."""
        share = local / fits.problem.covariance.diagonal(points).clamp_min(torch.finfo(local.dtype).tiny)
        return share, share if self.noise_factor is None else share.maximum(self.noise_factor[points.task])

    def leave_one_out(self) -> LeaveOneOut:
        """Within each row's own cell, grown by what the row's label did to the trend at that row."""
        (residual, growth, variance, _), noise = self.left, self.problem.noise
        if fits := self.spreading:
            residual = self._state["alpha"] * self._state["left_out"]
            local = (self._state["left_out"] - fits.problem.noise).clamp_min(0)
            variance = local + variance * self._unsettled(fits, fits.problem.points, local)[1]
        return LeaveOneOut(residual * growth, variance + noise)

    def residuals(self) -> Tensor:
        """Within each row's own cell."""
        return self._state["alpha"] * self.fits.problem.noise if self.fits else self.left.residual

    def log_evidence(self) -> Tensor:
        """The likelihood of the residuals, less what the trend's evidence charges for its weights."""
        y = self.left.residual
        if self.fits:
            fit = y @ self._state["alpha"] + 2 * self.fits.log_roots().sum()
        else:
            noise = (self.left.variance + self.problem.noise) / self.left.growth
            fit = (y.square() / noise + noise.log()).sum()
        return -(fit + len(y) * math.log(2 * math.pi)) / 2 - self.trend.state["charge"]

    def state(self) -> dict[str, Any]:
        return self._state


def _cut(problem: Problem) -> dict[str, Any]:
    partition = Partition.of(scaled(problem.covariance, problem.points), cell_rows(len(problem)))
    return vars(partition) | {"by_level": too_many_levels(problem.points.x)}


def cell_rows(rows: int) -> int:
    """Larger cells are more accurate, and cost little while the rows are few."""
    return min(max(CELL_ROWS[0], int(CELL_ROWS[1] * (10 * CELL_ROWS[1] / rows) ** 0.5)), CELL_ROWS[1])
