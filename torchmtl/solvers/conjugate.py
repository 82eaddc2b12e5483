"""Conjugate gradients, preconditioned by low rank plus task blocks: O(n²) time a step, and half the dense memory.

For the residual r of an approximate α, the prediction at any x is within √k(x, x)·‖r/√noise‖/2 of the exact one.
The solver stops when that bound, from a residual computed afresh, is below `TOLERANCE` times the labels' size.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchmtl.kernels.covariance import Covariance, Points
from torchmtl.solvers import memory
from torchmtl.solvers.blocks import block_sizes
from torchmtl.solvers.dense import DensePosterior
from torchmtl.solvers.grid import Grid
from torchmtl.solvers.linalg import FactorisationError
from torchmtl.solvers.memory import Cost
from torchmtl.solvers.posterior import Problem
from torchmtl.solvers.preconditioner import Preconditioner, largest_rank

TOLERANCE = 1e-7  # of the root mean square of the labels
_CHECK_EVERY = 4  # steps; each check waits for the device
_USUAL_STEPS, _MOST_STEPS = 30, 2000
_READ = 20  # operations that take as long as reading one stored number
_CALLS = {"cpu": 2e6}  # and as the calls for one block in one step; on any other device, 2e9

Operator = Callable[[Tensor], Tensor]


class ConjugatePosterior(DensePosterior):
    """The mean to `TOLERANCE`, for rows sorted by task. Anything else asked of it factorises densely, once.

    If it would take longer to converge than to factorise, it factorises, and its `name` becomes "dense".
    """

    name = "conjugate"

    def __init__(self, problem: Problem, state: dict[str, Any] | None = None) -> None:
        grid = _useful_grid(problem)
        if state is None and (alpha := _attempt(problem, grid)) is not None:
            state = {"alpha": alpha, "jitter": 0.0}
        super().__init__(problem, state)
        self.name, self.grid = (DensePosterior.name, None) if state is None else (self.name, grid)

    @staticmethod
    def cost(problem: Problem) -> Cost | None:
        return _cost(problem, _useful_grid(problem)) if problem.y.dtype == torch.float64 else None

    def mean(self, points: Points) -> Tensor:
        if self.grid is None:
            return super().mean(points)
        return self.grid.times(self.problem.covariance, self.alpha, points)


def _useful_grid(problem: Problem) -> Grid | None:
    """The problem's grid, if a Gram matrix of the distinct inputs per term is the smaller way to hold G."""
    grid = Grid(problem.points)
    rows, tasks = grid.shape
    return grid if len(problem.covariance.terms) * rows**2 * max(1, tasks / 8) < len(problem) ** 2 / 2 else None


def _cost(problem: Problem, grid: Grid | None) -> Cost:
    size, sizes = len(problem), block_sizes(problem.points.task)
    rank = largest_rank(size)
    gram = (size**2 if grid is None else len(problem.covariance.terms) * len(grid.inputs) ** 2) / 2
    blocks = sum(block**2 for block in sizes)
    setup = sum(Cost.dense(block).operations for block in sizes) + 2 * rank * (size * rank + blocks)
    numbers = gram + blocks + size * rank
    step = _READ * numbers + _CALLS.get(problem.y.device.type, 2e9) * (10 + len(sizes))
    return Cost(setup + memory.KERNEL_VALUE * gram + _USUAL_STEPS * step, numbers + max(sizes) * rank)


@torch.no_grad()
def _attempt(problem: Problem, grid: Grid | None) -> Tensor | None:
    """α, or None if the dense solver is the better way to it."""
    if not problem.y.any():
        return torch.zeros_like(problem.y)
    size, numbers = len(problem), _cost(problem, grid).numbers
    memory.require(numbers, problem.y, f"The conjugate solver on {size:,} rows", memory.REMEDY)
    steps = _MOST_STEPS
    if memory.fits(size**2, problem.y):
        steps = min(steps, max(2 * _USUAL_STEPS, int(Cost.dense(size).operations / (_READ * numbers))))
    try:
        precondition = Preconditioner(problem)
    except FactorisationError:
        return None
    times = _gram_product(problem.covariance, problem.points, grid)
    largest_variance = problem.covariance.diagonal(problem.points).max()
    scale = (largest_variance / problem.noise).sqrt() / (2 * TOLERANCE * problem.y.square().mean().sqrt())
    return _iterate(lambda v: times(v) + problem.noise * v, precondition, problem.y, scale, steps)


def _iterate(system: Operator, precondition: Operator, y: Tensor, scale: Tensor, steps: int) -> Tensor | None:
    """x with ‖scale·(y - system(x))‖ ≤ 1, or None as soon as the progress so far puts that beyond twice `steps`."""
    x, residual, direction = torch.zeros_like(y), y, torch.zeros_like(y)
    energy, tiny, errors = y.new_ones(()), torch.finfo(y.dtype).tiny, []
    for step in range(1, steps + 1):
        search = precondition(residual)
        before, energy = energy, residual @ search
        direction = search + energy / before.clamp_min(tiny) * direction
        image = system(direction)
        length = energy / (direction @ image).clamp_min(tiny)
        x, residual = x + length * direction, residual - length * image
        if step % _CHECK_EVERY:
            continue
        errors.append((scale * residual).norm().log().item())
        if errors[-1] <= -0.1:
            return x if (scale * (y - system(x))).norm() <= 1 else None  # the recurrence drifts by rounding
        rate = (errors[0] - errors[-1]) / step
        if not math.isfinite(rate) or (step >= steps / 4 and errors[-1] > rate * (2 * steps - step)):
            break
    return None


def _gram_product(covariance: Covariance, points: Points, grid: Grid | None) -> Operator:
    if grid is None:
        gram = _Symmetric(points, covariance.cross, covariance.diagonal(points))
        return lambda v: gram.times(v[None])[0]
    terms = []
    for kernel, tasks in covariance.terms:
        gram = _Symmetric(grid.inputs, lambda a, b, k=kernel: k.gram(a.x, b.x), kernel.diagonal(grid.inputs.x))
        terms.append((gram, tasks.cross(grid.tasks, grid.tasks)))
    return lambda v: torch.stack([gram.times(matrix @ grid.table(v).T) for gram, matrix in terms]).sum(0).T[grid.cells]


class _Symmetric:
    """A symmetric matrix held as row panels of its upper triangle, each read from memory once a product."""

    def __init__(self, points: Points, cross: Callable[..., Tensor], diagonal: Tensor) -> None:
        self.panels = [(rows, cross(points[rows], points[rows.start :])) for rows in points.blocks(len(points))]
        for rows, panel in self.panels:
            panel.diagonal().copy_(diagonal[rows])  # distances from inner products are inexact at zero

    def times(self, left: Tensor) -> Tensor:
        """`left` times the matrix."""
        result = torch.zeros_like(left)
        for rows, panel in self.panels:
            result[:, rows].addmm_(left[:, rows.start :], panel.T)
            result[:, rows.stop :].addmm_(left[:, rows], panel[:, len(panel) :])
        return result
