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
LOSS = 0.015  # of the squared error, that a lower shared rank may cost; twice this for a task's own
_ROWS_A_LANDMARK = 8
_MOST_RIDGE = 1e-3  # of the landmarks' variance
_MOST_SHARED = 4096  # features: a term's rank times the rank of its task matrix
_MOST_COUPLINGS = 2.5e7  # numbers that tie the tasks' own features to the shared ones


class Planner:
    """Chooses each term's rank.

    What the low rank misses is left to the cells. So a rank is judged by how well the cell of rows `probe` would
    predict that remainder: where cells are small beside the length-scales, a low rank is as good as any.
    """

    def __init__(self, problem: Problem, probe: Tensor, most: int) -> None:
        """No rank is over `most`."""
        generator = torch.Generator().manual_seed(0)
        most = min(most, len(problem) // 2 + 1)  # the other rows show what the landmarks miss
        self.drawn = torch.randperm(len(problem), generator=generator, device="cpu")[:most].to(probe)
        self.covariance, cell = problem.covariance, problem[probe]
        self.ladders = {
            index: [(low, _missed(term, low, cell)) for low in _ladder(problem, term, self.drawn)]
            for index, term in enumerate(self.covariance.terms)
            if term.kernel.features(cell.points.x[:1]) is None
        }

    def plan(self, noise: Tensor) -> dict[str, Any]:
        """For that noise on the probe: landmarks, and each term's mixing matrix (None if it has exact features)."""
        terms, chosen = self.covariance.terms, {}
        missed = {index: ladder[-1][1] for index, ladder in self.ladders.items()}
        for index, ladder in self.ladders.items():
            allowed = (1 + LOSS * (1 + terms[index].tasks.is_blocks)) * _error(missed, noise)
            good = (rung for rung in ladder[:-1] if _error(missed | {index: rung[1]}, noise) <= allowed)
            chosen[index], missed[index] = next(good, ladder[-1])
        shared = sum(len(low.mixing) * terms[index].tasks.split()[0].shape[1] for index, low in chosen.items())
        most_own = max(1, int(_MOST_COUPLINGS / self.covariance.num_tasks / max(shared, OWN_RANKS[-1])))
        chosen |= {index: low.first(most_own) for index, low in chosen.items() if terms[index].tasks.is_blocks}
        mixing = [chosen[index].mixing if index in chosen else None for index in range(len(terms))]
        return {"landmarks": self.drawn, "mixing": mixing, "delicate": [i for i in chosen if chosen[i].delicate]}


def highest_rank(rows: int) -> int:
    """With few rows the cells are large, and do more cheaply what a higher rank would."""
    return max(rank for rank in SHARED_RANKS if rank == SHARED_RANKS[0] or rank * _ROWS_A_LANDMARK <= rows)


def low_rank(problem: Problem, state: dict[str, Any]) -> Covariance:
    """The covariance that a `Planner` chose."""
    x, terms = problem.points.x[state["landmarks"]], list(problem.covariance.terms)
    for index, mixing in enumerate(state["mixing"]):
        if mixing is not None:
            kernel = NystromKernel(terms[index].kernel, x[: len(mixing)], mixing, index in state.get("delicate", ()))
            terms[index] = Term(kernel, terms[index].tasks)
    return Covariance(tuple(terms))


def _ladder(problem: Problem, term: Term, drawn: Tensor) -> list[NystromKernel]:
    """The term's kernel at each rank that it may have, from the lowest."""
    width = term.tasks.split()[0].shape[1]
    ranks = [min(rank, max(1, _MOST_SHARED // width)) for rank in SHARED_RANKS] if width else OWN_RANKS
    top = _nystrom(problem, term, drawn[: ranks[-1]])
    return [top.first(rank) for rank in sorted({min(rank, len(drawn)) for rank in ranks})]


def _nystrom(problem: Problem, term: Term, rows: Tensor) -> NystromKernel:
    landmarks = problem.points.x[rows]
    gram = term.kernel.gram(landmarks, landmarks)
    # Forming the normal equations before mixing is quick, but magnifies their rounding by the condition number. The
    # more information the rows hold, the more that must be limited, until it would spoil the kernel.
    information = (term.tasks.diagonal()[problem.points.task] / problem.noise).sum() * gram.diagonal().mean()
    limit = float(information) * len(rows) * torch.finfo(gram.dtype).eps * 1e2
    delicate, least = limit > _MOST_RIDGE, len(rows) * torch.finfo(gram.dtype).eps * 10
    ridge = gram.diagonal().mean() * (least if delicate else max(limit, 1e-10))
    unit = torch.diag(gram.new_ones(len(rows)))
    factor, _ = cholesky(lambda: gram + ridge.clamp_min(1e-100) * unit)
    return NystromKernel(term.kernel, landmarks, torch.linalg.solve_triangular(factor.T, unit, upper=True), delicate)


def _missed(term: Term, low: NystromKernel, cell: Problem) -> Tensor:
    x, task = cell.points.x, cell.points.task
    features = low.features(x)
    return term.kernel.gram(x, x).addmm_(features, features.T, alpha=-1).mul_(term.tasks.cross(task, task))


def _error(missed: dict[int, Tensor], noise: Tensor) -> float:
    """The mean leave-one-out variance in a cell, over the noise."""
    factor, _ = cholesky(lambda: sum(missed.values(), torch.diag(noise)))
    return float((1 / (inverse_diagonal(factor) * noise)).mean())
