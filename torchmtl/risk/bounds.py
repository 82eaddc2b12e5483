"""Uniform stability and generalisation bounds for multi-task KRR ([IJCAI16] section 3), in corrected form.

They rank penalties. At useful penalties they are far too loose to be error bars. Throughout, `label_bound` is B ≥ |y|,
`kappa` is κ with k(x, x) ≤ κ², and a bound holds with probability 1 - `delta`.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from torchmtl.risk.stability import Stability
from torchmtl.solvers.posterior import Problem


@dataclass(frozen=True)
class Bound:
    """An upper bound in units of squared error, as a sum of named terms.

    Attributes:
        largest_loss: 4B², which no prediction within the labels' range can exceed.
    """

    terms: dict[str, float]
    largest_loss: float

    @property
    def value(self) -> float:
        return sum(self.terms.values())

    @property
    def vacuous(self) -> bool:
        """Whether the bound exceeds the largest possible loss, and so says nothing."""
        return self.value > self.largest_loss

    def __float__(self) -> float:
        return self.value

    def __str__(self) -> str:
        terms = " + ".join(f"{value:.3g} ({name})" for name, value in self.terms.items())
        warning = f"; vacuous: it exceeds the largest possible loss, {self.largest_loss:.3g}" if self.vacuous else ""
        return f"{self.value:.3g} = {terms}{warning}"


def require_positive(*, zero: bool = False, **values: float) -> None:
    for name, value in values.items():
        if not math.isfinite(value) or value < 0 or (value == 0 and not zero):
            raise ValueError(f"{name} must be a finite number {'of at least' if zero else 'above'} 0, got {value}.")


def task_factors(relation: Any) -> Tensor:
    """M_t for each task: the diagonal of M = Ω⁻¹, from a relation or from M itself. Smaller is more stable."""
    matrix = torch.as_tensor(getattr(relation, "task_matrix", relation), dtype=torch.float64).detach()
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1]:
        raise ValueError(f"Expected a relation or a square task matrix, got shape {tuple(matrix.shape)}.")
    return matrix.diagonal()


def lipschitz(label_bound: float, largest_factor: float, *, kappa: float = 1.0, safe: bool = True) -> float:
    """σ, the Lipschitz constant of the squared loss: 2(B + F), where F bounds the fits.

    The safe form is B(2 + κ√max M_t), from ‖f‖ ≤ B/2. The papers print 4B (`safe=False`), which assumes F = B. Ridge
    regression does not enforce that, and real changes in loss can exceed the bounds that follow from it.
    """
    require_positive(label_bound=label_bound, largest_factor=largest_factor, kappa=kappa, zero=True)
    return label_bound * (2 + kappa * math.sqrt(largest_factor) if safe else 4)


def uniform_stability(
    relation: Any,
    rows: Any,
    *,
    label_bound: float,
    kappa: float = 1.0,
    loss: Literal["pooled", "per_task"] = "pooled",
    safe: bool = True,
) -> Stability:
    """Theorem 3.3 and Lemma 3.4: β_t = σ²κ²M_t/2m on task t itself, and σ²κ²√(M_t·max M)/2m on any task.

    Args:
        relation: A relation, or the task matrix M.
        rows: n_t, one number or one per task; m is their sum.
        loss: For "per_task", n_t replaces m, and the safe bound on the fits grows by √T.
    """
    require_positive(kappa=kappa)
    prior = kappa**2 * task_factors(relation)
    counts = torch.as_tensor(rows).to(prior)
    if counts.shape not in ((), prior.shape) or not (counts >= 1).all():
        raise ValueError(f"rows must be one number of at least 1, or {len(prior)} of them; got {rows}.")
    if loss not in ("pooled", "per_task"):
        raise ValueError(f"loss must be 'pooled' or 'per_task', got {loss!r}.")
    counts = counts.expand_as(prior)
    ridge = counts if loss == "per_task" else counts.sum()
    sigma = lipschitz(label_bound, float(prior.max() * (counts / ridge).sum()), safe=safe)
    return _stability(sigma, prior, ridge, torch.ones_like(prior))


def _stability(sigma: float, prior: Tensor, ridge: Tensor, unit: Tensor) -> Stability:
    push = sigma**2 * prior.sqrt() / (2 * ridge)
    return Stability(push * prior.sqrt() * unit, push * (prior.sqrt() * unit).max())


def generalisation_gap(beta: float, rows: int, *, sigma: float, label_bound: float, delta: float = 0.05) -> Bound:
    """R - R_emp ≤ 2β + (4mβ + σ²/4)·√(ln(1/δ)/2m), for stability β on m rows. For one task, pass β_t and n_t."""
    require_positive(beta=beta, sigma=sigma, label_bound=label_bound, zero=True)
    require_positive(rows=rows)
    if not 0 < delta < 1:
        raise ValueError(f"delta, the chance that the bound fails, must lie strictly between 0 and 1; got {delta}.")
    deviation = (4 * rows * beta + sigma**2 / 4) * math.sqrt(-math.log(delta) / (2 * rows))
    return Bound({"stability": 2 * float(beta), "deviation": float(deviation)}, 4 * label_bound**2)


def krr_gap(
    penalty: float, rows: int, *, label_bound: float, kappa: float = 1.0, delta: float = 0.05, safe: bool = True
) -> Bound:
    """[UAI15] Theorem 1: the gap of one KRR that minimises mean((y - f)²) + λ‖f‖². `penalty` is λ, the ridge over n."""
    require_positive(penalty=penalty, rows=rows)
    sigma = lipschitz(label_bound, 1 / penalty, kappa=kappa, safe=safe)
    beta = (sigma * kappa) ** 2 / (2 * penalty * rows)
    return generalisation_gap(beta, rows, sigma=sigma, label_bound=label_bound, delta=delta)


class ProblemBounds(NamedTuple):
    stability: Stability
    gaps: dict[int, Bound]  # by id, for each task that has rows
    overall: Bound


@torch.no_grad()
def problem_bounds(
    problem: Problem,
    scale: Tensor | None = None,
    *,
    label_bound: float | None = None,
    delta: float = 0.05,
    safe: bool = True,
) -> ProblemBounds:
    """The bounds for any covariance and per-row noise d_i, of which both losses of the paper are cases.

    κ²M_t becomes the task's largest prior variance over the training inputs, and m the task's smallest d_i. The safe σ
    follows from ‖f‖² ≤ B²Σ(1/d_i)/4.

    Args:
        scale: For each task, what one unit of the problem's labels is in the units wanted.
        label_bound: B, in the problem's units. By default, the largest |y| seen.
    """
    points, seen = problem.points, problem.y.abs().max().item()
    label_bound = seen if label_bound is None else label_bound
    if label_bound < seen:
        raise ValueError(f"label_bound is {label_bound}, but a label has size {seen:.6g}. Give at least that.")
    terms = [kernel.diagonal(points.x).max() * tasks.diagonal() for kernel, tasks in problem.covariance.terms]
    prior = torch.stack(terms).sum(0)
    scale = torch.ones_like(prior) if scale is None else scale
    ridge = torch.full_like(prior, math.inf).scatter_reduce(0, points.task, problem.noise, "amin")
    sigma = lipschitz(label_bound, float(prior.max() * problem.noise.reciprocal().sum()), safe=safe)
    stability = _stability(sigma, prior, ridge, scale.square())

    def gap(beta: float, rows: int, unit: float) -> Bound:
        return generalisation_gap(beta, rows, sigma=sigma * unit, label_bound=label_bound * unit, delta=delta)

    counts = points.task.bincount(minlength=len(prior)).tolist()
    tasks = enumerate(zip(stability.own_task.tolist(), counts, scale.tolist(), strict=True))
    gaps = {task: gap(beta, rows, unit) for task, (beta, rows, unit) in tasks if rows}
    return ProblemBounds(stability, gaps, gap(stability.overall, len(problem), scale.max().item()))
