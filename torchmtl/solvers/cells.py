"""The large-data solver: a low-rank fit to all rows, then exact fits to its residuals in cells of input space.

Time and memory are linear in the rows. Only one weight per row is kept; a cell is factorised again when a variance
needs it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from torchmtl.kernels.covariance import Points
from torchmtl.solvers import trend
from torchmtl.solvers.linalg import cholesky, cholesky_solve, inverse_diagonal
from torchmtl.solvers.partition import Partition, neighbourhoods, scaled
from torchmtl.solvers.posterior import LeaveOneOut, Posterior, Problem
from torchmtl.solvers.team import ALONE, Team
from torchmtl.threads import spread

CELL_ROWS = (400, 1500)  # the least and the most
TUNING = (300, 8)  # the rows and number of the neighbourhoods on which a refiner is tuned
BATCH = {"cpu": 1}  # cells at once, by device type; on any other, 128
_QUERIES = 2**17  # routed at once
_CELL_QUERIES = 512  # of one cell at once


class CellsPosterior(Posterior):
    """Approximate. Predictions are blended across the cells' borders, so they are continuous.

    The cells use the covariance that the problem's `refiner` tunes on the residuals, or else the problem's own.
    """

    name = "cells"
    exact = frozenset()

    def __init__(self, problem: Problem, state: dict[str, Any] | None = None, team: Team = ALONE) -> None:
        super().__init__(problem)
        self._state, self._team = dict(state or {}), team
        self.base = trend.solve(
            problem, self._kept("trend", lambda: trend.plan(problem, CELL_ROWS[0])), self._state.get("base"), team
        )
        if not state:
            self._state |= {"base": self.base.state(), "residual": problem.y - self.base.mean(problem.points, team)}
        self.local = replace(problem, y=self._state["residual"])
        if (refiner := problem.refiner) is not None:
            refined = self._kept("refined", self._refine)
            covariance, self.noise_factor = refiner.build(refined)
            noise = problem.noise * self.noise_factor[problem.points.task]
            self.local = replace(self.local, covariance=covariance, noise=noise)
        self.partition = Partition(**self._kept("partition", self._divide))
        if not state:
            alpha = self._by_row(lambda rows: cholesky_solve(self._factor(rows), self.local.y[rows]), team)
            self._state |= {"alpha": alpha, "jitter": max(self.jitter, self.base.jitter)}
        self.alpha, self.jitter = self._state["alpha"], self._state["jitter"]

    def _kept(self, name: str, choose: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        """A choice from the saved state; or else made now, by the team's first process, and added to the state."""
        if name not in self._state:
            self._state[name] = self._team.from_first(choose)
        return self._state[name]

    def _refine(self) -> dict[str, Any]:
        assert self.problem.refiner is not None
        near = neighbourhoods(scaled(self.problem.covariance, self.problem.points), *TUNING)
        return self.problem.refiner.tune([self.local[rows] for rows in near])

    def _divide(self) -> dict[str, Any]:
        return vars(Partition.of(scaled(self.local.covariance, self.local.points), _cell_rows(len(self.local))))

    def _batches(self, wanted: Sequence[int]) -> Iterator[tuple[list[int], Tensor]]:
        """Cells of one size, with their rows: shape (cells, rows), or (rows,) for a cell alone."""
        sizes, cells, x = self.partition.sizes, self._cells, self.problem.points.x
        most = BATCH.get(x.device.type, 128) if isinstance(x, Tensor) else 1
        for size in sorted({sizes[cell] for cell in wanted}):
            same = [cell for cell in wanted if sizes[cell] == size]
            for start in range(0, len(same), most):
                batch = same[start : start + most]
                yield batch, torch.stack([cells[cell] for cell in batch]).squeeze(0)

    @cached_property
    def _cells(self) -> tuple[Tensor, ...]:
        return self.partition.cells()

    @torch.no_grad()
    def _factor(self, rows: Tensor) -> Tensor:
        covariance, points = self.local.covariance, self.local.points[rows]

        def system() -> Tensor:
            gram = covariance.upper_gram(points) if rows.ndim == 1 else covariance.cross(points, points)
            gram.diagonal(0, -2, -1).copy_(covariance.diagonal(points) + self.local.noise[rows])
            return gram

        factor, jitter = cholesky(system)
        self.jitter = max(self.jitter, jitter)
        return factor

    def _by_row(self, work: Callable[[Tensor], Tensor], team: Team = ALONE) -> Tensor:
        """What `work` gives for the rows of each batch of cells, put in the rows' order."""
        result, batches = torch.zeros_like(self.problem.y), [rows for _, rows in self._batches(range(len(self._cells)))]
        for rows, values in zip(batches, team.map(work, batches, result), strict=True):
            result[rows] = values
        return result

    def _blend(self, points: Points, *, variance: bool) -> Tensor:
        """The weighted mean, over the cells that each point touches, of their mean or their variance."""
        parts = (points[first : first + _QUERIES] for first in range(0, len(points), _QUERIES))
        return torch.cat([self._blend_some(part, variance) for part in parts])

    def _blend_some(self, points: Points, variance: bool) -> Tensor:
        covariance = self.local.covariance
        cell, query, weight = self.partition.shares(scaled(covariance, points))
        order = (cell * covariance.num_tasks + points.task[query]).argsort(stable=True)
        query, weight, counts = query[order], weight[order], cell.bincount(minlength=len(self._cells))
        starts, sizes = counts.cumsum(0) - counts, counts.tolist()

        def answer(item: tuple[list[int], Tensor]) -> tuple[Tensor, Tensor]:
            batch, rows = item
            inside, factor = self.local.points[rows], self._factor(rows) if variance else None
            start, count = (values[batch].reshape(*rows.shape[:-1], 1) for values in (starts, counts))
            place = torch.arange(max(sizes[cell] for cell in batch), device=rows.device)
            pair, parts = start + place.minimum(count - 1), []  # a cell with fewer queries repeats its last, unweighted
            for asked in (points[some] for some in query[pair].split(_CELL_QUERIES, -1)):
                cross = covariance.cross(inside, asked)
                if factor is None:
                    parts.append((self.alpha[rows].unsqueeze(-2) @ cross).squeeze(-2))
                else:
                    half = torch.linalg.solve_triangular(factor, cross, upper=False)
                    parts.append((covariance.diagonal(asked) - half.square().sum(-2)).clamp_min(0))
            return query[pair].flatten(), (torch.cat(parts, -1) * weight[pair] * (place < count)).flatten()

        answers = spread(answer, self._batches([cell for cell, size in enumerate(sizes) if size]), self.alpha)
        return self.alpha.new_zeros(len(points)).index_add(0, *map(torch.cat, zip(*answers, strict=True)))

    def mean(self, points: Points) -> Tensor:
        return self.base.mean(points) + self._blend(points, variance=False)

    def variance(self, points: Points) -> Tensor:
        return self.base.variance(points) + self._blend(points, variance=True)

    def leave_one_out(self) -> LeaveOneOut:
        """Within each row's own cell, plus what the row's label did to the global part at that row."""
        return self._left_out

    @cached_property
    @torch.inference_mode(False)
    @torch.no_grad()
    def _left_out(self) -> LeaveOneOut:
        noise, local = self.problem.noise, 1 / self._by_row(lambda rows: inverse_diagonal(self._factor(rows)))
        variance, effect = trend.variance_at_rows(self.base, self.problem), self._state["trend"]["effect"]
        leverage = (variance / (noise * effect[self.problem.points.task])).clamp(max=1 - 1e-9)
        odds = leverage / (1 - leverage)
        residual = self.alpha * local + self.local.y * odds
        return LeaveOneOut(residual, (local - self.local.noise).clamp_min(0) + variance * (1 + odds) + noise)

    def residuals(self) -> Tensor:
        """Within each row's own cell."""
        return self.alpha * self.local.noise

    def rough_scores(self) -> Tensor:
        return self.local.y / self.problem.noise.sqrt()

    def log_evidence(self) -> Tensor:
        """The cells' likelihood of the residuals, less what the global part's evidence charges for its weights."""
        base, residual = self.base.problem, self.local.y
        misfit = ((base.y - self.base.fitted).square() / base.noise + (2 * math.pi * base.noise).log()).sum() / 2
        logdet = self._by_row(lambda rows: self._factor(rows).diagonal(0, -2, -1).log()).sum()
        cells = -(residual @ self.alpha + len(residual) * math.log(2 * math.pi)) / 2 - logdet
        return cells + self.base.log_evidence() + misfit

    def state(self) -> dict[str, Any]:
        return self._state


def _cell_rows(rows: int) -> int:
    """Larger cells are more accurate, and cost little while the rows are few."""
    return min(max(CELL_ROWS[0], int((2e10 / rows) ** 0.5)), CELL_ROWS[1])
