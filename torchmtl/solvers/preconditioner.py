"""An approximate inverse of G + diag(noise) that is exact within tasks and of low rank between them."""

from __future__ import annotations

import torch
from torch import Tensor

from torchmtl.kernels.covariance import Covariance, TaskMatrix, Term
from torchmtl.solvers.blocks import task_blocks
from torchmtl.solvers.linalg import FactorisationError, add_upper_square, cholesky_solve, try_cholesky
from torchmtl.solvers.posterior import Problem

_PIVOTS = 64  # taken at once
_ENOUGH = 0.05  # the mean of unexplained variance over noise at which more rank costs more than it saves


def largest_rank(rows: int) -> int:
    return _PIVOTS * min(32, 1 + rows // (12 * _PIVOTS))


class Preconditioner:
    """Applies P⁻¹, where P = LᵀL + R Rᵀ and R Rᵀ holds the task blocks of G + diag(noise) - LᵀL.

    With W = L R⁻ᵀ, P⁻¹ = R⁻ᵀ (I - Wᵀ (I + W Wᵀ)⁻¹ W) R⁻¹. The rows must be sorted by task.
    """

    def __init__(self, problem: Problem) -> None:
        self.low_rank, self.blocks = _low_rank(problem), []
        core = torch.diag(problem.y.new_ones(len(self.low_rank)))
        for rows in task_blocks(problem.points.task):
            part = self.low_rank[:, rows]
            block = problem.covariance.upper_gram(problem.points[rows])
            block.diagonal().add_(problem.noise[rows])
            add_upper_square(block, part, -1)
            factor = _factor(block)
            part.copy_(torch.linalg.solve_triangular(factor, part.T, upper=False).T)
            add_upper_square(core, part.T, 1)
            self.blocks.append((rows, factor))
        self.core = _factor(core)

    def __call__(self, residual: Tensor) -> Tensor:
        solve = torch.linalg.solve_triangular
        half = torch.cat([solve(factor, residual[rows, None], upper=False) for rows, factor in self.blocks])[:, 0]
        half = half - cholesky_solve(self.core, self.low_rank @ half) @ self.low_rank
        return torch.cat([solve(factor.T, half[rows, None], upper=True) for rows, factor in self.blocks])[:, 0]


def _factor(upper: Tensor) -> Tensor:
    factor = try_cholesky(upper)
    if factor is None:
        raise FactorisationError("The ridge is too small for the preconditioner.")
    return factor


def _low_rank(problem: Problem) -> Tensor:
    """L, by a partial Cholesky factorisation of the part of G that couples tasks.

    Pivots are evenly spaced in the cumulative sum of the variance that is still unexplained, over the noise.
    """
    points, like = problem.points, problem.y
    splits = ((kernel, tasks.split()[0]) for kernel, tasks in problem.covariance.terms)
    shared = Covariance(tuple(Term(kernel, TaskMatrix(factor=factor)) for kernel, factor in splits if factor.numel()))
    if not shared.terms:
        return like.new_empty(0, len(like))
    left, root = shared.diagonal(points), like.new_empty(largest_rank(len(like)), len(like))
    jitter = torch.diag(like.new_ones(_PIVOTS)) * (1e6 * torch.finfo(like.dtype).eps * left.max())  # pivots may repeat
    spacing = torch.arange(_PIVOTS, dtype=like.dtype, device=like.device)
    for step, rank in enumerate(range(0, len(root), _PIVOTS), start=1):
        total = (left.clamp_min(0) / problem.noise).cumsum(0)
        if total[-1] <= _ENOUGH * len(like):
            return root[:rank]
        offset = step * 0.618 % 1  # a different one each time
        pivots = torch.searchsorted(total, (spacing + offset) * (total[-1] / _PIVOTS)).clamp_max(len(like) - 1)
        rows = shared.cross(points[pivots], points).addmm_(root[:rank, pivots].T, root[:rank], alpha=-1)
        new = torch.linalg.solve_triangular(_factor(rows[:, pivots] + jitter), rows, upper=False)
        root[rank : rank + _PIVOTS], left = new, left - new.square().sum(0)
    return root
