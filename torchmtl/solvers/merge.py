"""Merging of rows that share their input and task: exact, and often far fewer rows."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchmtl.kernels.covariance import Points
from torchmtl.kernels.inputs import Inputs, SparseRows, dense_part
from torchmtl.solvers.posterior import LeaveOneOut, Posterior, Problem


class Groups(NamedTuple):
    """Sets of equal rows, numbered in an order that depends on their values and not on their positions."""

    of_row: Tensor  # the group of each row
    first: Tensor  # one row of each group

    def sum(self, values: Tensor) -> Tensor:
        return values.new_zeros(len(self.first)).index_add(0, self.of_row, values)


def equal_rows(x: Inputs, task: Tensor | None = None) -> Groups:
    """Group the rows that are equal in `x` and in `task`. Groups come sorted by task."""
    dense = dense_part(x).detach()
    # Sorting by one generic projection puts equal rows side by side; comparing neighbours then proves them equal.
    key = dense.new_zeros(len(dense), dtype=torch.float64)
    for column, weight in zip(dense.T, _generic(dense.shape[1]).tolist(), strict=True):
        key += column.double() * weight
    if isinstance(x, SparseRows):
        key += torch.from_numpy(x.sparse @ _generic(x.sparse.shape[1]).numpy()).to(key)
    order = key.argsort(stable=True)
    if task is not None:
        order = order[task[order].argsort(stable=True)]
    new = torch.ones_like(key, dtype=torch.bool)
    new[1:] = key[order].diff() != 0
    if task is not None:
        new[1:] |= task[order].diff() != 0
    tied = (~new).nonzero()[:, 0]
    this, before = order[tied], order[tied - 1]
    differs = (dense[this] != dense[before]).any(1)
    if isinstance(x, SparseRows):
        differs |= torch.from_numpy((x[this].sparse != x[before].sparse).sum(axis=1) > 0).to(differs)
    new[tied] = differs
    return Groups(torch.empty_like(order).scatter_(0, order, new.cumsum(0) - 1), order[new])


def _generic(size: int) -> Tensor:
    return torch.rand(size, dtype=torch.float64, device="cpu", generator=torch.Generator().manual_seed(0)) + 0.5


class MergedPosterior(Posterior):
    """Solves for one precision-weighted mean label per group, and answers for the original rows.

    The inner problem has no repeated rows. With `equal_rows` as the groups, it is sorted by task.
    """

    def __init__(self, problem: Problem, groups: Groups, solver: Callable[[Problem], Posterior]) -> None:
        super().__init__(problem)
        self.groups = groups
        precision = groups.sum(1 / problem.noise)
        y = groups.sum(problem.y / problem.noise) / precision
        self.inner = solver(replace(problem, points=problem.points[groups.first], y=y, noise=1 / precision))
        self.name, self.exact, self.jitter = self.inner.name, self.inner.exact, self.inner.jitter
        self.noise_factor = self.inner.noise_factor

    def mean(self, points: Points) -> Tensor:
        return self.inner.mean(points)

    def variance(self, points: Points) -> Tensor:
        return self.inner.variance(points)

    def joint(self, points: Points, who: Tensor) -> Tensor:
        return self.inner.joint(points, who)

    def leave_one_out(self) -> LeaveOneOut:
        """Leaves out one original row: the fit without its group is updated by the rest of the group."""
        group, merged, noise = self.groups.of_row, self.inner.problem, self.problem.noise
        residual, variance = (values[group] for values in self.inner.leave_one_out())
        prior = (variance - merged.noise[group]).clamp_min(0)
        others = (1 / merged.noise[group] - 1 / noise).clamp_min(0)
        spread = self.problem.y - merged.y[group]
        shrink = 1 / (1 + prior * others)
        repeated = self.groups.sum(torch.ones_like(noise))[group] > 1
        return LeaveOneOut(
            torch.where(repeated, spread + shrink * (residual + prior * spread / noise), residual),
            torch.where(repeated, prior * shrink + noise, variance),
        )

    def residuals(self) -> Tensor:
        return self.problem.y - (self.inner.problem.y - self.inner.residuals())[self.groups.of_row]

    def log_evidence(self) -> Tensor:
        merged, noise = self.inner.problem, self.problem.noise
        within = ((self.problem.y - merged.y[self.groups.of_row]).square() / noise).sum()
        constant = (len(noise) - len(merged)) * math.log(2 * math.pi)
        return self.inner.log_evidence() - (within + constant + noise.log().sum() - merged.noise.log().sum()) / 2

    def state(self) -> dict[str, Any]:
        return self.inner.state()
