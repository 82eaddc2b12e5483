"""The global part of the large-data solver: a low-rank covariance, with the lowest ranks that lose little."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from torchmtl.kernels.covariance import Covariance, Term
from torchmtl.kernels.nystrom import NystromKernel
from torchmtl.solvers.linalg import cholesky, inverse_diagonal
from torchmtl.solvers.posterior import Problem

SHARED_RANKS = (512, 1024, 2048)
OWN_RANKS = (48, 128, 384)
LOSS = 0.015  # of the squared error, that a term's lower rank may cost
_MOST_SHARED = 4096  # features: a term's rank times the rank of its task matrix
_MOST_COUPLINGS = 4e7  # numbers that tie the tasks' own features to the shared ones


def plan(problem: Problem, probe: Tensor) -> dict[str, Any]:
    """Landmarks, and each term's mixing matrix (None if it has exact features), as plain state.

    What the low rank misses is left to the cells. So a rank is judged by how well the cell of rows `probe` would
    predict that remainder: where cells are small beside the length-scales, a low rank is as good as any.
    """
    generator = torch.Generator().manual_seed(0)
    drawn = torch.randperm(len(problem), generator=generator, device="cpu")[: SHARED_RANKS[-1]].to(probe)
    cell, terms = problem[probe], problem.covariance.terms
    options, features = [], 0
    for kernel, tasks in terms:
        if kernel.features(cell.points.x[:1]) is not None:
            options.append({0: None})
            continue
        width = tasks.split()[0].shape[1]
        features += width
        ranks = [rank for rank in SHARED_RANKS if rank * width <= _MOST_SHARED] or [max(1, _MOST_SHARED // width)]
        ranks = sorted({min(rank, len(drawn)) for rank in (ranks if width else OWN_RANKS)})
        top = _nystrom(problem, Term(kernel, tasks), drawn[: ranks[-1]])
        options.append({rank: top.first(rank) for rank in ranks})
    missed = [
        {rank: _missed(term, low, cell) for rank, low in o.items()} for term, o in zip(terms, options, strict=True)
    ]
    chosen = [max(ranks) for ranks in options]
    for index, ranks in enumerate(options):
        errors = {}
        for rank in ranks if len(ranks) > 1 else ():
            trial = [*chosen[:index], rank, *chosen[index + 1 :]]
            errors[rank] = _error([part[r] for part, r in zip(missed, trial, strict=True)], cell.noise)
        chosen[index] = min(
            (r for r in errors if errors[r] <= (1 + LOSS) * errors[chosen[index]]), default=chosen[index]
        )
    kernels = [option[rank] for option, rank in zip(options, chosen, strict=True)]
    most_own = max(1, int(_MOST_COUPLINGS / problem.covariance.num_tasks / max(1, max(chosen) * features)))
    kernels = [k.first(most_own) if k and term.tasks.is_blocks else k for k, term in zip(kernels, terms, strict=True)]
    return {"landmarks": drawn, "mixing": [kernel and kernel.mixing for kernel in kernels]}


def low_rank(problem: Problem, state: dict[str, Any]) -> Covariance:
    """The covariance that `plan` chose."""
    x = problem.points.x[state["landmarks"]]
    return Covariance(
        tuple(
            term if mixing is None else Term(NystromKernel(term.kernel, x[: len(mixing)], mixing), term.tasks)
            for term, mixing in zip(problem.covariance.terms, state["mixing"], strict=True)
        )
    )


def _nystrom(problem: Problem, term: Term, rows: Tensor) -> NystromKernel:
    landmarks = problem.points.x[rows]
    gram = term.kernel.gram(landmarks, landmarks)
    # The normal equations are formed before mixing, which magnifies their rounding by the condition number. The
    # more information the rows hold, the larger that rounding, and the more the condition number must be limited.
    information = (term.tasks.diagonal()[problem.points.task] / problem.noise).sum() * gram.diagonal().mean()
    ridge = gram.diagonal().mean() * (information * len(rows) * torch.finfo(gram.dtype).eps * 1e2).clamp(1e-10, 1e3)
    unit = torch.diag(gram.new_ones(len(rows)))
    factor, _ = cholesky(lambda: gram + ridge.clamp_min(1e-100) * unit)
    return NystromKernel(term.kernel, landmarks, torch.linalg.solve_triangular(factor.T, unit, upper=True))


def _missed(term: Term, low: NystromKernel | None, cell: Problem) -> Tensor:
    x, task = cell.points.x, cell.points.task
    if low is None:
        return cell.y.new_zeros(len(cell), len(cell))
    features = low.features(x)
    return term.kernel.gram(x, x).addmm_(features, features.T, alpha=-1).mul_(term.tasks.cross(task, task))


def _error(missed: list[Tensor], noise: Tensor) -> float:
    """The mean leave-one-out variance in a cell, over the noise."""
    factor, _ = cholesky(lambda: sum(missed, torch.diag(noise)))
    return float((1 / (inverse_diagonal(factor) * noise)).mean())
