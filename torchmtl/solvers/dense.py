"""The dense Cholesky solver: any covariance, O(n³) time, one n × n matrix of memory."""

from __future__ import annotations

import math
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from torchmtl.kernels.covariance import Points
from torchmtl.progress import counted
from torchmtl.solvers import memory
from torchmtl.solvers.linalg import cholesky, cholesky_solve, inverse_diagonal
from torchmtl.solvers.memory import Cost
from torchmtl.solvers.posterior import LeaveOneOut, Posterior, Problem


class DensePosterior(Posterior):
    """Exact. Keeps the autograd graph of whatever in the problem has one."""

    name = "dense"

    def __init__(self, problem: Problem, state: dict[str, Any] | None = None) -> None:
        super().__init__(problem)
        if state is None:
            self.alpha = cholesky_solve(self.factor, problem.y)
        else:
            self.alpha, self.jitter = state["alpha"], state["jitter"]

    @staticmethod
    def cost(problem: Problem) -> Cost | None:
        return Cost.dense(len(problem))

    @cached_property
    def factor(self) -> Tensor:
        graph, size = torch.is_grad_enabled(), len(self.problem)
        memory.require(size**2, self.problem.y, f"A dense factorisation of {size:,} rows", memory.REMEDY)
        with torch.inference_mode(False), torch.set_grad_enabled(graph):  # a cached inference tensor breaks backward
            factor, self.jitter = cholesky(partial(_system, self.problem))
        return factor

    def extended(self, problem: Problem) -> DensePosterior:
        """For a problem whose first rows are this one's, in time quadratic in those. Its rows need be in no order."""
        size, rest = len(self.problem), problem[len(self.problem) :]
        memory.require(len(problem) ** 2, rest.y, f"A dense factorisation of {len(problem):,} rows", memory.REMEDY)
        cross = problem.covariance.cross(problem.points[:size], rest.points)
        half = torch.linalg.solve_triangular(self.factor, cross, upper=False)
        corner, jitter = cholesky(lambda: _system(rest).addmm_(half.T, half, alpha=-1))
        factor = half.new_zeros(len(problem), len(problem)).T
        factor[:size, :size], factor[size:, :size], factor[size:, size:] = self.factor, half.T, corner
        found = DensePosterior(
            problem, {"alpha": cholesky_solve(factor, problem.y), "jitter": max(self.jitter, jitter)}
        )
        found.factor = factor
        return found

    def mean(self, points: Points) -> Tensor:
        return self.problem.covariance.times(self.problem.points, self.alpha, points)

    def variance(self, points: Points) -> Tensor:
        covariance = self.problem.covariance
        result = self.alpha.new_empty(len(points))
        blocks = list(points.blocks(len(self.problem) // 8))  # triangular solves want wide blocks
        for rows in counted(blocks, len(blocks)):
            part = points[rows]
            half = torch.linalg.solve_triangular(self.factor, covariance.cross(self.problem.points, part), upper=False)
            result[rows] = covariance.diagonal(part) - half.square().sum(0)
        return result.clamp_min(0)

    def joint(self, points: Points, who: Tensor) -> Tensor:
        covariance = self.problem.covariance
        half = torch.linalg.solve_triangular(self.factor, covariance.cross(self.problem.points, points), upper=False)
        return covariance.among(points, who).addmm(half.T, half, alpha=-1)

    def leave_one_out(self) -> LeaveOneOut:
        variance = 1 / inverse_diagonal(self.factor)
        return LeaveOneOut(self.alpha * variance, variance)

    def log_evidence(self) -> Tensor:
        fit = self.problem.y @ self.alpha + len(self.alpha) * math.log(2 * math.pi)
        return -fit / 2 - self.factor.diagonal().log().sum()

    def state(self) -> dict[str, Any]:
        return {"alpha": self.alpha.detach(), "jitter": self.jitter}


def _system(problem: Problem) -> Tensor:
    gram = problem.covariance.upper_gram(problem.points)
    gram.diagonal().add_(problem.noise)
    return gram
