"""Residuals of rows that the model did not see: one at a time, or in whole groups."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from torchmtl.solvers.choose import solve
from torchmtl.solvers.dense import DensePosterior
from torchmtl.solvers.linalg import inverse
from torchmtl.solvers.merge import MergedPosterior
from torchmtl.solvers.posterior import LeaveOneOut, Problem

FOLDS = 3
DENSE_ROWS = 3000  # up to here each group is held out alone; beyond, a third of the groups at a time


class Scaled(NamedTuple):
    """A problem over all rows, and for each row what one unit of its label is in the user's units."""

    problem: Problem
    unit: Tensor


Learner: TypeAlias = Callable[[Tensor], Scaled]  # from the positions of the rows that it may tune on


def independent_labels(posterior: MergedPosterior) -> Tensor:
    """An id per row, shared only by copies: rows of one input and task, if all of those have the same label."""
    groups, y = posterior.groups, posterior.problem.y
    first = groups.first[groups.of_row]
    differ = groups.sum((y != y[first]).to(y))[groups.of_row] > 0
    return torch.where(differ, torch.arange(len(y), device=y.device), first)


def leave_one_out(posterior: MergedPosterior) -> LeaveOneOut:
    """Leave-one-out in which the copies of a row leave with it. The variance is the function's, without noise."""
    ids, group = independent_labels(posterior), posterior.groups.of_row
    copies = ids.bincount()[ids] > 1
    residual, variance = posterior.leave_one_out()
    variance = variance - posterior.problem.noise
    if copies.any():
        apart = posterior.inner.leave_one_out()
        residual = torch.where(copies, apart.residual[group], residual)
        variance = torch.where(copies, (apart.variance - posterior.inner.problem.noise)[group], variance)
    return LeaveOneOut(residual, variance.clamp_min(0))


@dataclass(frozen=True)
class Plan:
    """How rows are held out.

    Attributes:
        ids: Rows with the same id are held out together.
        grouped: Whether `ids` are more than copies.
        fold: Of each row. Hyperparameters are tuned without the fold.
        solver: The estimator's.
    """

    ids: Tensor
    grouped: bool
    fold: Tensor
    solver: str

    @classmethod
    def of(cls, posterior: MergedPosterior, groups: Tensor | None, solver: str, *, folds: int = FOLDS) -> Plan:
        """Deal the groups, or else each task's rows, to the folds in a pseudo-random order that is always the same."""
        task = posterior.problem.points.task
        ids = (independent_labels(posterior) if groups is None else groups.to(task)).unique(return_inverse=True)[1]
        count = int(ids.max()) + 1
        if groups is not None and count < 2:
            raise ValueError("groups has the same value on every labelled row. At least two groups are needed.")
        order = torch.randperm(count, device="cpu", generator=torch.Generator().manual_seed(0)).to(task)
        order = order[task.new_zeros(count).scatter_reduce(0, ids, task, "amax")[order].argsort(stable=True)]
        return cls(ids, groups is not None, (order.argsort() % folds)[ids], solver)

    @property
    def by_fold(self) -> bool:
        """Whether a whole fold is missing from each prediction, not only the row's own group."""
        return self.grouped and len(self.ids) > DENSE_ROWS

    def fixed(self, scaled: Scaled, posterior: MergedPosterior | None = None) -> Tensor:
        """Held-out residuals at fixed hyperparameters. Pass the problem's `posterior` if it is at hand."""
        if self.by_fold:
            return self.retuned(lambda _: scaled)
        if posterior is not None and not self.grouped:
            return leave_one_out(posterior).residual * scaled.unit
        return self._residuals(scaled, torch.ones_like(self.fold, dtype=torch.bool))

    def retuned(self, learn: Learner) -> Tensor:
        """Held-out residuals, each under hyperparameters tuned without its fold."""
        folds = [self.fold == fold for fold in self.fold.unique()]
        parts = [self._residuals(learn((~inside).nonzero()[:, 0]), inside) for inside in folds]
        return torch.cat(parts)[self.fold.argsort(stable=True).argsort()]

    def _residuals(self, scaled: Scaled, inside: Tensor) -> Tensor:
        problem, unit = scaled
        rows = inside.nonzero()[:, 0]
        if self.by_fold:
            rest = solve(problem[(~inside).nonzero()[:, 0]], mean_only=True)  # may lack the whole's structure
            return (problem.y[rows] - rest.mean(problem.points[rows])) * unit[rows]
        if not self.grouped:
            return (leave_one_out(solve(problem, self.solver)).residual * unit)[rows]
        # Without the group g, its residuals are (A⁻¹_gg)⁻¹α_g.
        dense, residual = DensePosterior(problem), torch.empty_like(unit)
        precision, (ids, order) = inverse(dense.factor), self.ids[rows].sort()
        for group in rows[order].split(ids.unique_consecutive(return_counts=True)[1].tolist()):
            residual[group] = torch.linalg.solve(precision[group[:, None], group], dense.alpha[group])
        return (residual * unit)[rows]
