"""The solver for tasks on the same inputs, where the system is M ⊗ K + diag(b) ⊗ diag(a).

With M/√(b bᵀ) = V diag(λ) Vᵀ, rotating the tasks by V leaves one system λ_k K + diag(a) per column. Each distinct λ
takes a Cholesky factorisation (`CentralOffset` has two); if there are many, one eigendecomposition of K serves all.
"""

from __future__ import annotations

import math
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchmtl.kernels.covariance import Covariance, Points, TaskMatrix, Term
from torchmtl.kernels.inputs import Inputs
from torchmtl.solvers import memory
from torchmtl.solvers.dense import DensePosterior
from torchmtl.solvers.grid import Grid
from torchmtl.solvers.linalg import cholesky, cholesky_solve, inverse_diagonal
from torchmtl.solvers.memory import Cost
from torchmtl.solvers.posterior import LeaveOneOut, Posterior, Problem

_MOST_FACTORS = 10  # beyond this many Cholesky factorisations, one eigendecomposition is faster
_EIGH_MATRICES = 4  # its input, its output and its workspace


class _Factored:
    """The systems A_k = λ_k K + diag(a) by Cholesky; `level[k]` is λ_k's position among the distinct `values`."""

    def __init__(self, gram: Tensor, noise: Tensor, values: Tensor, level: Tensor) -> None:
        def system(value: Tensor) -> Tensor:
            upper = gram * value
            upper.diagonal().add_(noise)
            return upper

        self.factors, jitters = zip(*(cholesky(partial(system, value)) for value in values), strict=True)
        self.level, self.jitter = level, max(jitters)

    def solve(self, right: Tensor) -> Tensor:
        """Column k is A_k⁻¹ right[:, k]."""
        parts = right.split(self.level.bincount().tolist(), 1)
        return torch.cat([cholesky_solve(factor, part) for factor, part in zip(self.factors, parts, strict=True)], 1)

    def quadratic(self, columns: Tensor) -> Tensor:
        """Entry (j, k) is c_jᵀ A_k⁻¹ c_j."""
        halves = (torch.linalg.solve_triangular(factor, columns, upper=False) for factor in self.factors)
        return torch.stack([half.square().sum(0) for half in halves], 1)[:, self.level]

    def inverse_diagonal(self) -> Tensor:
        return torch.stack([inverse_diagonal(factor) for factor in self.factors], 1)[:, self.level]

    def log_determinant(self) -> Tensor:
        return 2 * torch.stack([factor.diagonal().log().sum() for factor in self.factors])[self.level].sum()


class _Spectral:
    """The same, as A_k⁻¹ = Q diag(1 / (λ_k σ + 1)) Qᵀ from the eigenvalues σ of K/√(a aᵀ)."""

    jitter = 0.0

    def __init__(self, gram: Tensor, noise: Tensor, values: Tensor, level: Tensor) -> None:
        self.noise, scale = noise, noise.rsqrt()
        spectrum, vectors = torch.linalg.eigh(gram.mul_(scale).mul_(scale[:, None]).T)
        spectrum = spectrum.clamp_min(torch.finfo(gram.dtype).eps * spectrum[-1])  # below this is rounding
        self.vectors, self.gain = vectors.mul_(scale[:, None]), 1 / (spectrum[:, None] * values[level] + 1)

    def solve(self, right: Tensor) -> Tensor:
        return self.vectors @ (self.gain * (self.vectors.T @ right))

    def quadratic(self, columns: Tensor) -> Tensor:
        return (columns.T @ self.vectors).square() @ self.gain

    def inverse_diagonal(self) -> Tensor:
        return self.vectors.square() @ self.gain

    def log_determinant(self) -> Tensor:
        return self.gain.shape[1] * self.noise.log().sum() - self.gain.log().sum()


class _Rotated(NamedTuple):
    rotation: Tensor  # V/√b
    systems: _Factored | _Spectral


