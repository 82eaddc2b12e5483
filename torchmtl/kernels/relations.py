"""Task relations: modules that hold the task matrix M = Ω⁻¹ of the penalty Σ_st Ω_st ⟨f_s, f_t⟩.

Their parameters are learnable like any module's; `relation.requires_grad_(False)` freezes them.
"""

from __future__ import annotations

import math
from numbers import Integral
from typing import Any

import torch
from torch import Tensor, nn


class Relation(nn.Module):
    """Base class. A subclass gives `task_matrix`, positive semi-definite and of shape (num_tasks, num_tasks)."""

    num_tasks: int

    def __init__(self, num_tasks: int) -> None:
        super().__init__()
        if not isinstance(num_tasks, Integral) or num_tasks < 1:
            raise ValueError(f"num_tasks must be a positive integer, got {num_tasks!r}.")
        self.num_tasks = int(num_tasks)

    @property
    def task_matrix(self) -> Tensor:
        raise NotImplementedError(f"{type(self).__name__} must define the property task_matrix.")

    def forward(self) -> Tensor:
        return self.task_matrix

    def extra_repr(self) -> str:
        return f"num_tasks={self.num_tasks}"


class Independent(Relation):
    """No sharing: Ω = λs I."""

    def __init__(self, num_tasks: int, lambda_s: float = 1e-3) -> None:
        super().__init__(num_tasks)
        self.raw_lambda_s = _log_parameter("lambda_s", lambda_s)

    @property
    def lambda_s(self) -> Tensor:
        return self.raw_lambda_s.exp()

    @property
    def task_matrix(self) -> Tensor:
        return torch.diag((1 / self.lambda_s).expand(self.num_tasks))


class _Coupled(Independent):
    """Ω = λs I + λp L, for the Laplacian L of a graph on the tasks."""

    def __init__(self, num_tasks: int, lambda_s: float = 1e-3, lambda_p: float = 1e-3) -> None:
        super().__init__(num_tasks, lambda_s)
        self.raw_lambda_p = _log_parameter("lambda_p", lambda_p, zero=True)

    @property
    def lambda_p(self) -> Tensor:
        return self.raw_lambda_p.exp()

    def _edges(self) -> Tensor:
        raise NotImplementedError

    @property
    def task_matrix(self) -> Tensor:
        # Ω is ill-conditioned when λp ≫ λs, but L has fixed eigenvectors, and those with eigenvalue 0 are exact.
        edges = self._edges()
        values, vectors = torch.linalg.eigh(torch.diag(edges.sum(1)) - edges)
        values = torch.where(values > values[-1] * len(values) * torch.finfo(values.dtype).eps, values, 0)
        return (vectors / (self.lambda_s + self.lambda_p * values)) @ vectors.T


class CentralOffset(_Coupled):
    """Each task is pulled towards the mean of all: the penalty λs Σ‖f_t‖² + λp Σ‖f_t - mean f‖²."""

    def _pull(self) -> Tensor:
        return self.lambda_p

    @property
    def task_matrix(self) -> Tensor:
        own = 1 / (self.lambda_s + self._pull())
        return torch.diag(own.expand(self.num_tasks)) + own * self._pull() / (self.lambda_s * self.num_tasks)


class Pairwise(CentralOffset):
    """Every pair is pulled together: λs Σ‖f_t‖² + λp Σ_{s<t}‖f_s - f_t‖². Equals `CentralOffset` with T·λp."""

    def _pull(self) -> Tensor:
        return self.num_tasks * self.lambda_p


class Temporal(_Coupled):
    """Consecutive tasks are pulled together: λs Σ‖f_t‖² + λp Σ‖f_t - f_{t+1}‖²."""

    def _edges(self) -> Tensor:
        steps = self.raw_lambda_s.new_ones(self.num_tasks - 1)
        return torch.diag(steps, 1) + torch.diag(steps, -1)


class Graph(_Coupled):
    """Neighbours are pulled together: λs Σ‖f_t‖² + λp Σ_{s<t} adjacency[s, t]·‖f_s - f_t‖²."""

    adjacency: Tensor

    def __init__(self, adjacency: Any, lambda_s: float = 1e-3, lambda_p: float = 1e-3) -> None:
        edges = _symmetric("adjacency", adjacency)
        if (edges < 0).any():
            raise ValueError("adjacency has a negative weight. Use FixedRelation for anti-correlated tasks.")
        super().__init__(len(edges), lambda_s, lambda_p)
        self.register_buffer("adjacency", edges)

    def _edges(self) -> Tensor:
        return self.adjacency


class FixedRelation(Relation):
    """A given task matrix, which may be singular."""

    matrix: Tensor

    def __init__(self, task_matrix: Any) -> None:
        matrix = _symmetric("task_matrix", task_matrix)
        values = torch.linalg.eigvalsh(matrix)
        if values[0] < -1e-6 * values.abs().max():  # lets float32 rounding through
            raise ValueError(
                f"task_matrix is not positive semi-definite: its smallest eigenvalue is {values[0]:.3g}. "
                f"Weaken its off-diagonal entries, or add at least {-values[0]:.3g} to its diagonal."
            )
        super().__init__(len(matrix))
        self.register_buffer("matrix", matrix)

    @property
    def task_matrix(self) -> Tensor:
        return self.matrix


class LearnedRelation(Relation):
    """A free task matrix W Wᵀ + diag(v), with W of shape (num_tasks, rank).

    It starts, without drawing random numbers, from tasks of unit variance that are about half shared.
    """

    def __init__(self, num_tasks: int, rank: int = 1) -> None:
        super().__init__(num_tasks)
        if not isinstance(rank, Integral) or not 1 <= rank <= num_tasks:
            raise ValueError(f"rank must be an integer from 1 to num_tasks={num_tasks}, got {rank!r}.")
        self.rank = int(rank)
        # Later columns are small, distinct cosines: a zero column has no gradient, and equal ones never separate.
        position = (torch.arange(num_tasks, dtype=torch.float64) + 0.5) / num_tasks
        factor = 0.1 * torch.cos(math.pi * position[:, None] * torch.arange(rank))
        factor[:, 0] = math.sqrt(0.5)
        self.factor: Tensor = nn.Parameter(factor)
        self.raw_variance: Tensor = nn.Parameter(torch.full_like(position, math.log(0.5)))

    @property
    def task_matrix(self) -> Tensor:
        return self.factor @ self.factor.T + torch.diag(self.raw_variance.exp())


def _log_parameter(name: str, value: float, *, zero: bool = False) -> nn.Parameter:
    value = float(value)
    if not math.isfinite(value) or value < 0 or (value == 0 and not zero):
        raise ValueError(f"{name} must be a finite number {'of at least' if zero else 'above'} 0, got {value}.")
    return nn.Parameter(torch.tensor(value, dtype=torch.float64).log())


def _symmetric(name: str, values: Any) -> Tensor:
    matrix = torch.as_tensor(values, dtype=torch.float64).detach()
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1] or not matrix.numel():
        raise ValueError(f"{name} must be square, with one row per task; got shape {tuple(matrix.shape)}.")
    if not matrix.isfinite().all():
        raise ValueError(f"{name} holds NaN or infinite values. Give a finite number for every pair of tasks.")
    if (matrix - matrix.T).abs().max() > 1e-6 * matrix.abs().max():
        raise ValueError(f"{name} is not symmetric. Average it with its transpose.")
    return (matrix + matrix.T) / 2
