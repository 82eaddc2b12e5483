"""The one record of labelled rows, which every model is fitted to."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from torchmtl.kernels.covariance import Points
from torchmtl.kernels.inputs import Inputs, SparseRows, as_inputs, dense_part, stack
from torchmtl.solvers.merge import Groups, equal_rows


@dataclass(frozen=True)
class Rows:
    """Features, labels, positive weights and integer task ids. A weight is a precision, relative to the others."""

    x: Inputs
    y: Tensor
    weight: Tensor
    task: Tensor

    @classmethod
    def of_one_task(cls, x: Inputs, y: Tensor, weight: Tensor) -> Rows:
        return cls(x, y, weight, torch.zeros_like(y, dtype=torch.long))

    def __len__(self) -> int:
        return len(self.y)

    def __getitem__(self, index: Tensor | slice) -> Rows:
        return Rows(self.x[index], self.y[index], self.weight[index], self.task[index])

    def __add__(self, other: Rows) -> Rows:
        pairs = (self.y, other.y), (self.weight, other.weight), (self.task, other.task)
        return Rows(stack(self.x, other.x), *map(torch.cat, pairs))

    @property
    def points(self) -> Points:
        return Points(self.x, self.task)

    def labelled(self, y: Tensor) -> Rows:
        return replace(self, y=y)

    def reweighted(self, factor: Tensor) -> Rows:
        """With each weight times `factor`. The twins are not looked for again."""
        rows = replace(self, weight=self.weight * factor)
        vars(rows).update(twins=self.twins, repeats=self.repeats)
        return rows

    def with_twins(self, twins: Groups) -> Rows:
        """The same rows, with `twins` as they are known to be."""
        rows = replace(self)
        vars(rows).update(twins=twins)
        return rows

    def trusted(self, trust: Tensor) -> Rows:
        """With each weight times its `trust`, and without the rows where that is 0."""
        rows = self.reweighted(trust)
        return rows if trust.all() else rows[trust.nonzero()[:, 0]]

    def normalised(self) -> Rows:
        """With weights in units of a typical label's."""
        return self.reweighted(1 / (self.twins.sum(self.weight) / (self.repeats + 1)).median())

    @cached_property
    def twins(self) -> Groups:
        """The sets of rows that have the same input and task."""
        return equal_rows(self.x, self.task)

    @cached_property
    def repeats(self) -> Tensor:
        """For each set of twins, its independent labels beyond the first.

        Twins that all have one label are copies, and count as weight: they would be evidence of no noise at all.
        """
        twins = self.twins
        differ = twins.sum((self.y != self.y[twins.first][twins.of_row]).to(self.y)) > 0
        return (twins.sum(torch.ones_like(self.y)) - 1) * differ

    @cached_property
    def independence(self) -> Tensor:
        """What each row counts for among independent labels: 1, or its share of its copies."""
        return ((self.repeats + 1) / self.twins.sum(torch.ones_like(self.y)))[self.twins.of_row]

    @property
    def label_ids(self) -> Tensor:
        """An id for each row, which only copies share."""
        first = self.twins.first[self.twins.of_row]
        return torch.arange(len(self), device=first.device).where(self.repeats[self.twins.of_row] > 0, first)

    def counts(self, tasks: int) -> Tensor:
        """The number of independent labels in each task."""
        return self.y.new_zeros(tasks).index_add(0, self.task[self.twins.first], self.repeats + 1)

    def mean(self, values: Tensor) -> Tensor:
        """The weighted mean along the last axis."""
        return values @ self.weight / self.weight.sum()

    def task_means(self, values: Tensor, tasks: int) -> Tensor:
        """The weighted mean in each task; NaN in one without rows."""
        total, mass = (values.new_zeros(tasks).index_add(0, self.task, v) for v in (values * self.weight, self.weight))
        return total / mass

    def deviation(self) -> Tensor:
        """The labels' standard deviation; exactly 0 if they are equal."""
        y = self.y - self.y[0]
        return self.mean((y - self.mean(y)).square()).sqrt()

    def others_mean(self, values: Tensor) -> Tensor:
        """For each row, the weighted mean of the other rows' values; 0 if there are none."""
        rest = self.weight.sum() - self.weight
        return torch.where(rest > 0, ((values @ self.weight)[..., None] - self.weight * values) / rest, 0)

    def distinct(self) -> tuple[Rows, Tensor]:
        """For one task: a row for each distinct (x, y), in an order free of the rows' own, and each row's place in it.

        A copy of a row would otherwise predict it when it is held out, and tuning would favour interpolation.
        """
        sparse = self.x.sparse if isinstance(self.x, SparseRows) else None
        x = as_inputs(dense_part(self.x).nan_to_num(-1e9), sparse)  # so that NaN equals NaN
        groups = equal_rows(x, self.y.unique(return_inverse=True)[1])
        order = equal_rows(x[groups.first]).of_row.argsort(stable=True)
        distinct = replace(self[groups.first], weight=groups.sum(self.weight))
        return distinct[order], order.argsort()[groups.of_row]


def weighted_quantile(values: Tensor, weight: Tensor, level: float) -> Tensor:
    """Along the last axis. `weight` has the shape of `values`, and entries of weight 0 may be NaN."""
    ordered, order = values.sort()
    mass = weight.gather(-1, order).cumsum(-1)
    return ordered.gather(-1, (mass < level * mass[..., -1:] * (1 - 1e-9)).sum(-1, keepdim=True))[..., 0]