class KroneckerPosterior(Posterior):
    """Exact, for one term, no holes, and noise that is a row's factor a times a task's factor b."""

    name = "kronecker"

    def __init__(self, problem: Problem, state: dict[str, Any] | None = None) -> None:
        super().__init__(problem)
        self.grid = Grid(problem.points)
        noise = _separate_noise(problem, self.grid)
        if noise is None:
            raise ValueError(
                "The kronecker solver needs one MultiTaskKernel, and a label of the same weight for every task at "
                "every input. Use solver='auto'."
            )
        self.row_noise, self.task_noise = noise
        if state is None:
            rotation, systems = self._rotated
            self.alpha = (systems.solve(self.grid.table(problem.y) @ rotation) @ rotation.T)[self.grid.cells]
        else:
            self.alpha, self.jitter = state["alpha"], state["jitter"]

    @staticmethod
    def cost(problem: Problem) -> Cost | None:
        counts = problem.points.task.unique_consecutive(return_counts=True)[1]
        rows, tasks = len(problem) // len(counts), len(counts)
        if tasks < 2 or (counts != rows).any() or not (noise := _separate_noise(problem, grid := Grid(problem.points))):
            return None
        levels = len(_rotate_tasks(problem, grid, noise[1])[0])
        operations = min(levels, _MOST_FACTORS) * Cost.dense(rows).operations + _MOST_FACTORS * tasks**3 / 3
        return Cost(operations, _EIGH_MATRICES * (rows**2 + tasks**2))

    @cached_property
    @torch.inference_mode(False)
    @torch.no_grad()
    def _rotated(self) -> _Rotated:
        ((kernel, tasks),), grid, like = self.problem.covariance.terms, self.grid, self.problem.y
        values, level, rotation = _rotate_tasks(self.problem, grid, self.task_noise)
        size, matrices = len(grid.inputs), len(values) + 1
        factored = matrices <= _EIGH_MATRICES or (
            len(values) <= _MOST_FACTORS and memory.fits(matrices * size**2, like)
        )
        what = f"The kronecker solver on {size:,} distinct inputs"
        memory.require((matrices if factored else _EIGH_MATRICES) * size**2, like, what, memory.REMEDY)
        alone = Covariance((Term(kernel, TaskMatrix(own=torch.ones_like(tasks.diagonal()))),))
        gram = alone.upper_gram(Points(grid.inputs.x, torch.zeros_like(grid.inputs.task)))
        systems = (_Factored if factored else _Spectral)(gram, self.row_noise, values, level)
        self.jitter = systems.jitter
        return _Rotated(rotation, systems)

    def mean(self, points: Points) -> Tensor:
        return self.grid.times(self.problem.covariance, self.alpha, points)

    def variance(self, points: Points) -> Tensor:
        covariance, (rotation, systems) = self.problem.covariance, self._rotated
        ((kernel, tasks),), every = covariance.terms, torch.arange(covariance.num_tasks, device=rotation.device)
        loading = (rotation.T @ tasks.cross(self.grid.tasks, every)).square()

        def explained(x: Inputs) -> Tensor:
            return systems.quadratic(kernel.gram(self.grid.inputs.x, x)) @ loading

        return (covariance.diagonal(points) - self.grid.per_input(points, explained, len(every))).clamp_min(0)

    def joint(self, points: Points, who: Tensor) -> Tensor:
        return DensePosterior(self.problem).joint(points, who)

    def leave_one_out(self) -> LeaveOneOut:
        rotation, systems = self._rotated
        variance = 1 / (systems.inverse_diagonal() @ rotation.T.square())[self.grid.cells]
        return LeaveOneOut(self.alpha * variance, variance)

    def log_evidence(self) -> Tensor:
        volume = self._rotated.systems.log_determinant() + len(self.row_noise) * self.task_noise.log().sum()
        return -(self.problem.y @ self.alpha + volume + len(self.alpha) * math.log(2 * math.pi)) / 2

    def state(self) -> dict[str, Any]:
        return {"alpha": self.alpha, "jitter": self.jitter}


def _separate_noise(problem: Problem, grid: Grid) -> tuple[Tensor, Tensor] | None:
    """(a, b) with noise[i, t] = a_i b_t, or None if the problem does not have the Kronecker form."""
    if len(problem.covariance.terms) > 1 or math.prod(grid.shape) != len(problem):
        return None
    noise = grid.table(problem.noise)
    rows, tasks = noise[:, 0], noise[0] / noise[0, 0]
    exact = torch.allclose(rows[:, None] * tasks, noise, rtol=32 * torch.finfo(noise.dtype).eps, atol=0)
    return (rows, tasks) if exact else None


def _rotate_tasks(problem: Problem, grid: Grid, task_noise: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The λ that differ by more than rounding, in ascending order; each λ_k's position among them; and V/√b."""
    scale, matrix = task_noise.rsqrt(), problem.covariance.terms[0].tasks.cross(grid.tasks, grid.tasks)
    values, vectors = torch.linalg.eigh(matrix * scale * scale[:, None])
    rounding = 4 * math.sqrt(len(values)) * torch.finfo(values.dtype).eps * values[-1]
    level = (values.diff(prepend=values[:1]) > rounding).cumsum(0)
    counts = level.bincount()
    return (
        values.new_zeros(len(counts)).index_add_(0, level, values.clamp_min(0)) / counts,
        level,
        vectors * scale[:, None],
    )
